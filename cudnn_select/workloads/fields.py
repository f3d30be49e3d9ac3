"""A layer's fields as text, the same in a CSV cell and in a flag."""

from __future__ import annotations

import math
import re
import shlex
import unicodedata
from collections.abc import Callable, Mapping
from dataclasses import replace
from decimal import Decimal
from typing import Any

from ..activations import LEAKY, NAMES, ActivationArgument
from ..dtypes import DTYPES
from ..errors import ArgumentError
from ..geometry import LAYOUTS, MODES
from ..policy import SWITCHES
from ..problem import PASSES, Padding, Pass, Shape, crossed
from .layer import Layer

REQUIRED = ("c", "size", "k", "kernel")
_PER_AXIS = {"kernel": 1, "stride": 1, "dilation": 1, "output_padding": 0, "padding": (0, 0)}
_ALIASES = {alias: dtype.name for dtype in DTYPES.values() for alias in dtype.aliases}


class FieldError(ArgumentError):
    def __init__(self, field: str, cause: str) -> None:
        super().__init__(field, cause)
        self.field, self.cause = field, cause

    def __str__(self) -> str:
        return f"{self.field}: {self.cause}"


def _from_scientific(text: str) -> str:
    """A spreadsheet rounds these, so one that does not show its last digit may have lost it."""
    stated = Decimal(text.replace(",", "."))
    shown = stated.as_tuple()
    if int(shown.exponent) > 0 and any(shown.digits[1:]):
        raise ValueError(f"{text!r} may have been rounded; save it in plain digits")
    return str(int(stated)) if stated == int(stated) else text


def _whole(text: str, least: int = 1) -> int:
    if re.fullmatch(r"\+?[0-9]([.,][0-9]{1,17})?[eE]\+?[01]?[0-9]", text):
        text = _from_scientific(text)
    # 1,024 and 1.024 could be a thousand or about one, and 1.000 too.
    if not re.fullmatch(r"\+?[0-9]{1,18}([.,]00?)?", text):
        raise ValueError(f"{text!r} is not a whole number written in plain digits")
    number = int(re.split("[.,]", text)[0])
    if number < least:
        raise ValueError(f"it must be at least {least}, not {number}")
    return number


def _axes(text: str) -> list[str]:
    parts = [part.strip() for part in re.split("[x\N{MULTIPLICATION SIGN}*]", text.lower())]
    if len(parts) > 3:
        raise ValueError(f"{text!r} has more than three axes")
    return parts


def _shape(text: str, least: int = 1) -> Shape:
    return tuple(_whole(part, least) for part in _axes(text))


def _padding(text: str) -> Padding | str:
    if text.lower() in ("valid", "same", "full"):
        return text.lower()
    sides = [[_whole(side.strip(), 0) for side in part.split(":", 1)] for part in _axes(text)]
    return tuple((pair[0], pair[-1]) for pair in sides)


def _word(text: str) -> str:
    return re.sub(r"[\s_-]+", "_", text.strip().lower())


def _among(
    choices: tuple[str, ...], aliases: Mapping[str, str] | None = None
) -> Callable[[str], str]:
    spellings = {choice.lower(): choice for choice in choices} | dict(aliases or {})

    def parse(text: str) -> str:
        if _word(text) not in spellings:
            raise ValueError(f"{text!r} is not one of {', '.join(choices)}")
        return spellings[_word(text)]

    return parse


def _passes(text: str) -> tuple[Pass, ...]:
    named = {_among((*PASSES, "all"))(part) for part in text.split("+")}
    return tuple(pass_ for pass_ in PASSES if named & {pass_, "all"})


def _truth(text: str) -> bool:
    aliases = dict.fromkeys(("1", "yes", "y"), "true") | dict.fromkeys(("0", "no", "n"), "false")
    return _among(("true", "false"), aliases)(text) == "true"


def _real(text: str) -> float:
    if re.fullmatch(r"[+-]?[1-9]\d{0,2},\d{3}", text.strip()):
        raise ValueError(f"the comma in {text!r} could mark thousands or decimals")
    try:
        number = float(text.replace(",", "."))
    except ValueError:
        number = math.nan
    if not math.isfinite(number):
        raise ValueError(f"{text!r} is not a finite number")
    return number


