"""Random small problems, rich in odd sizes and size-1 axes."""

from hypothesis import reject
from hypothesis import strategies as st
from reference import flags, having

from cudnn_select.candidates import registry
from cudnn_select.candidates.direct.sliding import Sliding
from cudnn_select.dtypes import DTYPES
from cudnn_select.errors import UnsupportedError
from cudnn_select.problem import PASSES, Problem

REAL = tuple(name for name, number in DTYPES.items() if not number.complex)


@st.composite
def problems(
    draw,
    ranks=(1, 2, 3),
    strides=(1, 1, 2, 3),
    kernels=(1, 2, 3, 3, 5),
    dilations=(1, 1, 2),
    pads=(0, 0, 1, 2, 4),
    channels=(1, 2, 3, 8, 12),
    groups=(1, 1, 2, 3),
    batches=(1, 2, 3),
    dtypes=REAL,
    depthwise=False,
):
    def pick(values):
        return draw(st.sampled_from(values))

    rank, pass_, group_count = pick(ranks), pick(PASSES), pick(groups)
    stride, kernel, dilation = (
        tuple(pick(values) for _ in range(rank)) for values in (strides, kernels, dilations)
    )
    even = draw(st.booleans())
    padding = tuple((lo, lo if even else pick(pads)) for lo in [pick(pads) for _ in range(rank)])
    spare = {1: (0, 3, 13, 61, 300), 2: (0, 1, 5, 6, 14), 3: (0, 1, 2, 5)}[rank]
    size = tuple(
        max(1, d * (r - 1) + 1 - sum(pad)) + pick(spare)
        for r, d, pad in zip(kernel, dilation, padding, strict=True)
    )
    c, k = (1, pick((1, 1, 1, 2, 3))) if depthwise else (pick(channels), pick(channels))
    p = Problem(
        pass_,
        pick(batches),
        c * group_count,
        k * group_count,
        size,
        kernel,
        stride,
        padding,
        dilation,
        group_count,
        pick(dtypes),
        channels_last=draw(st.booleans()),
        mirrored=draw(st.booleans()),
    )
    return having(
        p,
        bias=pass_ != "backward_filter" and draw(st.booleans()),
        scaled=draw(st.booleans()),
        accumulates=draw(st.booleans()),
    )


def _fold_names(draw, kind, problem):
    sizes = (1, 2, 3) if problem.rank == 3 else (1, 1, 2, 3, 4, 8)
    return kind + "x".join(str(draw(st.sampled_from(sizes))) for _ in range(problem.rank))


