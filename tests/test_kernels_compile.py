"""Every kernel source compiles with NVRTC, in each form that real workloads ask of it."""

from pathlib import Path

import pytest
from test_selection_offline import chooser

import cudnn_select
from cudnn_select.candidates import depthwise, sliding
from cudnn_select.problem import ITEMSIZE, PASSES
from cudnn_select.runtime.kernels import Source
from cudnn_select.workloads import load

nvrtc = pytest.importorskip("cupy").cuda.nvrtc

FILES = sorted(Path(cudnn_select.__file__).parent.rglob("*.cu"))


def compile_for(source, architecture="sm_90"):
    program = nvrtc.createProgram(source.text(), source.path.name, [], [])
    try:
        nvrtc.compileProgram(program, ["--std=c++17", f"-arch={architecture}"])
    except nvrtc.NVRTCError:
        pytest.fail(nvrtc.getProgramLog(program))
    assert nvrtc.getCUBIN(program).startswith(b"\x7fELF")
    nvrtc.destroyProgram(program)


@pytest.mark.parametrize("dtype", ITEMSIZE)
@pytest.mark.parametrize(
    "path",
    [f for f in FILES if not f.name.startswith(("depthwise", "sliding"))],
    ids=lambda f: f.name,
)
def test_a_kernel_compiles(path, dtype):
    compile_for(Source(path, dtype, (("VECTOR", 1), ("PIXELS", 0))), "sm_75")
    compile_for(Source(path, dtype, (("VECTOR", 16 // ITEMSIZE[dtype]), ("PIXELS", 1))))


@pytest.mark.parametrize("pass_", PASSES)
@pytest.mark.parametrize(
    ("dtype", "layout"), [("float16", "NHWC"), ("float32", "NCHW"), ("bfloat16", "NCHW")]
)
def test_depthwise_kernels_compile(dtype, layout, pass_):
    for layer in load.settled(load.read("depthwise"), dtype=dtype, layout=layout)[::4]:
        problem = layer.problem(pass_)
        compile_for(next(depthwise.propose(problem, None)).kernel(problem)[0].source)


@pytest.mark.parametrize("pass_", PASSES)
@pytest.mark.parametrize(("dtype", "architecture"), [("float16", "sm_90"), ("float32", "sm_75")])
def test_sliding_kernels_compile(dtype, architecture, pass_):
    for layer in load.settled(load.read("depthwise"), dtype=dtype, layout="NHWC")[1::6]:
        problem = layer.problem(pass_)
        compile_for(
            next(sliding.propose(problem, chooser(problem).builder)).kernel(problem)[0].source,
            architecture,
        )
