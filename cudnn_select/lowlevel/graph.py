"""The graph interface: one convolution as a graph, its engines, and cuDNN's ranking of them."""

from __future__ import annotations

import re
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

from ..errors import ArgumentError, CudnnError
from ..problem import OPERANDS, ROLES, Pass, as_pass, dense_strides
from .backend import Descriptor
from .backend_enums import Attr, Kind, Pointwise, Type
from .enums import BehaviorNote, ConvolutionMode, DataType, HeuristicMode, KnobType, NumericalNote
from .handle import Handle
from .native import data_type, sum_type
from .profile import DeviceProfile

#: The unique ids of x, w and y in every graph, then of whichever of bias and residual it has.
TENSOR_IDS = (1, 2, 3, 4, 5)
_FIRST_VIRTUAL = 10
_ACTIVATIONS = {
    "relu": Pointwise.RELU_FWD,
    "silu": Pointwise.SWISH_FWD,
    "gelu": Pointwise.GELU_FWD,
    "tanh": Pointwise.TANH_FWD,
    "sigmoid": Pointwise.SIGMOID_FWD,
}

_OPERATIONS: dict[Pass, tuple[Kind, str, tuple[str, str, str]]] = {
    "forward": (Kind.OPERATION_CONVOLUTION_FORWARD, "FORWARD", ("X", "W", "Y")),
    "backward_data": (Kind.OPERATION_CONVOLUTION_BACKWARD_DATA, "BWD_DATA", ("DX", "W", "DY")),
    "backward_filter": (
        Kind.OPERATION_CONVOLUTION_BACKWARD_FILTER,
        "BWD_FILTER",
        ("X", "DW", "DY"),
    ),
}
_MOST = 20  # more than the notes or knobs of any engine
_MOST_RANKED = 1000


@dataclass(frozen=True)
class TensorSpec:
    """A tensor in a graph: its shape (N, C, ...), and its strides in elements (default: NCHW)."""

    shape: Sequence[int]
    dtype: Any = "float32"
    strides: Sequence[int] | None = None
    alignment: int = 16  # bytes

    def _describe(self, unique_id: int) -> Descriptor:
        if not all(size > 0 for size in self.shape):  # cuDNN would accept it
            raise ArgumentError(f"shape {tuple(self.shape)} has an empty axis")
        strides = self.strides or dense_strides(tuple(self.shape), False)
        return (
            Descriptor(Kind.TENSOR)
            .set(Attr.TENSOR_DATA_TYPE, Type.DATA_TYPE, data_type(self.dtype))
            .set(Attr.TENSOR_DIMENSIONS, Type.INT64, *self.shape)
            .set(Attr.TENSOR_STRIDES, Type.INT64, *strides)
            .set(Attr.TENSOR_UNIQUE_ID, Type.INT64, unique_id)
            .set(Attr.TENSOR_BYTE_ALIGNMENT, Type.INT64, self.alignment)
            .set(Attr.TENSOR_IS_VIRTUAL, Type.BOOLEAN, bytes([unique_id >= _FIRST_VIRTUAL]))
            .finalize()
        )


@dataclass(frozen=True)
class EngineConfig:
    """An engine's number and the values of its knobs. As text: ``engine62:TILE_SIZE=4,TILEK=1``."""

    engine: int
    knobs: tuple[tuple[KnobType, int], ...] = ()

    def __post_init__(self) -> None:
        object.__setattr__(self, "knobs", tuple(sorted(dict(self.knobs).items())))

    def with_knob(self, knob: KnobType, value: int) -> EngineConfig:
        return EngineConfig(self.engine, (*self.knobs, (knob, value)))

    def __str__(self) -> str:
        knobs = ",".join(f"{knob.name}={value}" for knob, value in self.knobs)
        return f"engine{self.engine}:{knobs}" if knobs else f"engine{self.engine}"

    @classmethod
    def parse(cls, name: str) -> EngineConfig:
        setting = r"\w+=-?\d{1,18}"
        match = re.fullmatch(rf"engine(\d{{1,9}})(?::({setting}(?:,{setting})*))?", name)
        if not match:
            raise ArgumentError(f"{name!r} is not of the form engine62:TILE_SIZE=4,TILEK=1")
        knobs = []
        for knob, value in re.findall(r"(\w+)=(-?\d+)", match[2] or ""):
            if knob in KnobType.__members__:
                knobs.append((KnobType[knob], int(value)))
            elif re.fullmatch(r"UNKNOWN_\d{1,9}", knob):
                knobs.append((KnobType(int(knob.removeprefix("UNKNOWN_"))), int(value)))
            else:
                raise ArgumentError(f"{name!r} has an unknown knob, {knob}")
        return cls(int(match[1]), tuple(knobs))