@st.composite
def rewritten(draw, kind, dtypes=REAL):
    """A problem on which a kind of rewrite holds, and the rewrite's name."""
    narrowed = {
        "flip": {"strides": (1,)},
        "flip/fold": {"strides": (1,)},
        "subsample": {"kernels": (1,), "strides": (2, 3)},
        "split": {"batches": (2, 3, 5)},
        "rowfold": {"groups": (1,)},
    }.get(kind, {})
    p = draw(problems(dtypes=dtypes, **narrowed))
    if kind.startswith("flip"):
        pairs = zip(p.padding, p.span, strict=True)
        padding = tuple((min(lo, span - 1), min(hi, span - 1)) for (lo, hi), span in pairs)
        p = p.replace(padding=padding, size=tuple(map(max, p.size, p.span)))
    if kind == "split":
        return p, f"split{draw(st.integers(1, p.n - 1))}"
    if not kind.endswith(("fold", "block")):
        return p, kind
    name = _fold_names(draw, kind, p)
    if kind == "rowfold":
        cell = p.stride[-1] * int(name[-1])
        p = p.replace(channels_last=True, size=(*p.size[:-1], -(-p.size[-1] // cell) * cell))
    return p, name


REWRITE_KINDS = [
    "flip",
    "fold",
    "rowfold",
    "block",
    "flip/fold",
    "transpose",
    "subsample",
    "pad",
    "split",
]


def depthwise_problems(dtypes=("float16", "bfloat16", "float32"), kernels=(1, 2, 3, 3, 4, 7)):
    return problems(
        ranks=(1, 2, 2),
        strides=(1, 2),
        kernels=kernels,
        dilations=(1,),
        groups=(1, 3, 8, 20, 136),
        dtypes=dtypes,
        depthwise=True,
    )


@st.composite
def sliding_tiles(draw, pass_):
    """A problem for the sliding kernels, and any tile that can run it."""

    def pick(*values):
        return draw(st.sampled_from(values))

    channels, strip = pick((8, 8), (24, 8), (24, 24), (96, 48), (256, 128))
    shapes = {"ranks": (2,), "strides": (1, 2), "kernels": (3, 1, 2, 4, 5, 7), "dilations": (1,)}
    p = draw(problems(**shapes, dtypes=("float16", "bfloat16", "float32"))).replace(
        pass_=pass_, c=channels, k=channels, groups=channels, channels_last=True
    )
    p = having(p, bias=flags(p).bias and pass_ != "backward_filter")
    tile = Sliding(pick(3, 1, 7, 100), pick(2, 1, 4, 7, 8), pick(1, 2, 4, 8), strip)
    try:
        tile.kernel(p)
    except UnsupportedError:
        reject()
    return p, tile


@st.composite
def sequences(draw):
    """A problem for the kernel of channels-first sequences, and a name of it."""

    def pick(*values):
        return draw(st.sampled_from(values))

    p = draw(problems(ranks=(1,), strides=(1,), dilations=(1,), dtypes=("float16",)))
    channels, taps, size = pick(3, 1, 20), pick(4, 1, 2, 9, 31), pick(8, 4, 36, 64, 1000)
    padding = taps - 1 + pick(0, 0, 4, 16)
    before = draw(st.integers(0, padding))
    p = p.replace(
        pass_=pick("forward", "backward_data"),
        c=channels,
        k=channels,
        groups=channels,
        size=(size,),
        kernel=(taps,),
        padding=((before, padding - before),),
        dtype=pick("float16", "bfloat16", "float32"),
        channels_last=False,
    )
    return p, f"sequence{pick(1, 2, 4)}"


@st.composite
def mma_tiles(draw):
    """A problem for the tensor-core filter gradient, and the name of any tile."""
    shapes = {"channels": (8, 16, 40), "groups": (1, 1, 2), "kernels": (1, 2, 3)}
    p = draw(problems(**shapes, dtypes=("float16", "bfloat16")))
    tiles = ("32x64", "32x256", "64x128", "64x192", "128x64", "128x128")
    name = f"mma{draw(st.sampled_from(tiles))}b{draw(st.sampled_from((1, 7, 264)))}"
    return having(p, pass_="backward_filter", channels_last=True, bias=False), name


@st.composite
def thin_tiles(draw, kind, rules):
    """A problem for one of the thin kernels, and any shape of work that can run it."""

    def pick(*values):
        return draw(st.sampled_from(values))

    pass_ = "backward_filter" if kind == "outer" else pick("forward", "backward_data")
    thin, broad = pick(3, 1, 2, 4, 5), pick(32, 3, 8, 20, 41, 64, 72)
    few_inputs = (
        pick(True, False) if kind == "outer" else (kind == "expand") == (pass_ == "forward")
    )
    shapes = {"groups": (1,), "strides": (1, 1, 2, 3) if few_inputs else (1,), "batches": (1, 2)}
    p = draw(problems(**shapes, dtypes=("float16", "bfloat16", "float32")))
    c, k = (thin, broad) if few_inputs else (broad, thin)
    p = having(
        p, pass_=pass_, c=c, k=k, bias=flags(p).bias and kind != "outer", alignment=pick(16, 16, 4)
    )
    tile = pick(
        *("1x1x128", "1x8x16", "2x4x8", "1x4x32", "4x2x16", "1x2x128")[: 6 if p.rank > 1 else 1]
    )
    name = {
        "expand": f"expand{tile}c{pick(32, 8, 24, 64)}w{pick(4, 2)}b1",
        "contract": f"contract{pick(32, 16, 48)}w{pick(2, 4)}b1",
        "outer": f"outer{tile}c{pick(32, 16, 64)}s{pick(1, 2, 4)}w{pick(4, 2, 8, 1)}b1",
    }[kind]
    try:
        registry.parse(name).solver.kernel(p, rules)
    except UnsupportedError:
        reject()
    return p, name
