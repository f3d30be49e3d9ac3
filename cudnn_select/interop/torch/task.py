"""One pass of one PyTorch convolution and how to choose for it, as data that can be written out."""

from __future__ import annotations

import ast
from typing import Any, NamedTuple

import torch

from ...errors import ArgumentTypeError
from ...fusion import PLAIN, Fusion
from ...policy import Policy
from ...problem import PASSES, Shape, as_pass
from ...tuning import algo as algos
from ...tuning.algo import AlgoArgument
from ...tuning.cache import Cache, require_cache

Tensor = torch.Tensor
DTYPES = torch.float16, torch.bfloat16, torch.float32, torch.float64


class Spec(NamedTuple):
    """A convolution's shapes and geometry, in PyTorch's terms."""

    x_shape: Shape
    w_shape: Shape
    stride: Shape
    padding: Any  # a `Shape`, or a `Padding` in the back end's forward passes
    dilation: Shape
    output_padding: Shape
    groups: int
    transposed: bool
    channels_last: bool

    @property
    def memory_format(self) -> torch.memory_format:
        """PyTorch has none for one axis with channels last, which only compiled graphs use."""
        if not self.channels_last:
            return torch.contiguous_format
        return torch.channels_last if len(self.stride) == 2 else torch.channels_last_3d

    @property
    def is_uneven(self) -> bool:
        return isinstance(self.padding[0], tuple)

    def shape_of_gradient(self, pass_: str) -> Shape:
        return self.x_shape if pass_ == "backward_data" else self.w_shape

    @property
    def geometry(self) -> tuple[Shape, Shape, Shape, bool, Shape, int]:
        """As ``torch.convolution`` takes it, unless it is uneven."""
        return (
            self.stride,
            self.padding,
            self.dilation,
            self.transposed,
            self.output_padding,
            self.groups,
        )


def algo_text(algo: AlgoArgument) -> str:
    if isinstance(algo, str):
        return algo
    return "|".join([algo.get(pass_, algos.DEFAULT) for pass_ in PASSES])


class Settings(NamedTuple):
    """The policy arguments. `cache` is a label."""

    algo: str = algos.DEFAULT
    time_budget: float = 1.0
    cache: str = ""
    strict_nan: bool = True
    every_size: bool = False
    allow_transforms: bool | None = False  # None leaves it to each site of the back end

    @classmethod
    def of(
        cls,
        algo: AlgoArgument,
        time_budget: float,
        cache: Cache | None,
        strict_nan: bool = True,
        every_size: bool = False,
        allow_transforms: bool | None = False,
    ) -> Settings:
        algos.by_pass(algo)
        transforms = False if allow_transforms is None else allow_transforms
        policy = Policy(time_budget=time_budget, strict_nan=strict_nan, allow_transforms=transforms)
        require_cache(cache)
        if not isinstance(every_size, bool):
            raise ArgumentTypeError(f"every_size must be True or False, not {every_size!r}")
        label = cache.label if cache else ""
        stated = None if allow_transforms is None else policy.allow_transforms
        switches = policy.strict_nan, every_size, stated
        return cls(algo_text(algo), policy.time_budget, label, *switches)


class Pace(NamedTuple):
    """Seconds for a pass whose x has so many `elements`."""

    elements: int = 0
    theirs: float = 0
    ours: float = 0
    saved_by_the_host: float = 0


class Task(NamedTuple):
    pass_: str
    spec: Spec
    dtype: str
    device: int
    tf32: bool
    deterministic: bool
    settings: Settings
    fusion: Fusion = PLAIN
    pace: Pace = Pace()  # only compiled code carries it, for the sizes that it meets later

    @property
    def algo(self) -> str:
        """The mode or the pin of this pass."""
        names = self.settings.algo.split("|")
        given: Any = dict(zip(PASSES, names, strict=False)) if len(names) > 1 else names[0]
        found = algos.by_pass(given)[as_pass(self.pass_)]
        return found if isinstance(found, str) else found.name

    @property
    def searches(self) -> bool:
        return self.algo in algos.SEARCHING and not self.deterministic

    def with_spec(self, **changes: object) -> Task:
        return self._replace(spec=self.spec._replace(**changes))  # type: ignore[arg-type]

    @property
    def at_any_size(self) -> Task:
        return self.with_spec(x_shape=(), padding=(), output_padding=())

    @property
    def text(self) -> str:
        stated = self._replace(fusion=self.fusion.to_data())  # type: ignore[arg-type]
        return repr(tuple(tuple(each) if isinstance(each, tuple) else each for each in stated))

    @classmethod
    def parse(cls, text: str) -> Task:
        pass_, spec, *middle, settings, ops, pace = ast.literal_eval(text)
        rest = Settings(*settings), Fusion.from_data(ops), Pace(*pace)
        return cls._make((pass_, Spec(*spec), *middle, *rest))


def dtype_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


#: A layer's own epilogue, by whether it has a bias.
BIASED = {False: PLAIN, True: Fusion.of(bias=True)}
