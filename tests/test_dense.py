"""What can be known of the dense kernels without a GPU: their indices, and that they compile."""

import itertools
import subprocess
from dataclasses import replace
from math import prod
from pathlib import Path

import numpy as np
import pytest
from neighbours import FUSIONS
from on_gpu import offline_builder, plain
from reference import convolve, random_operands
from test_kernels_compile import compile_for
from wild_dense import wild_case

from cudnn_select.candidates import registry
from cudnn_select.candidates.direct import dense
from cudnn_select.candidates.direct.dense import correlation
from cudnn_select.candidates.direct.dense.correlation import View
from cudnn_select.candidates.direct.dense.solver import Dense
from cudnn_select.candidates.guess import likeliest
from cudnn_select.candidates.lowering import lower
from cudnn_select.errors import ArgumentError, UnsupportedError
from cudnn_select.problem import OPERANDS, PASSES, ceil_div
from cudnn_select.workloads import load

HALF = {"dtype": "float16", "channels_last": True}
LARGE = {"n": 8, "c": 64, "k": 64, "size": (128, 128)} | HALF
COMPILED = range(30)

# In the place of hopper.cuh. Only the copy engine's coordinates matter here.
PRELUDE = """
#include <cstdio>
#include <cstdlib>
#include <utility>
#define __device__
#define INLINE inline
struct Barrier {};
struct TensorMap {
    void load(unsigned to, Barrier, int a, int b, int c, int d, int e) const {
        printf("box %u %d %d %d %d %d\\n", to, a, b, c, d, e);
    }
};
struct Divisor {
    int value, multiplier, shift;
    int pop(int &n) const { const int digit = n % value; n /= value; return digit; }
};
template <int END, int I = 0, typename Body> void unrolled(Body body) {
    if constexpr (I < END) body(std::integral_constant<int, I>()), unrolled<END, I + 1>(body);
}
"""


def launches(program):
    return [step for step in program.steps if step.call.maps]


def viewed(memory, view):
    strides = [each * memory.itemsize for each in view.strides]
    return np.lib.stride_tricks.as_strided(memory[view.offset :], view.shape, strides)


def correlate(work, source, weights):
    result = np.zeros(work.target.shape)
    weights = weights[..., ::-1, ::-1, ::-1] if work.flipped else weights
    for tap in np.ndindex(work.taps):
        read = source
        axes = zip(tap, work.target.space, work.stride, work.dilation, work.lead, strict=True)
        for axis, (t, size, stride, dilation, lead) in enumerate(axes, 2):
            index = np.arange(size) * stride + t * dilation - lead
            held = (index >= 0) & (index < read.shape[axis])
            read = read.take(index, axis, mode="clip") * held.reshape(-1, *[1] * (4 - axis))
        result += np.einsum("nc...,kc->nk...", read, weights[(..., *tap)])
    return result


@pytest.mark.parametrize("seed", [seed for seed in range(90) if seed % 3 < 2])
def test_the_correlations_add_up_to_the_pass(seed):
    p = wild_case(seed)[0].replace(c=2, k=3, dtype="float64")
    a, b, *_ = random_operands(p)
    expected = convolve(p, a, b)
    a, b, due = (
        (np.moveaxis(v, 1, -1) if p.channels_last else v).ravel() for v in (a, b, expected)
    )
    flat, out = correlation.flattened(p), np.full(due.shape, np.nan)
    weights = View.of(flat, "w")
    is_forward = p.written == "y"
    for work in (
        [correlation.forward(flat, weights)] if is_forward else correlation.backward(flat, weights)
    ):
        viewed(out, work.target)[...] = correlate(
            work, viewed(a, work.source), viewed(b, work.weights)
        )
    np.testing.assert_allclose(out, due, atol=1e-12)