def _activation(text: str) -> ActivationArgument:
    name, colon, slope = text.partition(":")
    name = _among((*NAMES, LEAKY, "none"))(name)
    if (name == LEAKY) != bool(colon):
        raise ValueError(f"{LEAKY} alone takes a slope, and needs one, as in {LEAKY}:0.1")
    return (name, _real(slope)) if colon else None if name == "none" else name


def plain_name(text: str) -> str:
    """A name on one line, with no control characters to steer a terminal."""
    return " ".join("".join(c if c.isprintable() else " " for c in text).split())


def _name(text: str) -> str:
    return plain_name(re.sub(r"^'(?=[=+\-@])", "", text))  # undoes `spreadsheet_text`


def spreadsheet_text(text: str) -> str:
    """Text that a spreadsheet will not take for a formula."""
    return f"'{text}" if text.startswith(("=", "+", "-", "@")) else text


PARSERS: dict[str, Callable[[str], Any]] = {
    "name": _name,
    "n": _whole,
    "c": _whole,
    "size": _shape,
    "k": _whole,
    "kernel": _shape,
    "stride": _shape,
    "padding": _padding,
    "dilation": _shape,
    "groups": _whole,
    "count": _whole,
    "passes": _passes,
    "dtype": _among(tuple(DTYPES), _ALIASES),
    "layout": _among(LAYOUTS),
    "memory_order": _among(LAYOUTS),
    "transposed": _truth,
    "output_padding": lambda text: _shape(text, 0),
    "mode": _among(MODES),
    "bias": _truth,
    "alpha": _real,
    "beta": _real,
    **dict.fromkeys(SWITCHES, _truth),
    "residual": _truth,
    "activation": _activation,
    "mixed": _truth,
}


def column_name(text: str) -> str:
    return _word(unicodedata.normalize("NFKC", text))


def parse_field(field: str, text: str) -> Any:
    try:
        return PARSERS[field](
            text if field == "name" else unicodedata.normalize("NFKC", text).strip()
        )
    except ValueError as error:
        raise FieldError(field, str(error)) from None


def parse_layer(cells: Mapping[str, str]) -> Layer:
    """A layer from the text of its fields. Empty ones take their defaults."""
    values = {field: parse_field(field, text) for field, text in cells.items() if text.strip()}
    for field in REQUIRED:
        if field not in values:
            raise FieldError(field, "it needs a value")
    rank = len(values["size"])
    for field, default in _PER_AXIS.items():
        value = values.setdefault(field, (default,))
        if not isinstance(value, str) and len(value) != rank:
            if len(value) > 1:
                raise FieldError(field, f"it has {len(value)} axes, but size has {rank}")
            values[field] = value * rank
    values.setdefault("n", 1)
    values.setdefault("name", "")
    layer = Layer(**values)
    return layer if layer.name else replace(layer, name=default_name(layer))


def default_name(layer: Layer) -> str:
    return f"c{layer.c}_{crossed(layer.size)}_k{layer.k}_{crossed(layer.kernel)}"


def _text(field: str, value: Any) -> str:
    if value is None or isinstance(value, str):
        return value or ""
    if field == "activation":
        return f"{value[0]}:{value[1]!r}"
    if field == "passes":
        return "all" if value == PASSES else "+".join(value)
    if field == "padding":
        return "x".join(str(a) if a == b else f"{a}:{b}" for a, b in value)
    return crossed(value) if isinstance(value, tuple) else str(value).lower()


def format_layer(layer: Layer) -> dict[str, str]:
    return {field: _text(field, getattr(layer, field)) for field in PARSERS}


def as_flags(layer: Layer) -> str:
    """The flags that describe a layer to the command, without those at their defaults."""
    cells = format_layer(layer)
    usual = format_layer(parse_layer({field: cells[field] for field in REQUIRED}))
    usual |= {"dtype": "float32", "layout": "NCHW", "memory_order": cells["layout"]}
    is_lax, words = cells.pop("strict_nan") == "false", []
    for field, text in cells.items():
        flag = "--batch" if field == "n" else "--" + field.replace("_", "-")
        if field in REQUIRED or (field != "name" and text not in (usual[field], "", "false")):
            words += [flag] if text == "true" else [flag, text]
    return shlex.join([*words, "--no-strict-nan"] if is_lax else words)