class Engine:
    """One of cuDNN's implementations, known to accept a graph. Made by `Graph.engine`."""

    def __init__(self, index: int, descriptor: Descriptor) -> None:
        self.index, self.descriptor = index, descriptor

    @cached_property
    def numerical_notes(self) -> frozenset[NumericalNote]:
        notes = self.descriptor.get(Attr.ENGINE_NUMERICAL_NOTE, Type.NUMERICAL_NOTE, _MOST)
        return frozenset(map(NumericalNote, notes))

    @cached_property
    def behavior_notes(self) -> frozenset[BehaviorNote]:
        notes = self.descriptor.get(Attr.ENGINE_BEHAVIOR_NOTE, Type.BEHAVIOR_NOTE, _MOST)
        return frozenset(map(BehaviorNote, notes))

    @cached_property
    def knobs(self) -> dict[KnobType, range]:
        """The values that each knob takes. Not every combination of them builds."""
        return {
            KnobType(info.get_int(Attr.KNOB_INFO_TYPE, Type.KNOB_TYPE)): range(
                info.get_int(Attr.KNOB_INFO_MINIMUM_VALUE),
                info.get_int(Attr.KNOB_INFO_MAXIMUM_VALUE) + 1,
                max(1, info.get_int(Attr.KNOB_INFO_STRIDE)),
            )
            for info in self.descriptor.children(Attr.ENGINE_KNOB_INFO, Kind.KNOB_INFO, _MOST)
        }

    def __repr__(self) -> str:
        notes = sorted(map(str, [*self.numerical_notes, *self.behavior_notes]))
        return f"<Engine {self.index} {' '.join(notes)}>"


class Graph:
    """One pass of one convolution, for the GPU of a handle or of a device profile.

    A gradient is described like the tensor that it belongs to. Groups follow from the channel
    counts. `padding` holds an int or a (before, after) pair per axis. `alpha` and `beta` are
    fixed in every plan made from the graph.

    The result may go on to have a `residual` added, then a `bias` of shape (1, channels, 1, ...),
    and then an `activation`: "relu", "silu", "gelu", "tanh" or "sigmoid".
    """

    def __init__(
        self,
        target: Handle | DeviceProfile,
        pass_: str,
        x: TensorSpec,
        w: TensorSpec,
        y: TensorSpec,
        *,
        padding: Sequence[int | tuple[int, int]] | None = None,
        stride: Sequence[int] | None = None,
        dilation: Sequence[int] | None = None,
        mode: ConvolutionMode = ConvolutionMode.CROSS_CORRELATION,
        alpha: float = 1,
        beta: float = 0,
        bias: TensorSpec | None = None,
        residual: TensorSpec | None = None,
        activation: str | None = None,
    ) -> None:
        self.target = target
        self._engines: dict[int, Engine] = {}
        rank, sums = len(x.shape) - 2, sum_type(data_type(x.dtype))
        pairs = [(p, p) if isinstance(p, int) else p for p in padding or [0] * rank]
        convolution = (
            Descriptor(Kind.CONVOLUTION)
            .set(Attr.CONVOLUTION_COMP_TYPE, Type.DATA_TYPE, sums)
            .set(Attr.CONVOLUTION_CONV_MODE, Type.CONVOLUTION_MODE, mode)
            .set(Attr.CONVOLUTION_SPATIAL_DIMS, Type.INT64, rank)
            .set(Attr.CONVOLUTION_PRE_PADDINGS, Type.INT64, *(pair[0] for pair in pairs))
            .set(Attr.CONVOLUTION_POST_PADDINGS, Type.INT64, *(pair[1] for pair in pairs))
            .set(Attr.CONVOLUTION_FILTER_STRIDES, Type.INT64, *(stride or [1] * rank))
            .set(Attr.CONVOLUTION_DILATIONS, Type.INT64, *(dilation or [1] * rank))
            .finalize()
        )
        kind, stem, names = _OPERATIONS[as_pass(pass_)]
        prefix = f"OPERATION_CONVOLUTION_{stem}_"
        real = Type.DOUBLE if sums == DataType.DOUBLE else Type.FLOAT
        operation = Descriptor(kind).link(Attr[prefix + "CONV_DESC"], convolution)
        operation.set(Attr[prefix + "ALPHA"], real, alpha).set(Attr[prefix + "BETA"], real, beta)
        tensors = list(map(TensorSpec._describe, (x, w, y), TENSOR_IDS))
        written = ROLES.index(OPERANDS[as_pass(pass_)][2])
        added = list(map(TensorSpec._describe, filter(None, (bias, residual)), TENSOR_IDS[3:]))
        partial = replace((x, w, y)[written], dtype=sums)
        tensors[written], later = _epilogue(tensors[written], partial, added[::-1], activation)
        for name, tensor in zip(names, tensors, strict=True):
            operation.link(Attr[prefix + name], tensor)
        self.descriptor = Descriptor(Kind.OPERATIONGRAPH)
        self.descriptor.link(Attr.OPERATIONGRAPH_OPS, operation.finalize(), *later)
        if isinstance(target, Handle):
            self.descriptor.link(Attr.OPERATIONGRAPH_HANDLE, target)
        self.descriptor.finalize()

    def _for_target(self, descriptor: Descriptor, profile_attribute: Attr) -> Descriptor:
        if isinstance(self.target, DeviceProfile):
            descriptor.link(profile_attribute, self.target.descriptor)
        return descriptor.finalize()

    def engine(self, index: int) -> Engine:
        """The engine with this number; raises if it does not accept the graph."""
        if index not in self._engines:
            descriptor = Descriptor(Kind.ENGINE).link(Attr.ENGINE_OPERATION_GRAPH, self.descriptor)
            descriptor.set(Attr.ENGINE_GLOBAL_INDEX, Type.INT64, index)
            self._for_target(descriptor, Attr.ENGINE_DEVICEPROP)
            self._engines[index] = Engine(index, descriptor)
        return self._engines[index]

    def engines(self) -> list[Engine]:
        """Every engine that accepts the graph, ranked or not."""
        found = []
        for index in range(self.descriptor.get_int(Attr.OPERATIONGRAPH_ENGINE_GLOBAL_COUNT)):
            try:
                found.append(self.engine(index))
            except CudnnError:
                continue
        return found

    def heuristics(self, mode: HeuristicMode = HeuristicMode.A) -> list[EngineConfig]:
        """cuDNN's ranking, likeliest to be fastest first."""
        return self.top(_MOST_RANKED, mode)

    def top(self, count: int, mode: HeuristicMode = HeuristicMode.A) -> list[EngineConfig]:
        """The first `count` of the ranking, which costs about 0.3 ms a configuration."""
        ranking = Descriptor(Kind.ENGINEHEUR).link(Attr.ENGINEHEUR_OPERATION_GRAPH, self.descriptor)
        ranking.set(Attr.ENGINEHEUR_MODE, Type.HEUR_MODE, mode)
        self._for_target(ranking, Attr.ENGINEHEUR_DEVICEPROP)
        count = min(count, ranking.count(Attr.ENGINEHEUR_RESULTS, Type.BACKEND_DESCRIPTOR))
        results = ranking.children(Attr.ENGINEHEUR_RESULTS, Kind.ENGINECFG, count)
        return [_read_config(result) for result in results]


