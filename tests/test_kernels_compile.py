"""Every kernel source compiles with NVRTC, in each form that real workloads ask of it."""

from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace

import pytest
from neighbours import FUSIONS, PROLOGUES
from on_gpu import offline_builder, plain, solver_kind
from reference import having

import cudnn_select
from cudnn_select.activations import FUNCTIONS
from cudnn_select.candidates import registry
from cudnn_select.candidates.direct import sliding, tiled
from cudnn_select.candidates.fft import solver as fft
from cudnn_select.candidates.lowering import lower
from cudnn_select.dtypes import DTYPES
from cudnn_select.fusion import PLAIN, Border, ConvertInput, Fusion, Sparse, Whole
from cudnn_select.interop.filtering.pipeline import sobel
from cudnn_select.interop.filtering.separable import Separable
from cudnn_select.problem import PASSES
from cudnn_select.program.finish import finish
from cudnn_select.program.kernels import Source, text_of
from cudnn_select.program.norm import Norm
from cudnn_select.program.repair import Doubt, repair
from cudnn_select.program.steps import Kernel
from cudnn_select.runtime.compiler import OPTIONS
from cudnn_select.workloads import load

nvrtc = pytest.importorskip("cupy").cuda.nvrtc

FILES = sorted(Path(cudnn_select.__file__).parent.rglob("*.cu"))


def compile_for(source, architecture="sm_90a"):
    """Gives what the compiler says."""
    program = nvrtc.createProgram(text_of(source), source.path.name, [], [])
    try:
        nvrtc.compileProgram(program, [*OPTIONS, f"-arch={architecture}", "--ptxas-options=-v"])
    except nvrtc.NVRTCError:
        pytest.fail(nvrtc.getProgramLog(program))
    assert nvrtc.getCUBIN(program).startswith(b"\x7fELF")
    log = nvrtc.getProgramLog(program)
    nvrtc.destroyProgram(program)
    return log


