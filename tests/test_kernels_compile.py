"""Every kernel source compiles with NVRTC, in each form that real workloads ask of it."""

from dataclasses import replace
from pathlib import Path

import pytest
from on_gpu import offline_builder, plain

import cudnn_select
from cudnn_select.activations import FUNCTIONS
from cudnn_select.candidates import registry
from cudnn_select.candidates.direct import sliding, tiled
from cudnn_select.candidates.lowering import lower
from cudnn_select.dtypes import DTYPES
from cudnn_select.problem import PASSES
from cudnn_select.program.epilogue import Epilogue
from cudnn_select.program.finish import finish
from cudnn_select.program.kernels import Source, text_of
from cudnn_select.program.steps import Kernel
from cudnn_select.workloads import load

nvrtc = pytest.importorskip("cupy").cuda.nvrtc

FILES = sorted(Path(cudnn_select.__file__).parent.rglob("*.cu"))


def compile_for(source, architecture="sm_90"):
    program = nvrtc.createProgram(text_of(source), source.path.name, [], [])
    try:
        nvrtc.compileProgram(program, ["--std=c++17", f"-arch={architecture}"])
    except nvrtc.NVRTCError:
        pytest.fail(nvrtc.getProgramLog(program))
    assert nvrtc.getCUBIN(program).startswith(b"\x7fELF")
    nvrtc.destroyProgram(program)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize(
    "path",
    [f for f in FILES if "direct" not in f.parts],
    ids=lambda f: f.name,
)
def test_a_kernel_compiles(path, dtype):
    compile_for(Source(path, dtype, (("VECTOR", 1), ("PIXELS", 0), ("WIDE", 0))), "sm_75")
    compile_for(
        Source(path, dtype, (("VECTOR", 16 // DTYPES[dtype].itemsize), ("PIXELS", 1), ("WIDE", 1)))
    )


@pytest.mark.parametrize("pass_", PASSES)
@pytest.mark.parametrize(
    ("dtype", "layout"), [("float16", "NHWC"), ("float32", "NCHW"), ("bfloat16", "NCHW")]
)
def test_depthwise_kernels_compile(dtype, layout, pass_):
    for layer in load.settled(load.read("depthwise"), dtype=dtype, layout=layout)[::4]:
        problem = layer.problem(pass_)
        compile_for(next(tiled.propose(problem, (), None)).kernel(problem)[0].source)


@pytest.mark.parametrize("pass_", PASSES)
@pytest.mark.parametrize(("dtype", "architecture"), [("float16", "sm_90"), ("float32", "sm_75")])
def test_sliding_kernels_compile(dtype, architecture, pass_):
    for layer in load.settled(load.read("depthwise"), dtype=dtype, layout="NHWC")[1::6]:
        problem = layer.problem(pass_)
        compile_for(
            next(sliding.propose(problem, (), offline_builder())).kernel(problem)[0].source,
            architecture,
        )


@pytest.mark.parametrize(
    ("dtype", "capability", "tile"), [("float16", 75, "32x256"), ("bfloat16", 90, "128x128")]
)
def test_the_tensor_core_kernel_compiles(dtype, capability, tile):
    p, rules = plain("backward_filter", dtype=dtype, channels_last=True), offline_builder()
    rules.hardware = replace(rules.hardware, capability=capability)
    (first, _) = lower(registry.parse(f"mma{tile}b1"), p, Epilogue(), rules).steps
    compile_for(first.call.source, f"sm_{capability}")


@pytest.mark.parametrize("pass_", PASSES)
@pytest.mark.parametrize(("dtype", "architecture"), [("bfloat16", "sm_80"), ("float32", "sm_120")])
@pytest.mark.parametrize("last", [False, True])
def test_thin_kernels_compile(dtype, architecture, pass_, last):
    p, rules = (
        plain(pass_, c=3, k=32, dtype=dtype, channels_last=last),
        offline_builder(allow_tf32=True),
    )
    kind = dict(zip(PASSES, ("expand", "contract", "outer"), strict=True))[pass_]
    solver = next(registry.SOLVERS[kind].propose(p, (), rules))
    compile_for(solver.lower(p, Epilogue(beta=1), rules).steps[0].source, architecture)


@pytest.mark.parametrize("dtype", ["float16", "float64"])
@pytest.mark.parametrize("activation", list(filter(None, FUNCTIONS)))
def test_each_activation_compiles(activation, dtype):
    epilogue = Epilogue(residual=True, activation=activation, wide_bias=True, variable=True)
    compile_for(Kernel(finish(plain(dtype=dtype)), epilogue=epilogue).source, "sm_75")