def traced(call, places, tile, band, folder):
    """What window.cuh's own source makes of a launch's numbers."""
    header = Path(dense.__file__).with_name("window.cuh").read_text()
    main = (Path(__file__).parent / "host" / "window.cpp").read_text()
    fields = np.frombuffer(call._replace(fields=call.fields[1:2]).packed(), "u4")
    macros = dict(call.source.macros) | {"PLACES": places, "FIELDS": ",".join(map(str, fields))}
    text = "".join(f"#define {name} {value}\n" for name, value in macros.items())
    text += f"typedef {'float' if call.source.dtype == 'float32' else 'short'} T;\n"
    text += header.replace('#include "hopper.cuh"', PRELUDE) + main
    command = ["g++", "-std=c++17", "-x", "c++", "-", "-o", folder / "window"]
    subprocess.run(command, input=text, text=True, check=True)
    lines = subprocess.check_output([folder / "window", str(tile), str(band)], text=True)
    rows = [line.split() for line in lines.splitlines()]
    return [
        [tuple(map(int, row[1:])) for row in rows if row[0] == kind]
        for kind in ("tile", "box", "read")
    ]


@pytest.mark.parametrize("seed", [seed for seed in range(60) if seed % 3 != 1])
def test_each_tap_finds_its_pixel_in_the_window(seed, tmp_path):
    p, solver, builder = wild_case(seed)
    (step,) = launches(solver.lower(p, builder))
    flat, m, source = correlation.flattened(p), dict(step.call.source.macros), step.call.maps[0]
    work = correlation.forward(flat, View.of(flat, "w"))
    n, _, deep, down, across = work.target.shape
    counts = ceil_div(across, m["TILE_X"]), ceil_div(down, m["TILE_Y"]), deep, n
    band = prod(work.taps[:2]) // m["TAPS_Y"] - 1
    places = 16 if p.written == "w" else 64
    (corner,), boxes, reads = traced(step.call, places, prod(counts) - 1, band, tmp_path)
    assert corner == ((counts[0] - 1) * m["TILE_X"], (counts[1] - 1) * m["TILE_Y"], deep - 1, n - 1)

    first = 0 if m["PLANAR"] else 1  # the map's axis for x
    held = {}
    for offset, *start in boxes:
        spans = [
            range(start[axis], start[axis] + source.box[axis], source.steps[axis])
            for axis in (first + 2, first + 1, first)
        ]
        held |= enumerate(itertools.product(*spans), offset // (m["DEPTH"] * p.itemsize))
    assert len(held) == m["PIECES"] * m["PIECE_PIXELS"]
    pairs = itertools.product(range(m["TILE_X"] * m["TILE_Y"]), range(m["TAPS_Y"]))
    assert sorted(each[:2] for each in reads) == list(pairs)
    for (pixel, tap_y, found), tap_x in itertools.product(reads, range(m["TAPS_X"])):
        out = corner[2], corner[1] + pixel // m["TILE_X"], corner[0] + pixel % m["TILE_X"]
        tap = work.taps[0] - 1, work.taps[1] - m["TAPS_Y"] + tap_y, tap_x
        axes = zip(out, tap, work.stride, work.dilation, work.lead, strict=True)
        due = tuple(i * stride + t * dilation - lead for i, t, stride, dilation, lead in axes)
        assert held[found + tap_x * m["DILATION_X"]] == due


def test_tensor_maps_keep_the_drivers_rules_and_stay_within_their_tensors():
    for seed in range(300):
        p, solver, builder = wild_case(seed)
        program = solver.lower(p, builder)
        sizes = dict(zip(("a", "b", "out"), map(p.nbytes, OPERANDS[p.pass_]), strict=True))
        sizes |= {"residual": sizes["out"], "workspace": program.workspace}
        for step in launches(program):
            assert step.call.shared <= builder.hardware.shared_bytes
            for each in step.call.maps:
                buffer, offset = step.place(each.buffer)
                assert not any(n % 16 for n in (offset, *each.strides, each.box[0] * p.itemsize))
                assert max(each.box) <= 256
                assert each.swizzle in (0, 32, 64, 128)
                last = np.dot(np.subtract(each.shape, 1), (p.itemsize, *each.strides))
                assert offset + last < sizes[buffer]


@pytest.mark.parametrize("seed", COMPILED)
def test_any_tile_compiles(seed):
    p, solver, builder = wild_case(seed)
    compile_for(launches(solver.lower(p, builder))[0].source)


def test_those_cover_each_switch_both_ways():
    programs = (solver.lower(p, builder) for p, solver, builder in map(wild_case, COMPILED))
    seen = {macro for each in programs for macro in launches(each)[0].source.macros}
    switches = "RESIDENT", "TRANSPOSED", "PLANAR", "FLIP", "STAGED"
    wanted = {*itertools.product(switches, (0, 1)), ("STAGED", 2), ("RESIDUAL", 1), ("SLABS", 3)}
    assert wanted <= seen
    kinds = {(p.pass_, p.dtype) for p, *_ in map(wild_case, COMPILED)}
    assert kinds == set(itertools.product(PASSES, ("float16", "bfloat16", "float32")))


@pytest.mark.parametrize("name", FUSIONS)
@pytest.mark.parametrize("dtype", ["bfloat16", "float32"])
def test_each_op_compiles(name, dtype):
    p = plain(dtype=dtype, channels_last=True, fusion=FUSIONS[name])
    program = lower(registry.parse("dense16x4n48d16"), p, offline_builder(allow_tf32=True))
    for source in program.sources:
        compile_for(source)


@pytest.mark.parametrize("pass_", PASSES)
@pytest.mark.parametrize("row", ["dncnn", "esrgan_merge", "unet32", "vocoder32"])
def test_instant_takes_it_and_its_products_run_side_by_side(row, pass_):
    layers = load.settled(load.read("dense"), dtype="float16", layout="NHWC")
    p, builder = next(each for each in layers if each.name == row).problem(pass_), offline_builder()
    candidate = next(likeliest(p, builder))
    assert isinstance(candidate.solver, Dense)
    log = compile_for(launches(lower(candidate, p, builder))[0].source)
    assert "Performance Loss" not in log
    assert " 0 bytes spill stores" in log


@pytest.mark.parametrize("pass_", PASSES)
def test_a_new_batch_or_size_compiles_nothing(pass_):
    small, large = (
        launches(lower(registry.parse("dense16x16n64d32"), p, offline_builder()))[0]
        for p in (plain(pass_, **LARGE | {"n": 1, "size": (5, 33)}), plain(pass_, **LARGE))
    )
    assert small.source == large.source
    assert small.call.fields != large.call.fields


def test_instant_keeps_to_few_tiles_as_sizes_change():
    sizes = itertools.product(range(300, 1100, 97), range(400, 1300, 113))
    problems = [plain(**LARGE | {"n": 2, "size": size}) for size in sizes]
    assert len({next(Dense.propose(p, (), offline_builder())) for p in problems}) == 1


@pytest.mark.parametrize("capability", [80, 89, 100, 120])
def test_other_gpus_go_without_it(capability):
    p, builder = plain(**LARGE), offline_builder()
    assert list(Dense.propose(p, (), builder))
    builder.hardware = replace(builder.hardware, capability=capability)
    assert not list(Dense.propose(p, (), builder))
    with pytest.raises(UnsupportedError, match=r"compute capability 9\.0"):
        lower(registry.parse("dense16x16n64d32"), p, builder)


@pytest.mark.parametrize(
    ("name", "changes", "reason"),
    [
        ("dense16x16n64d32", {"c": 12}, "channels in 8s"),
        ("dense16x16n64d32", {"groups": 2}, "one group"),
        ("dense16x16n64d32", {"alignment": 8}, "aligned to 16"),
        ("dense16x16n64d32", {"channels_last": False}, "channels last"),
        ("dense16x16n64d32", {"dtype": "float32"}, "TF32"),
        ("dense16x16n64d32", {"pass_": "backward_data", "kernel": 1, "stride": 2}, "a tap for"),
        ("dense16x16n64d24", {"pass_": "backward_filter"}, "channels in 16s"),
        ("dense16x16n256d32", {}, "registers"),
        ("dense16x15n64d32", {}, "fill its tile"),
        ("dense16x16n64d24", {}, "bytes of channels"),
        ("dense16x16n64d64", {"stride": 7}, "shared memory"),
    ],
)
def test_it_says_what_it_cannot_run(name, changes, reason):
    with pytest.raises(UnsupportedError, match=reason):
        lower(registry.parse(name), plain(**LARGE | changes), offline_builder())


@pytest.mark.parametrize("name", ["dense16n64d32", "dense12x16n64d32", "dense16x16n40d32"])
def test_odd_names_are_refused(name):
    with pytest.raises(ArgumentError, match="dense16x16n64d32"):
        registry.parse(name)