@pytest.mark.parametrize("dtype", [name for name, each in DTYPES.items() if not each.complex])
@pytest.mark.parametrize(
    "path",
    [
        f
        for f in FILES
        if {"direct", "fft", "filtering", "winograd"}.isdisjoint(f.parts)
        and f.name not in ("real.cu", "repair.cu", "pointwise.cu", "checks.cu", "statistics.cu")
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
        compile_for(next(tiled.Tiled.propose(problem, (), None)).kernel(problem)[0].source)


@pytest.mark.parametrize("pass_", PASSES)
@pytest.mark.parametrize(("dtype", "architecture"), [("float16", "sm_90"), ("float32", "sm_75")])
def test_sliding_kernels_compile(dtype, architecture, pass_):
    for layer in load.settled(load.read("depthwise"), dtype=dtype, layout="NHWC")[1::6]:
        problem = layer.problem(pass_)
        compile_for(
            next(sliding.Sliding.propose(problem, (), offline_builder())).kernel(problem)[0].source,
            architecture,
        )


@pytest.mark.parametrize("pass_", PASSES[:2])
@pytest.mark.parametrize(("dtype", "architecture"), [("bfloat16", "sm_90"), ("float32", "sm_75")])
def test_the_kernel_for_sequences_compiles(dtype, architecture, pass_):
    p = plain(pass_, k=8, groups=8, size=(64,), dtype=dtype)
    compile_for(registry.parse("sequence4").solver.kernel(p)[0].source, architecture)


@pytest.mark.parametrize(
    ("dtype", "capability", "tile"), [("float16", 75, "32x256"), ("bfloat16", 90, "128x128")]
)
def test_the_tensor_core_kernel_compiles(dtype, capability, tile):
    p, rules = plain("backward_filter", dtype=dtype, channels_last=True), offline_builder()
    rules.hardware = replace(rules.hardware, capability=capability)
    (first, _) = lower(registry.parse(f"mma{tile}b1"), p, rules).steps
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
    solver = next(solver_kind(kind).propose(p, (), rules))
    compile_for(solver.lower(having(p, accumulates=True), rules).steps[0].source, architecture)


@pytest.mark.parametrize("dtype", ["float16", "float64"])
@pytest.mark.parametrize("activation", list(filter(None, FUNCTIONS)))
def test_each_activation_compiles(activation, dtype):
    p = plain(
        dtype=dtype, bias=True, residual=True, activation=activation, wide_bias=True, variable=True
    )
    compile_for(Kernel(finish(p), fusion=p.fusion).source, "sm_75")


@pytest.mark.parametrize("dtype", ["float16", "float32", "float64", "complex64"])
def test_the_filters_kernels_compile(dtype, monkeypatch):
    monkeypatch.setattr(fft, "_transform", lambda *_: SimpleNamespace(workspace_size=0))
    builder, p = offline_builder(allow_transforms=True), plain(c=1, k=4, dtype=dtype)
    bordered = Fusion(load=(ConvertInput("uint16"), Border("mirror"), Sparse()))
    cases = [
        ("fft0x8", having(p, bias=True, residual=True)),
        ("stencil2x4k1w8", p.replace(fusion=bordered)),
    ]
    if p.number.complex:
        cases.append(("real/transpose/gemm", plain(kernel=1, pad=0, dtype=dtype, groups=1)))
    else:
        long = plain(c=1, k=4, kernel=35, pad=17, dtype=dtype)
        cases += [("stencil2x4k4w8", long), ("fft0x8", p.replace(fusion=bordered))]
    if dtype == "float64":
        paired = bordered.without(Sparse).having(Whole("int16", True))
        line = plain(c=1, k=1, size=(40,), dtype=dtype, fusion=paired)
        cases += [
            ("stencil2x4k4w8", long.replace(fusion=bordered.having(Whole("int16")))),
            ("line", line),
        ]
    for name, problem in cases:
        for source in lower(registry.parse(name), problem, builder).sources:
            compile_for(source, "sm_75")


@pytest.mark.parametrize(
    ("dtype", "architecture", "name"),
    [("bfloat16", "sm_80", "winograd4x4x1s64"), ("float32", "sm_120", "winograd1x2x2s64")],
)
def test_the_transforms_of_winograd_compile(dtype, architecture, name):
    fusion = Fusion(FUSIONS["statistics"].store, PROLOGUES["all"])
    p = plain(size=(4, 8, 8), dtype=dtype, channels_last=True, fusion=fusion)
    builder = offline_builder(allow_transforms=True, allow_tf32=True)
    for source in lower(registry.parse(name), p, builder).sources:
        compile_for(source, architecture)


@pytest.mark.parametrize(
    "dtypes",
    [("float32", "float32"), ("uint8", "float16"), ("bool", "int64"), ("float16", "uint8")],
)
def test_the_separable_kernel_compiles(dtypes):
    stated, hardware = (dtypes[0], "float64", dtypes[1]), offline_builder().hardware
    separable = Separable(sobel(3, 0, "wrap"), (64, 64, 64), stated, 0.0, hardware)
    for source in separable.program().sources:
        compile_for(source, "sm_75")


@pytest.mark.parametrize("dtype", ["float16", "bfloat16", "complex128"])
@pytest.mark.parametrize("pass_", PASSES)
def test_the_repair_compiles(pass_, dtype):
    p = plain(pass_, dtype=dtype, wide=dtype == "bfloat16" and pass_ == "backward_filter")
    compile_for(repair(p, Doubt.NANS, None).source, "sm_75")
    compile_for(repair(p.replace(c=64, k=64), ~Doubt(0), PLAIN).source)


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
def test_the_norms_gradient_compiles(dtype):
    for source in Norm(2, 24, 100, 3, 1e-5, dtype, "float32", True).backward().sources:
        compile_for(source, "sm_75")


@pytest.mark.parametrize("name", ["pointwise.cu", "checks.cu"])
@pytest.mark.parametrize("dtype", ["float16", "bfloat16", "float32", "float64"])
def test_a_kernel_for_any_tensor_compiles(name, dtype):
    path = next(each for each in FILES if each.name == name)
    compile_for(Source(path, dtype, (("COMPLEX", 0),)), "sm_75")


def test_an_unknown_dtype_does_not_compile():
    with pytest.raises(pytest.fail.Exception, match="kernels take FLOAT16"):
        compile_for(finish(plain()).source._replace(dtype="float8"))
