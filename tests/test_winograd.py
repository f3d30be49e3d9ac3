"""Winograd's transform, on the GPU if there is one. See --problems."""

import random
from dataclasses import replace

import numpy as np
import pytest
from awkward import Awkward, assert_same_nans
from neighbours import FUSIONS, PROLOGUES, WHOLE, check_with_ops
from on_gpu import Case, first_precompiled, layer_for, offline_builder, pinned, plain
from reference import TOLERANCE, assert_close, convolve, exactly, having, random_operands

from cudnn_select import Cache, UnsupportedError
from cudnn_select.candidates import registry
from cudnn_select.candidates.families import families, far_ahead_of
from cudnn_select.candidates.guess import likeliest
from cudnn_select.candidates.lowering import lower
from cudnn_select.candidates.winograd import solver
from cudnn_select.fusion import Fusion, Pitch
from cudnn_select.program import executable
from cudnn_select.program.steps import Kernel
from cudnn_select.runtime.cuda import missing_gpu
from cudnn_select.workloads import load

pytestmark = [pytest.mark.anywhere, pytest.mark.filterwarnings("error")]

OWN = {"survey", "winograd_weights", "winograd_input", "winograd_output"}
FORMS = {
    "winograd4x4s1": {"size": (9, 14)},
    "winograd2x2s1": {"size": (5, 8)},
    "winograd1x4x4s1": {"size": (3, 5, 9)},
    "winograd4x1x4s1": {"size": (5, 11, 6)},
    "winograd4x1x1s1/": {"size": (6, 5, 7)},
}
SHARES = 8


@pytest.fixture
def small_slabs(monkeypatch):
    monkeypatch.setattr(solver, "_MIB", 2**13)


def wide(pass_="forward", **changes):
    return plain(pass_, **{"c": 16, "k": 24, "dtype": "bfloat16", "channels_last": True} | changes)


def whole_name(form, p):
    return (
        first_precompiled(p, form[:-1], allow_transforms=True, allow_tf32=True)
        if form[-1] == "/"
        else form
    )


def layer(p, form, **options):
    name = whole_name(form, p)
    return pinned(p, name, allow_transforms=True, allow_tf32=True, cache=Cache(None), **options)


def kernels_of(plan):
    steps = plan.executable().program.steps
    return {step.call.name for step in steps if isinstance(step, Kernel)}


def without_direct_sums(case, form):
    """Equal values would also come from those."""
    first_argument = executable._first_argument
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(
            executable, "_first_argument", lambda step: first_argument(replace(step, mend=False))
        )
        return case.result(layer(case.p, form, strict_nan=False))


class Changed(Case):
    def __init__(self, p, change):
        self.change = change
        with np.errstate(invalid="ignore"):
            super().__init__(p)

    def operands(self):
        a, b, *rest = random_operands(self.p)
        changed = exactly(a), exactly(b)
        self.change(*changed)
        return *(each.astype(a.dtype) for each in changed), *rest

    def result(self, conv):
        return exactly(self.run(conv).get())


def wild(seed):
    pick = random.Random(seed).choice
    form, axes = pick([*FORMS, "winograd4s1", "winograd4x1s1", "winograd1x4s1/"]), []
    for m in registry.parse(form.rstrip("/")).solver.tile:
        taps, padding = 3 if m > 1 else pick((1, 2, 3, 3, 5)), (pick(range(4)), pick(range(4)))
        axes.append((max(taps - sum(padding), pick((1, 2, 5, 6, 8, 13))), taps, padding))
    size, kernel, padding = zip(*axes, strict=True)
    p = wide(pick(("forward", "backward_data")), n=pick((1, 2, 3, 5)), size=size)
    p = p.replace(c=pick((8, 24, 40)), k=pick((8, 16, 72)), kernel=kernel, padding=padding)
    # An output that reads mostly padding is small beside its tile, so the finer dtypes would miss.
    dtype = pick(("bfloat16", "float16", "float32")) if min(size + p.out_size) > 2 else "bfloat16"
    p = p.replace(mirrored=pick((False, True)), dtype=dtype)
    blend = pick(({}, {"bias": p.written == "y", "residual": p.written == "y", "scaled": True}))
    return having(p, accumulates=bool(blend), **blend), form


