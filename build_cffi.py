"""Turns the C declarations into `cudnn_select.lowlevel._ffi`.

This is cffi's out-of-line ABI mode, so it needs neither a compiler nor NVIDIA's headers.
"""

from pathlib import Path

from cffi import FFI

ROOT = Path(__file__).resolve().parent

builder = FFI()
builder.set_source("cudnn_select.lowlevel._ffi", None)
for name in ("cudnn.h", "cublas.h", "cufft.h", "driver.h"):
    builder.cdef((ROOT / "cudnn_select" / "lowlevel" / "declarations" / name).read_text())

if __name__ == "__main__":
    builder.compile(tmpdir=str(ROOT))
