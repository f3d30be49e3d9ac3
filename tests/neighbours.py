"""Runs a pass with the ops that only the back end asks for, on data with a NaN and an offset."""

import math

import numpy as np
from awkward import assert_same_nans
from reference import activated, convolve, exactly, random_array, random_operands

from cudnn_select import Cache
from cudnn_select.activations import argument
from cudnn_select.fusion import (
    Bias,
    Border,
    Centre,
    Fusion,
    Gain,
    Gate,
    History,
    OutputPitch,
    Pitch,
    PixelScale,
    PlaneScale,
    PlaneShift,
    Preactivation,
    Residual,
    Shortcut,
    Statistics,
)
from cudnn_select.policy import Policy
from cudnn_select.problem import OPERANDS
from cudnn_select.runtime.cuda import cupy
from cudnn_select.tuning.modes import Tuner

WHOLE, START = 160, 8  # the channels around a slice, and where it starts
_LAYER = Fusion.of(0.5, bias=True, residual=True, activation="silu")

FUSIONS = {
    "gain": _LAYER.having(Gain()),
    "shortcut": _LAYER.without(Residual).having(Shortcut(), Gain()),
    "two addends": _LAYER.having(Shortcut()),
    "gate": Fusion((Gate(),)),
    "leaky gate": Fusion.of(residual=True).having(Gate(True, 0.1)),
    "statistics": Fusion.of(bias=True, residual=True).having(Statistics()),
    "pooled statistics": Fusion.of(bias=True).having(Statistics(True), Gain()),
    "slice": _LAYER.having(OutputPitch(WHOLE), Gain()),
}

PROLOGUES = {
    "group norm": (Centre(), PlaneScale(), PlaneShift(), Preactivation("silu")),
    "norm across channels": (PixelScale(), PlaneScale(), Preactivation("relu")),
    "history": (History(1),),
    "all": (Centre(), PixelScale(), PlaneShift(), Preactivation("silu"), History(1)),
    "border": (PlaneShift(), Border("mirror")),
}


def _upload(values, p, is_slice=False):
    """The whole array, which is 7 around a slice, and the address of the values."""
    values = np.moveaxis(values, 1, -1) if p.channels_last and values.ndim > 1 else values
    whole = np.ascontiguousarray(values)
    if is_slice:
        whole = np.full((*values.shape[:-1], WHOLE), 7, values.dtype)
        whole[..., START : START + values.shape[-1]] = values
    array = cupy().asarray(whole)
    return array, array.data.ptr + (START * values.itemsize if is_slice else 0)


def _operands(p):
    a, b, _, old = random_operands(p)
    shape = p.shape(p.written)
    given = {"a": a, "b": b, "out": old, "bias": random_array(shape[1], p.dtype, 3)}
    given |= {
        name: random_array(shape, p.dtype, seed)
        for seed, name in enumerate(("residual", "gate", "shortcut"))
    }
    given["gain"] = random_array(shape[1], "float32", 5)
    given["statistics"] = np.zeros(2 * p.n * shape[1], "float32")
    for seed, each in enumerate((each for op in p.fusion.load for each in op.operands), 6):
        shape = p.shape_of(each) if each.per == "history" else math.prod(p.shape_of(each))
        given[each.name] = random_array(shape, each.dtype or p.dtype, seed)
    given["gate"].flat[:3] = np.nan, 0, np.inf
    if Statistics in p.fusion:
        given["bias"] += 200
        given["residual"][-1, 0].flat[-1] = np.nan
    else:
        a.flat[-1] = np.nan
    return given


def _loaded(p, given):
    x, fusion, by_plane = exactly(given["a"]), p.fusion, (p.n, -1, *[1] * p.rank)
    x = x - given["centre"].reshape(by_plane) if Centre in fusion else x
    x = x * given["pixel_scale"].reshape(p.n, 1, *p.size) if PixelScale in fusion else x
    x = x * given["plane_scale"].reshape(by_plane) if PlaneScale in fusion else x
    x = x + given["plane_shift"].reshape(by_plane) if PlaneShift in fusion else x
    if op := fusion.get(Preactivation):
        x = activated(x, op.name)
    if Border in fusion:
        return np.pad(x, [(0, 0), (0, 0), *p.padding], "reflect")
    return np.concatenate([exactly(given["history"]), x], 2) if History in fusion else x


def _expected(p, given):
    fusion, by_channel = p.fusion, (-1, *[1] * p.rank)
    wanted = {each.name for op in fusion for each in op.operands}
    gain, bias, residual, gate = (
        exactly(given[name]) if name in wanted else np.array(float(name == "gain"))
        for name in ("gain", "bias", "residual", "gate")
    )
    sums = convolve(p.loaded, _loaded(p, given), given["b"]) * gain.reshape(by_channel)
    result = fusion.alpha * (sums + bias.reshape(by_channel)) + residual
    result = activated(result, argument(fusion.activation.name, fusion.activation.slope))
    result = result + exactly(given["shortcut"]) if Shortcut in fusion else result
    if op := fusion.get(Gate):
        opened = np.where(gate > 0, result, op.leak * result)
        return opened if op.leaky else np.where(gate <= 0, 0, result)
    return result


def check_with_ops(p, name):
    """Gives the plan."""
    policy = Policy(
        allow_tf32=name.startswith(("dense", "winograd")), allow_transforms="winograd" in name
    )
    plan = Tuner({p.pass_: name}, policy, Cache(None)).choose(p.pass_, p)
    assert plan.choice.name == name or not policy.allow_transforms
    given, is_slice = _operands(p), OutputPitch in p.fusion
    slices = {"a": Pitch in p.fusion, "out": is_slice, "residual": is_slice, "gate": is_slice}
    arrays = {key: _upload(values, p, slices.get(key)) for key, values in given.items()}
    room = cupy().cuda.alloc(plan.workspace)
    at = {key: address for key, (_, address) in arrays.items()} | {"workspace": room.ptr}
    at["bias"] = at["bias"] if Bias in p.fusion else 0
    plan.launch(0, tuple(at[key] for key in plan.executable().program.operands))
    out, channels = exactly(arrays["out"][0].get()), p.shape(OPERANDS[p.pass_][2])[1]
    if is_slice:
        assert (np.delete(out, np.s_[START : START + channels], -1) == 7).all()
        out = out[..., START : START + channels]
    out = np.moveaxis(out, -1, 1) if p.channels_last else out
    with np.errstate(invalid="ignore"):
        assert_same_nans(out, _expected(p, given), "tf32" if p.dtype == "float32" else p.dtype)
    if op := p.fusion.get(Statistics):
        axes = (0, *range(2, out.ndim)) if op.pooled else tuple(range(2, out.ndim))
        due = np.stack([out.mean(axes), out.var(axes)]).ravel()
        written = arrays["statistics"][0].get()[: len(due)]
        np.testing.assert_allclose(written, due, rtol=1e-4, atol=1e-8)
    return plan
