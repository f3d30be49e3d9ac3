"""The flags that several commands share: which layers, and under what policy."""

from __future__ import annotations

import dataclasses
import functools
import inspect
import typing
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any

import typer

from ..errors import ArgumentError
from ..policy import SWITCHES, Policy, parse_size
from ..problem import Shape
from ..tuning import algo as algos
from ..tuning.cache import Cache, cache_for, shared_cache
from ..workloads import load
from ..workloads.fields import REQUIRED, FieldError, parse_field, parse_layer
from ..workloads.layer import Layer
from .output import Job


def _flag(panel: str, help: str, *names: str, metavar: str | None = None) -> Any:
    return typer.Option(
        *names, help=help, rich_help_panel=panel, metavar=metavar, show_default=False
    )


_whole = functools.partial(_flag, "The whole workload")
_one = functools.partial(_flag, "One layer, in place of a workload")
_rule = functools.partial(_flag, "Policy")
_ONE_LAYER = "c size k kernel stride padding dilation groups output_padding mode alpha beta"
_ONE_LAYER += " activation"


@dataclass
class WorkloadFlags:
    workload: Annotated[
        str | None,
        typer.Argument(help=f"{', '.join(load.BUILT_IN)}, a CSV file or an ONNX model."),
    ] = None
    dtype: Annotated[str | None, _whole("float32 (default), float16, complex64...")] = None
    layout: Annotated[str | None, _whole("NCHW (default) or NHWC.")] = None
    memory_order: Annotated[str | None, _whole("NCHW or NHWC, if it is not the layout.")] = None
    batch: Annotated[str | None, _whole("The batch size.", "--batch", "--n", metavar="N")] = None
    input_shape: Annotated[
        list[str] | None, _whole("Of an ONNX model's input.", metavar="[NAME=]1x3x224x224")
    ] = None
    passes: Annotated[
        str | None, _whole("Only these, joined by +: forward, backward_data, backward_filter.")
    ] = None
    layer: Annotated[list[str] | None, _whole("Only the layer of this name.", metavar="NAME")] = (
        None
    )
    c: Annotated[str | None, _one("Input channels.", "--c", "--channels", metavar="N")] = None
    size: Annotated[str | None, _one("The input's size.", metavar="56x56")] = None
    k: Annotated[str | None, _one("Output channels.", "--k", "--filters", metavar="N")] = None
    kernel: Annotated[str | None, _one("One number, or one per axis.", metavar="3x3")] = None
    stride: Annotated[str | None, _one("Likewise.", metavar="1x1")] = None
    padding: Annotated[str | None, _one("Likewise; or 1:2, same, full.", metavar="0x0")] = None
    dilation: Annotated[str | None, _one("Likewise.", metavar="1x1")] = None
    groups: Annotated[str | None, _one("Groups of channels.", metavar="N")] = None
    transposed: Annotated[bool, _one("A transposed convolution.", "--transposed")] = False
    output_padding: Annotated[str | None, _one("Of a transposed one.", metavar="0x0")] = None
    mode: Annotated[str | None, _one("cross_correlation or convolution.")] = None
    bias: Annotated[bool, _one("Add a bias.", "--bias")] = False
    alpha: Annotated[str | None, _one("Scales the result.", metavar="1")] = None
    beta: Annotated[str | None, _one("Scales the old output.", metavar="0")] = None
    residual: Annotated[bool, _one("Add a residual.", "--residual")] = False
    activation: Annotated[str | None, _one("Or gelu, leaky_relu:0.1...", metavar="relu")] = None
    mixed: Annotated[bool, _one("A float32 bias and filter gradient.", "--mixed")] = False

    def _field(self, name: str) -> Any:
        text = getattr(self, "batch" if name == "n" else name)
        return None if text is None else parse_field(name, text)

    def _input_shapes(self) -> dict[str, Shape]:
        shapes = {}
        for text in self.input_shape or ():
            name, _, sizes = text.rpartition("=")
            parts = sizes.lower().replace(",", "x").split("x")
            try:
                shapes[name] = tuple(parse_field("n", part) for part in parts)
            except FieldError as error:
                raise ArgumentError(f"--input-shape: {error.cause}") from None
        return shapes

    def _read(self) -> list[Layer]:
        cells = {name: text for name in _ONE_LAYER.split() if (text := getattr(self, name))}
        switches = "transposed", "bias", "residual", "mixed"
        cells |= {name: "true" for name in switches if getattr(self, name)}
        if self.workload and cells:
            raise ArgumentError(
                f"--{next(iter(cells))} describes one layer; leave out the workload"
            )
        if self.workload:
            return load.read(self.workload, self._field("n"), self._input_shapes())
        if not cells:
            raise ArgumentError(
                f"name a workload ({', '.join(load.BUILT_IN)} or a file), or describe one layer, "
                "as in --batch 8 --c 3 --size 224x224 --k 64 --kernel 7 --stride 2 --padding 3"
            )
        if missing := [f"--{name}" for name in REQUIRED if name not in cells]:
            raise ArgumentError(
                f"{', '.join(missing)} must be given too: a layer needs --c (input channels), "
                "--size (of the input), --k (output channels) and --kernel"
            )
        return [parse_layer(cells | {"n": self.batch or ""})]

    def jobs(self, rules: Rules) -> list[Job]:
        try:
            layers, wanted = self._read(), self._field("passes")
            overrides = {name: self._field(name) for name in ("dtype", "layout", "memory_order")}
        except FieldError as error:
            flag = "batch" if error.field == "n" else error.field.replace("_", "-")
            raise ArgumentError(f"--{flag}: {error.cause}") from None
        if unknown := set(self.layer or ()) - {layer.name for layer in layers}:
            raise ArgumentError(f"the workload has no layer named {min(unknown)!r}")
        layers = [layer for layer in layers if not self.layer or layer.name in self.layer]
        overrides |= {name: getattr(rules, name) for name in SWITCHES}
        settled = load.settled(layers, **overrides)
        jobs = [(layer, p) for layer in settled for p in layer.passes if not wanted or p in wanted]
        if not jobs:
            raise ArgumentError(f"no layer of the workload has the pass {self.passes}")
        return jobs


