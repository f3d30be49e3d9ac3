"""The tensor-core kernels for few channels, on the GPU or else from their own source on the CPU."""

from dataclasses import replace

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from on_gpu import Case, builder, layer_for, offline_builder, pinned, plain, solver_kind
from reference import assert_close, blended, having, random_operands, scalars_of
from strategies import thin_tiles
from test_kernels_on_cpu import execute, laid_out

from cudnn_select import Cache, CudnnSelectError
from cudnn_select.candidates import registry
from cudnn_select.candidates.lowering import lower
from cudnn_select.problem import PASSES

pytestmark = pytest.mark.anywhere

KINDS = ("expand", "contract", "outer")


def proposed(p, rules):
    return [each for kind in KINDS for each in solver_kind(kind).propose(p, (), rules)]


@pytest.mark.parametrize("kind", KINDS)
@settings(max_examples=30)
@given(data=st.data())
def test_any_shape_of_work_is_right(kind, data):
    rules = builder(allow_tf32=True)
    # So that a block takes several tiles, and some results are larger than L2.
    rules.hardware = replace(rules.hardware, processors=2, l2_bytes=2**13)
    p, name = data.draw(thin_tiles(kind, rules))
    host = random_operands(p)
    a, b, bias, out = (None if x is None else laid_out(x, p.channels_last) for x in host)
    execute(lower(registry.parse(name), p, rules), a, b, out, bias)
    assert_close(out, blended(p, *host, *scalars_of(p)), p.dtype.replace("float32", "tf32"))


@pytest.mark.parametrize("larger", [False, True])
@pytest.mark.parametrize(("dtype", "last"), [("float16", True), ("float32", False)])
def test_only_a_result_larger_than_l2_is_streamed(cpu, dtype, last, larger):
    p = plain(c=3, k=32, size=(8, 16), dtype=dtype, channels_last=last)
    rules = builder(allow_tf32=True)
    rules.hardware = replace(rules.hardware, l2_bytes=p.nbytes("y") - larger)
    program = lower(registry.parse("expand1x8x16c32w4b1"), p, rules)
    assert program.steps[0].call.fields[-1] == larger  # `streams`, which bars the ordinary store
    host = random_operands(p)
    a, b, _, out = (None if x is None else laid_out(x, last) for x in host)
    execute(program, a, b, out, None)
    assert_close(out, blended(p, *host, 1, 0), dtype.replace("float32", "tf32"))


@pytest.mark.parametrize(
    ("name", "c", "k", "kernel", "stride"),
    [
        ("outer1x16x16c64s2w8b1", 3, 64, 7, 2),
        ("outer1x4x8c64s1w1b1", 1, 72, 3, 1),
        ("outer1x8x16c32s1w4b1", 40, 3, 3, 1),
        ("outer1x4x8c16s1w2b1", 2, 8, 2, 1),
    ],
)
def test_a_filter_gradient_goes_through_shared_memory(name, c, k, kernel, stride):
    shape = {"c": c, "k": k, "size": (37, 41), "kernel": kernel, "stride": stride}
    p, rules = plain("backward_filter", dtype="float16", channels_last=True, **shape), builder()
    rules.hardware = replace(rules.hardware, processors=2)
    host, program = random_operands(p), lower(registry.parse(name), p, rules)
    assert ("STAGED", 1) in program.steps[0].source.macros
    a, b, _, out = (None if x is None else laid_out(x, True) for x in host)
    execute(program, a, b, out, None)
    assert_close(out, blended(p, *host, 1, 0), p.dtype)


@pytest.mark.parametrize("pass_", PASSES)
@pytest.mark.parametrize(("c", "k"), [(3, 32), (32, 3)])
@pytest.mark.parametrize(("dtype", "last"), [("float16", True), ("float32", False)])
def test_the_first_proposal_serves_a_layer_with_its_whole_epilogue(pass_, c, k, dtype, last):
    p = plain(pass_, n=1, c=c, k=k, size=(5, 12), dtype=dtype, channels_last=last, scaled=True)
    if pass_ == "forward":
        p = having(p, bias=True, residual=True, activation="silu", variable=True, wide_bias=last)
    name = proposed(p, builder(allow_tf32=True))[0].name
    choice = Case(p).check(pinned(p, name, allow_tf32=True), dtype.replace("float32", "tf32"))
    assert choice.name == name
    assert choice.workspace == 0 or pass_ == "backward_filter"


@pytest.mark.parametrize("pass_", PASSES)
@pytest.mark.parametrize("last", [False, True])
def test_a_new_size_compiles_nothing(pass_, last):
    p, rules = plain(pass_, c=3, k=64, dtype="float16", channels_last=last), offline_builder()
    solver = proposed(p, rules)[0]
    sizes = p, p.replace(n=7, size=(224, 224)), p.replace(size=(33, 1001))
    first, *others = (solver.lower(each, rules).sources for each in sizes)
    assert others == [first, first]


@pytest.mark.parametrize("pass_", PASSES)
def test_the_search_times_them(pass_):
    p = plain(pass_, n=1, c=3, k=32, size=(5, 12), dtype="float16", channels_last=True)
    choice = Case(p).check(layer_for(p, cache=Cache(None), time_budget=0.05))
    kind = KINDS[PASSES.index(pass_)]
    assert any(trial.time for trial in choice.ranking if trial.name.startswith(kind))


def test_older_gpus_and_plain_float32_go_without():
    p, rules = plain(c=3, dtype="float16"), offline_builder()
    assert proposed(p, rules)
    assert not proposed(p.replace(dtype="float32"), rules)
    rules.hardware = replace(rules.hardware, capability=75)
    assert not proposed(p, rules)


@pytest.mark.parametrize(
    ("name", "cause"),
    [
        ("expand8x32", "not written like expand1x8x32c64w8b2"),
        ("expand1x8x24c8w4b1", "odd sides"),
        ("expand1x8x32c512w4b1", "registers"),
        ("expand1x8x32c8w3b1", "warps"),
        ("expand1x8x32c8w99b1", "warps"),
        ("contract24w4b1", "strip is odd"),
        ("outer1x8x32c64s1w4b3", "only for the filter gradient"),
    ],
)
def test_a_bad_name_says_why(name, cause):
    p = plain(c=3, dtype="float16")
    with pytest.raises(CudnnSelectError, match=cause):
        Case(p).run(layer_for(p, algo={"forward": name}, cache=Cache(None)))
