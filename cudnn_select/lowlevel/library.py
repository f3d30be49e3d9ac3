"""Finds and loads NVIDIA's libraries, and turns their status codes into exceptions."""

from __future__ import annotations

import ctypes
import functools
import struct
from pathlib import Path
from typing import Any

from ..errors import CudnnError, CudnnMemoryError, InstallationError
from .installation import INSTALL_HINT, dotted, remedy

try:
    from ._ffi import ffi as _ffi
except ModuleNotFoundError as error:
    raise ImportError(
        "the cffi module of cudnn_select is not built; run `pip install -e .` in the checkout"
    ) from error

ffi: Any = _ffi

# libcudnn opens these on first use, and aborts the process if it cannot. Dependencies first.
_PARTS = ("graph", "ops", "cnn", "engines_precompiled", "engines_runtime_compiled", "heuristic")
_kept_open: list[ctypes.CDLL] = []


@functools.cache
def locate(name: str) -> Path:
    """Load one of NVIDIA's libraries, or find the copy that the process has, and say where."""
    from cuda.pathfinder import load_nvidia_dynamic_lib

    try:
        return Path(load_nvidia_dynamic_lib(name).abs_path)
    except (RuntimeError, OSError) as error:
        cause = str(error).strip().splitlines()[0].partition(": No such file")[0]
        advice = remedy(INSTALL_HINT) if name == "cudnn" else INSTALL_HINT
        raise InstallationError(f"cannot load lib{name}: {cause}.\n{advice}") from error


def _broken(cause: str) -> InstallationError:
    return InstallationError(f"cuDNN is broken: {cause}. {remedy('Install cuDNN again.')}")


def _is_cut_short(path: Path) -> bool:
    # dlopen maps a partly written file and dies of SIGBUS. The section table comes last in it.
    with path.open("rb") as file:
        header = file.read(64)
    if len(header) < 64 or not header.startswith(b"\x7fELF"):
        return False
    start, entry_size, entries = struct.unpack_from("<Q10xHH", header, 40)
    return bool(path.stat().st_size < start + entry_size * entries)


def _load_part(folder: Path, part: str) -> None:
    path = folder / f"libcudnn_{part}.so.9"
    beside = path.exists()
    if beside and _is_cut_short(path):
        raise _broken(f"{path} is cut short")
    try:
        _kept_open.append(ctypes.CDLL(str(path) if beside else path.name))
    except OSError as error:
        if "libcuda.so" in str(error):  # as 9.28 does
            message = f"the cuDNN in {folder} needs NVIDIA's driver, which is not installed"
            raise InstallationError(f"{message}; 9.19 and 9.29 rank engines without it") from error
        raise _broken(f"in {folder}, {error}") from error


@functools.cache
def cudnn() -> Any:
    """The loaded libcudnn, known to be whole."""
    path = locate("cudnn")
    locate("cublasLt")
    later = (
        p.name.split(".")[0].removeprefix("libcudnn_")
        for p in path.parent.glob("libcudnn_engines_*.so.9")
    )
    for part in dict.fromkeys((*_PARTS, *later)):
        _load_part(path.parent, part)
    lib = ffi.dlopen(str(path))
    if lib.cudnnGraphVersionCheck() or lib.cudnnOpsVersionCheck() or lib.cudnnCnnVersionCheck():
        raise _broken(f"its parts in {path.parent} come from different releases")
    return lib


def version() -> int:
    """The loaded cuDNN's version: 91900 for 9.19.0."""
    return int(cudnn().cudnnGetVersion())


def version_text() -> str:
    return dotted(version())


def library_path() -> Path:
    """The file that libcudnn was loaded from."""
    return locate("cudnn")


def status_name(status: int) -> str:
    return str(ffi.string(cudnn().cudnnGetErrorString(status)).decode())


def failure(function: str, status: int) -> CudnnError | InstallationError:
    """The exception for a cuDNN call that has just failed on this thread."""
    message = ffi.new("char[]", 2048)
    cudnn().cudnnGetLastErrorString(message, len(message))
    name = status_name(status)
    if name.endswith(("SUBLIBRARY_LOADING_FAILED", "SUBLIBRARY_VERSION_MISMATCH")):
        return _broken(f"{function} failed with {name}")
    kind = CudnnMemoryError if name.endswith("ALLOCATION_FAILED") else CudnnError
    return kind(function, name, " ".join(ffi.string(message).decode(errors="replace").split()))


def call(function: str, *arguments: object) -> None:
    """Call a cuDNN function and raise unless it succeeds."""
    status = getattr(cudnn(), function)(*arguments)
    if status:
        raise failure(function, status)