@pytest.mark.parametrize("share", range(SHARES))
def test_any_form_is_right_on_any_problem(share, request, monkeypatch):
    count = request.config.getoption("--problems") // (3 if missing_gpu() else 1)
    for seed in range(share, count, SHARES):
        p, form = wild(seed)
        monkeypatch.setattr(solver, "_MIB", max(2**12, p.traffic // 2))  # for several slabs
        conv, precision = layer(p, form), "tf32" if p.dtype == "float32" else p.dtype
        choice = Case(p).check(conv, precision)
        assert choice.name.startswith(form), seed
        assert choice.ranking[0].checked, seed
        Awkward(p, ("nan", "inf")[seed // SHARES % 2], seed).check(conv, precision)


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize(
    ("of_x", "of_w"), [(1, 1), (1e-20, 1), (1e20, 1), (1, 1e-20), (1e20, 1e-20)]
)
def test_the_transform_itself_is_nearly_as_exact_as_rounding_at_any_scale(form, of_x, of_w):
    def scale(x, w):
        x *= of_x
        x[1] *= 1e-9
        w *= of_w
        w[::2] *= 1e9

    case = Changed(wide(**FORMS[form]), scale)
    actual = without_direct_sums(case, form)
    for part in (np.s_[0, ..., ::2], np.s_[0, ..., 1::2], np.s_[1, ..., ::2], np.s_[1, ..., 1::2]):
        expected = case.expected[part]
        rounding = np.linalg.norm(exactly(expected.astype(case.host[0].dtype)) - expected)
        assert np.linalg.norm(actual[part] - expected) < 1.6 * rounding


def bright(x, w):
    x[0, 3].flat[17] = 1e12


def faint_half(x, w):
    x[..., 4:] *= 1e-12


def filters_of_faint_channels(x, w):
    x[:, :8] *= 1e-6
    w[:5, 8:] = 0


def infinite_weight(x, w):
    w[1, 2].flat[0] = np.inf


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("change", [bright, faint_half, filters_of_faint_channels, infinite_weight])
def test_what_leaves_the_range_of_float16_is_summed_directly(form, change):
    size = (*FORMS[form]["size"][:-1], 16)
    case = Changed(p := wide(size=size), change)
    actual, (x, w) = case.result(layer(p, form)), map(exactly, case.host[:2])
    assert_same_nans(actual, case.expected, p.dtype)
    with np.errstate(invalid="ignore"):
        sizes = np.sqrt(case.outward(convolve(p, x**2, w**2)))
        errors = np.abs(actual - case.expected) / sizes
    if change is faint_half:
        errors[..., 4:8, :] = 0  # these tiles have both
    assert errors[np.isfinite(case.expected)].max() < TOLERANCE[p.dtype]


def test_a_mask_and_a_filter_of_zeros_need_no_direct_sum():
    def mask(x, w):
        x[..., :9] = x[1] = w[3] = 0

    case = Changed(p := wide(size=(8, 16)), mask)
    actual = without_direct_sums(case, "winograd4x4s1")
    assert_close(actual, case.expected, p.dtype)
    assert not any(part.any() for part in (actual[1], actual[:, :, :8], actual[..., 3]))


@pytest.mark.usefixtures("small_slabs")
@pytest.mark.parametrize("form", ["winograd4x1x4s1", "winograd4x1x1s1/"])
@pytest.mark.parametrize("name", FUSIONS)
def test_the_output_kernel_absorbs_every_store_op(name, form):
    load = (Pitch(WHOLE),) if name == "slice" else ()
    p = wide(n=3, k=72, **FORMS[form], dtype="float16", fusion=Fusion(FUSIONS[name].store, load))
    plan = check_with_ops(p, whole_name(form, p))
    assert plan.choice.ranking[0].checked
    assert kernels_of(plan) - {"statistics"} == OWN


@pytest.mark.parametrize("form", ["winograd1x4x4s1", "winograd4x1x1s1/", "/"])
@pytest.mark.parametrize("name", PROLOGUES)
def test_the_input_kernel_absorbs_load_ops_and_others_get_a_kernel_before(name, form):
    p = wide(size=(4, 5, 7), dtype="float16", fusion=Fusion(load=PROLOGUES[name]))
    p = p.replace(padding=((2, 0), (1, 1), (1, 1)))
    plan = check_with_ops(p, whole_name(form, p))
    assert plan.choice.ranking[0].checked
    assert kernels_of(plan) - {"repair"} == ({"pointwise"} if form == "/" else OWN)


@pytest.mark.parametrize("pass_", ["forward", "backward_data"])
def test_fixed_weights_are_transformed_once(pass_, monkeypatch):
    case = Awkward(p := wide(pass_), "nan")
    shapes = (case.outward(np.empty(p.shape(role))).shape for role in "xw")
    prepared = layer(p, "winograd4x4s1").prepare(pass_, *shapes, case.a.dtype, fixed_w=case.b)
    assert kernels_of(prepared._plan) == OWN - {"winograd_weights"}
    assert_same_nans(prepared(case.a, case.b), case.expected, p.dtype)


def test_the_check_refuses_a_transform_that_does_not_scale(monkeypatch):
    text_of = executable.text_of
    unscaled = "LARGEST_SHIFT = 100", "LARGEST_SHIFT = 10"
    monkeypatch.setattr(executable, "text_of", lambda source: text_of(source).replace(*unscaled))
    with pytest.warns(Warning, match="tiny sums"):
        Case(p := wide(size=(7, 7))).check(layer(p, "winograd4x4s1"))


@pytest.mark.parametrize(
    ("changes", "options", "reason"),
    [
        ({}, {"allow_transforms": False}, "allow_transforms is False"),
        ({"dtype": "float32"}, {}, "16-bit tensors, or TF32"),
        ({"stride": 2}, {}, "no stride"),
        ({"kernel": 5}, {}, "3 taps"),
        ({"size": (4, 4, 4)}, {}, "2 axes"),
        ({"channels_last": False}, {}, "put transpose/ first"),
        ({"pass_": "backward_filter"}, {}, "no filter gradient"),
    ],
)
def test_it_says_why_it_cannot_run(changes, options, reason):
    builder = offline_builder(**{"allow_transforms": True} | options)
    with pytest.raises(UnsupportedError, match=reason):
        lower(registry.parse("winograd4x4s1"), wide(**changes), builder)


def proposed(p, **policy):
    found = families(p, offline_builder(**policy), 4)
    names = [each.name for family in found for each in (family, *family.own)]
    return [name for name in names if "winograd" in name]


@pytest.mark.parametrize("layout", ["NHWC", "NCHW"])
def test_it_is_proposed_for_wide_layers_only_where_transforms_are_allowed(layout):
    for row in load.settled(load.read("wide"), dtype="bfloat16", layout=layout):
        assert proposed(row.problem("forward"), allow_transforms=True)
        assert not proposed(row.problem("forward"))
    assert not proposed(wide(c=32, k=32, size=(512, 512)), allow_transforms=True)


def test_after_a_transpose_it_is_not_taken_for_a_direct_sum():
    p = wide(n=1, c=512, k=512, size=(6, 178, 322), pad=0, channels_last=False)
    builder = offline_builder(allow_transforms=True)
    assert min(families(p, builder, 4), key=lambda family: family.estimate).name == "transpose"
    assert next(likeliest(p, builder)).name.startswith("transpose/winograd4x")
    assert next(far_ahead_of(3.3e-3, p, builder)).name.startswith("transpose/winograd4x")


def test_slabs_bound_its_workspace():
    p = wide(n=1, c=512, k=512, size=(6, 704, 1280), pad=0)
    builder = offline_builder(allow_transforms=True, workspace_limit=2**28)
    first = next(likeliest(p, builder))
    assert "winograd" in first.name
    assert lower(first, p, builder).workspace <= 2**28


@pytest.mark.gpu
@pytest.mark.parametrize("last", [True, False])
def test_a_search_picks_it(last):
    p = wide(n=1, c=512, k=512, size=(4, 64, 64), channels_last=last, pad=1)
    conv = layer_for(p, allow_transforms=True, time_budget=0.3, cache=Cache(None))
    shapes = (np.moveaxis(np.empty(p.shape(r), bool), 1, -1 if last else 1).shape for r in "xw")
    choice = conv.prepare("forward", *shapes, "bfloat16").choice
    assert "winograd" in choice.name
    assert choice.ranking[0].checked