def _epilogue(
    result: Descriptor, partial: TensorSpec, added: list[Descriptor], activation: str | None
) -> tuple[Descriptor, list[Descriptor]]:
    """The tensor that the convolution writes, and the operations that lead from it to `result`."""
    if activation is not None and activation not in _ACTIVATIONS:
        raise ArgumentError(f"activation {activation!r} is not one of {', '.join(_ACTIVATIONS)}")
    modes = [Pointwise.ADD] * len(added) + ([_ACTIVATIONS[activation]] if activation else [])
    tensors = [*(partial._describe(_FIRST_VIRTUAL + i) for i in range(len(modes))), result]
    operations = []
    for i, mode in enumerate(modes):
        pointwise = Descriptor(Kind.POINTWISE).set(Attr.POINTWISE_MODE, Type.POINTWISE_MODE, mode)
        pointwise.set(Attr.POINTWISE_MATH_PREC, Type.DATA_TYPE, partial.dtype).finalize()
        operation = Descriptor(Kind.OPERATION_POINTWISE)
        operation.link(Attr.OPERATION_POINTWISE_PW_DESCRIPTOR, pointwise)
        operation.link(Attr.OPERATION_POINTWISE_XDESC, tensors[i])
        operation.link(Attr.OPERATION_POINTWISE_YDESC, tensors[i + 1])
        if i < len(added):
            operation.link(Attr.OPERATION_POINTWISE_BDESC, added[i])
        operations.append(operation.finalize())
    return tensors[0], operations


def _read_config(config: Descriptor) -> EngineConfig:
    (engine,) = config.children(Attr.ENGINECFG_ENGINE, Kind.ENGINE, 1)
    knobs = tuple(
        (
            KnobType(choice.get_int(Attr.KNOB_CHOICE_KNOB_TYPE, Type.KNOB_TYPE)),
            choice.get_int(Attr.KNOB_CHOICE_KNOB_VALUE),
        )
        for choice in config.children(Attr.ENGINECFG_KNOB_CHOICES, Kind.KNOB_CHOICE, _MOST)
    )
    return EngineConfig(engine.get_int(Attr.ENGINE_GLOBAL_INDEX), knobs)
