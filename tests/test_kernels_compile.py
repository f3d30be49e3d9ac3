"""Every kernel source compiles with NVRTC, in each form that real workloads ask of it."""

from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace

import pytest
from on_gpu import offline_builder, plain

import cudnn_select
from cudnn_select.activations import FUNCTIONS
from cudnn_select.candidates import registry
from cudnn_select.candidates.direct import sliding, tiled
from cudnn_select.candidates.direct.stencil import Stencil
from cudnn_select.candidates.fft import solver as fft
from cudnn_select.candidates.lowering import lower
from cudnn_select.dtypes import DTYPES
from cudnn_select.problem import PASSES
from cudnn_select.program.edges import Edges
from cudnn_select.program.epilogue import Epilogue
from cudnn_select.program.finish import finish
from cudnn_select.program.kernels import Source, text_of
from cudnn_select.program.repair import Doubt, repair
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


@pytest.mark.parametrize("dtype", [name for name, each in DTYPES.items() if not each.complex])
@pytest.mark.parametrize(
    "path",
    [
        f
        for f in FILES
        if {"direct", "fft", "filtering"}.isdisjoint(f.parts)
        and f.name not in ("real.cu", "repair.cu")
    ],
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


@pytest.mark.parametrize("dtype", ["float16", "float32", "float64", "complex64"])
def test_the_filters_kernels_compile(dtype, monkeypatch):
    monkeypatch.setattr(fft, "_transform", lambda *_: SimpleNamespace(workspace_size=0))
    builder, bordered = (
        offline_builder(allow_transforms=True),
        Edges((9, 10), (0, 0), "mirror", image="uint16"),
    )
    p = plain(c=1, k=4, kernel=3, dtype=dtype, bias=True, residual=True)
    programs = [lower(registry.parse("fft0x8"), p, Epilogue.trial(p), builder)]
    if p.number.complex:
        sources = {Source(next(f for f in FILES if f.name == "real.cu"), p.number.real)}
        sources.add(Stencil(2, 4, 1, 8).kernel(p, bordered).source)
    else:
        whole = bordered._replace(result="int16", exact=True, sparse=True)
        long = plain(c=1, k=4, kernel=35, pad=17, dtype=dtype)
        sources = {Stencil(2, 4, 4, 8).kernel(long, each).source for each in (None, whole)}
        programs.append(fft.Fourier((0, 8)).lower(p, Epilogue(), builder, bordered))
        line = next(f for f in FILES if f.name == "line.cu")
        sources.add(Source(line, "float64", tuple(whole.macros.items())))
    for source in sources.union(*(program.sources for program in programs)):
        compile_for(source, "sm_75")


@pytest.mark.parametrize("dtype", ["float16", "bfloat16", "complex128"])
@pytest.mark.parametrize("pass_", PASSES)
def test_the_repair_compiles(pass_, dtype):
    p = plain(pass_, dtype=dtype, wide=dtype == "bfloat16" and pass_ == "backward_filter")
    compile_for(repair(p, Doubt.NANS, None).source, "sm_75")
    compile_for(repair(p.replace(c=64, k=64), ~Doubt(0), Epilogue()).source)
