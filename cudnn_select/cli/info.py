"""The info command."""

from __future__ import annotations

import platform
from collections.abc import Callable
from importlib import metadata
from pathlib import Path
from typing import Annotated

import typer

from .. import __version__
from ..dtypes import tolerance
from ..errors import CudnnSelectError, InstallationError
from ..lowlevel import DeviceProfile
from ..lowlevel.installation import INSTALL_HINT, clash, too_old
from ..lowlevel.library import cudnn, library_path, locate, version, version_text
from ..runtime import memory
from ..runtime.context import current_context
from ..runtime.cuda import driver_version
from ..text import aligned, format_size
from ..tuning.cache import shared_cache
from ..workloads.fields import parse_layer
from .exercise import Exercise, make_layer
from .output import Status, one_line, require_writable, say


def _cuda_version(number: int) -> str:
    return f"CUDA {number // 1000}.{number % 1000 // 10}"


def _cupy() -> str:
    names = sorted(set(metadata.packages_distributions().get("cupy", ())))
    if not names:
        raise InstallationError(f"it is not installed. {INSTALL_HINT}")
    if len(names) > 1:
        raise InstallationError(f"{' and '.join(names)} overwrite each other; keep only one")
    return f"{metadata.version(names[0])} ({names[0]})"


def _cudnn() -> str:
    if fault := clash() or too_old(version()):
        raise InstallationError(fault)
    built_for = _cuda_version(cudnn().cudnnGetCudartVersion())
    return f"{version_text()} for {built_for}, {library_path()}"


def _gpu() -> str:

    hardware, (free, total) = current_context().hardware, memory.free_and_total()
    return (
        f"{hardware.name}, compute capability {hardware.capability / 10}, {format_size(free)} free "
        f"of {format_size(total)}, driver for {_cuda_version(driver_version())}"
    )


def _cache() -> str:
    cache = shared_cache()
    return f"{cache.path}, {len(cache.entries())} stored searches" if cache.path else "off"


def _trial() -> str:
    layer = parse_layer({"c": "4", "size": "8x8", "k": "4", "kernel": "3", "bias": "true"})
    exercise = Exercise(layer, "forward")
    error = exercise.error(exercise.call(make_layer(layer, algo="heuristic"))())
    if not error < tolerance("float32", False):
        raise InstallationError(f"a small convolution came out wrong, {error:.1e} from float64")
    return "a small convolution ran, and is right"


def info(
    save_profile: Annotated[
        Path | None,
        typer.Option(help="Save the GPU's description, for `compare --device-profile`."),
    ] = None,
) -> None:
    """Show versions, the GPU and the cache, and say what is wrong with the installation."""
    require_writable(save_profile)
    probes: dict[str, Callable[[], object]] = {
        "cudnn_select": lambda: f"{__version__} on Python {platform.python_version()}",
        "CuPy": _cupy,
        "cuDNN": _cudnn,
        "cuBLAS": lambda: locate("cublas"),
        "NVRTC": lambda: locate("nvrtc"),
        "cache": _cache,
        "GPU": _gpu,
        "test": _trial,
    }
    rows, sound = [], True
    for name, probe in probes.items():
        try:
            rows.append((name, str(probe()) if sound or name != "test" else "not run"))
        except (CudnnSelectError, RuntimeError, OSError) as error:
            rows.append((name, f"PROBLEM: {one_line(error)}"))
            sound = False
    print(aligned(rows, "<<"))
    if save_profile:
        context = current_context()
        profile = DeviceProfile.of(context.handle, memory_bus_width=context.hardware.bus_width)
        save_profile.write_text(profile.to_json() + "\n")
        say(f"saved the profile of the {profile.name} in {save_profile}")
    raise typer.Exit(Status.DONE if sound else Status.UNUSABLE)
