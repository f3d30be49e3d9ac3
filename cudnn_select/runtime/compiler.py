"""Compiles CUDA source with NVRTC, keeps the machine code on disk, and loads it.

CuPy's own compiler always flushes float32 subnormals to zero, which cuDNN does not.
"""

from __future__ import annotations

import contextlib
import functools
import hashlib
import os
import threading
from collections.abc import Callable, Collection, Iterable
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path

from ..errors import InstallationError, OutOfMemoryError, UnsupportedError
from ..lowlevel.installation import INSTALL_HINT
from . import once
from .cuda import cupy
from .files import write_whole
from .hardware import hardware_of

OPTIONS = "--std=c++17", "-default-device"  # else NVRTC takes a generic lambda for host code
_MOST_THREADS = 16
_DYNAMIC_SHARED = 8  # CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES
_ALWAYS_ALLOWED = 48 * 1024

_compiling: dict[tuple[str, int], threading.Lock] = {}
_ready: set[tuple[str, int]] = set()


def target(capability: int) -> str:
    """Hopper's own instructions need the "a". Machine code serves one kind of GPU anyway."""
    return "sm_90a" if capability == 90 else f"sm_{capability}"


def _file(text: str, options: tuple[str, ...]) -> Path | None:
    """It lies among CuPy's kernels, under the same settings."""
    if os.environ.get("CUPY_CACHE_IN_MEMORY", "0") not in ("", "0"):
        return None
    folder = os.environ.get("CUPY_CACHE_DIR") or os.path.expanduser("~/.cupy/kernel_cache")
    digest = hashlib.sha256(repr((cupy().cuda.nvrtc.getVersion(), options, text)).encode())
    return Path(folder, f"cudnn_select-{digest.hexdigest()[:40]}")


def _run_nvrtc(text: str, options: tuple[str, ...], machine_code: bool) -> bytes | str:
    nvrtc = cupy().cuda.nvrtc
    program = nvrtc.createProgram(text, "kernel.cu", [], [])
    try:
        nvrtc.compileProgram(program, options)
        return bytes(nvrtc.getCUBIN(program) if machine_code else nvrtc.getPTX(program))
    except nvrtc.NVRTCError as error:
        return " ".join(nvrtc.getProgramLog(program).split())[:300] or str(error)
    finally:
        nvrtc.destroyProgram(program)


def _options(capability: int) -> tuple[tuple[str, ...], bool]:
    """With whether they give machine code."""
    try:
        known = cupy().cuda.nvrtc.getSupportedArchs()
    except (OSError, RuntimeError) as error:
        raise InstallationError(f"cannot compile kernels: {error}\n{INSTALL_HINT}") from error
    native = capability in known  # else the driver finishes the job
    nearest = max((each for each in known if each <= capability), default=capability)
    return (*OPTIONS, f"-arch={target(nearest) if native else f'compute_{nearest}'}"), native


@functools.cache
def _compiled(text: str, capability: int) -> bytes | str:
    """The code, or the compiler's complaint."""
    options, native = _options(capability)
    if file := _file(text, options):
        with contextlib.suppress(OSError):
            stored = file.read_bytes()
            if stored[:32] == hashlib.sha256(stored[32:]).digest():
                return stored[32:]
    code = _run_nvrtc(text, options, native)
    if file and isinstance(code, bytes):
        with contextlib.suppress(OSError):
            file.parent.mkdir(parents=True, exist_ok=True)
            write_whole(file, hashlib.sha256(code).digest() + code)
    return code


def _code(text: str, capability: int) -> bytes | str:
    """It waits for a thread that is at this text already."""
    with _compiling.setdefault((text, capability), threading.Lock()):
        code = _compiled(text, capability)
    _ready.add((text, capability))
    return code


def is_compiled(text: str, capability: int) -> bool:
    """In this process, or by an earlier one."""
    if (text, capability) in _ready:
        return True
    file = _file(text, _options(capability)[0])
    return file is not None and file.exists()


def compilers() -> ThreadPoolExecutor:
    """Threads for `compile_aside`. They leave a core to their caller."""
    return ThreadPoolExecutor(max(2, min(len(os.sched_getaffinity(0)) - 1, _MOST_THREADS)))


def compile_aside(
    pool: ThreadPoolExecutor, texts: Iterable[str], capability: int
) -> list[Future[bytes | str]]:
    return [pool.submit(_code, text, capability) for text in texts]


def compile_together(texts: Collection[str], capability: int) -> None:
    """Compile side by side what will soon be loaded."""
    if len(texts) > 1:
        with once.setting_up(), compilers() as pool:
            for each in compile_aside(pool, texts, capability):
                each.result()


@functools.cache
def _module(text: str, device: int) -> int:
    code = _code(text, hardware_of(device).capability)
    if isinstance(code, str):
        raise UnsupportedError(f"its kernel does not compile: {code}")
    return int(cupy().cuda.driver.moduleLoadData(code))


@functools.cache
def load(text: str, name: str, shared: int, device: int) -> int:
    """The address of a kernel that may use `shared` bytes of dynamic shared memory."""
    driver = cupy().cuda.driver
    try:
        with once.setting_up():
            function = int(driver.moduleGetFunction(_module(text, device), name))
        if shared > _ALWAYS_ALLOWED and shared > driver.funcGetAttribute(_DYNAMIC_SHARED, function):
            driver.funcSetAttribute(function, _DYNAMIC_SHARED, shared)
    except driver.CUDADriverError as error:
        if "OUT_OF_MEMORY" in str(error):
            raise OutOfMemoryError("the GPU has no room to load a kernel") from error
        raise UnsupportedError(f"this GPU cannot load its kernel: {error}") from error
    return function


def launcher() -> Callable[..., None]:
    """The driver's function, which takes what `load` returns."""
    return cupy().cuda.driver.launchKernel  # type: ignore[no-any-return]
