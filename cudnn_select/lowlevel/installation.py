"""Says what is wrong with the installed cuDNN, and how to mend it without breaking PyTorch's."""

from __future__ import annotations

import contextlib
import re
from importlib import metadata

INSTALL_HINT = (
    "In a checkout of cudnn_select, run `pip install '.[cu13]'` (or '.[cu12]' for CUDA 12)."
)
OLDEST_CUDNN = 91000

_CUDA_VERSIONS = 11, 12, 13
_NEEDS_TURING = 91100


def dotted(version: int) -> str:
    return f"{version // 10000}.{version // 100 % 100}.{version % 100}"


def _installed(pattern: str) -> dict[str, str]:
    """The version of each distribution that is installed, of those for different CUDA versions."""
    found = {}
    for name in map(pattern.format, _CUDA_VERSIONS):
        with contextlib.suppress(metadata.PackageNotFoundError):
            found[name] = metadata.version(name)
    return found


def _wanted(wheels: dict[str, str]) -> str:
    """The cuDNN wheel that PyTorch pins, else the one that goes with CuPy, else the latest."""
    with contextlib.suppress(metadata.PackageNotFoundError):
        if pin := re.search(
            r"nvidia-cudnn-cu\d+==[\d.]+", " ".join(metadata.requires("torch") or ())
        ):
            return pin[0]
    for_cupy = [f"nvidia-cudnn-cu{name[-3:-1]}" for name in _installed("cupy-cuda{}x")]
    name = next((name for name in for_cupy if name in wheels), max(wheels))
    return f"{name}=={wheels[name]}"


def clash() -> str | None:
    wheels = _installed("nvidia-cudnn-cu{}")
    if len(wheels) < 2:
        return None
    return (
        f"{' and '.join(wheels)} are installed over each other, in the same files. Run "
        f"`pip uninstall {' '.join(wheels)}`, then `pip install '{_wanted(wheels)}'`."
    )


def too_old(version: int) -> str | None:
    if version >= OLDEST_CUDNN:
        return None
    return (
        f"cuDNN {dotted(version)} is too old; cudnn_select supports {dotted(OLDEST_CUDNN)} and "
        f"later. PyTorch pins its cuDNN, and brings such a one from 2.8 on. {INSTALL_HINT}"
    )


def dropped_gpu(name: str, capability: int, version: int) -> str | None:
    if capability >= 75 or version < _NEEDS_TURING:
        return None
    return (
        f"cuDNN {dotted(version)} has dropped the {name}, of compute capability "
        f"{capability / 10}; it needs 7.5. The last that takes older GPUs is 9.10 for CUDA 12: "
        "in a new environment, run `pip install '.[cu12]' 'nvidia-cudnn-cu12==9.10.*'`."
    )


def remedy(otherwise: str) -> str:
    """What to do about a cuDNN that does not load. `otherwise` holds if no wheel provides it."""
    wheels = _installed("nvidia-cudnn-cu{}")
    if len(wheels) != 1:
        return clash() or otherwise
    ((name, text),) = wheels.items()
    major, minor, patch = map(int, [*re.findall(r"\d+", text), 0, 0][:3])
    reinstall = f"Run `pip install --force-reinstall --no-deps {name}=={text}`."
    return too_old(10000 * major + 100 * minor + patch) or reinstall