@dataclass
class Rules:
    algo: Annotated[str, _rule("timed (default), exhaustive, another mode, or a name.")] = "timed"
    workspace_limit: Annotated[str | None, _rule("Default: what is free.", metavar="8MiB")] = None
    allow_tf32: Annotated[
        bool | None, _rule("Let float32 use TF32.", "--allow-tf32/--no-allow-tf32")
    ] = None
    deterministic: Annotated[
        bool | None, _rule("The same bits on every run.", "--deterministic")
    ] = None
    strict_nan: Annotated[
        bool | None,
        _rule("Keep an Inf or NaN in its window. Default: on.", "--strict-nan/--no-strict-nan"),
    ] = None
    allow_transforms: Annotated[
        bool | None,
        _rule("Let FFT and Winograd compete.", "--allow-transforms/--no-allow-transforms"),
    ] = None
    time_budget: Annotated[
        float, _rule("For each layer and pass. Default: 1.", metavar="SECONDS")
    ] = 1.0
    cache: Annotated[str | None, _rule("A folder, or off. Default: the shared one.")] = None

    def __post_init__(self) -> None:
        algos.by_pass(self.algo)
        limit = parse_size(self.workspace_limit, "--workspace-limit")
        self.policy = Policy(limit, time_budget=self.time_budget)
        self.choices: Cache = shared_cache() if self.cache is None else cache_for(self.cache)


ProfileFlag = Annotated[
    Path | None,
    typer.Option(help="Show cuDNN's choices for the GPU that `info --save-profile` described."),
]


def with_shared_flags(command: Callable[..., None]) -> Callable[..., None]:
    """Present a command's `flags` and `rules` arguments to Typer as the flags that they hold."""
    groups = {"flags": WorkloadFlags, "rules": Rules}
    hints = typing.get_type_hints(command, include_extras=True)
    defaults = {name: p.default for name, p in inspect.signature(command).parameters.items()}
    for name, group in groups.items():
        del defaults[name]
        hints |= typing.get_type_hints(group, include_extras=True)
        defaults |= {field.name: field.default for field in dataclasses.fields(group)}

    def flat(**values: Any) -> None:
        for name, group in groups.items():
            values[name] = group(**{f.name: values.pop(f.name) for f in dataclasses.fields(group)})
        command(**values)

    flat.__name__, flat.__doc__ = command.__name__, command.__doc__
    flat.__annotations__ = {name: hints[name] for name in defaults}
    parameters = [
        inspect.Parameter(
            name, inspect.Parameter.KEYWORD_ONLY, default=value, annotation=hints[name]
        )
        for name, value in defaults.items()
    ]
    vars(flat)["__signature__"] = inspect.Signature(parameters)
    return flat
