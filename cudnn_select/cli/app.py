"""The commands, and the exit status of each kind of failure."""

from __future__ import annotations

import io
import sys
import warnings
from collections.abc import Sequence
from typing import Annotated

import typer

from .. import __version__
from ..errors import (
    ArgumentError,
    ArgumentTypeError,
    CudnnSelectError,
    InstallationError,
    NoDeviceError,
)
from . import cache, compare, explain, info, tune
from .output import Status, say

app = typer.Typer(
    help="Find the fastest correct way to run convolutions on an NVIDIA GPU.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode="markdown",
)


def _show_version(wanted: bool) -> None:
    if wanted:
        print(f"cudnn-select {__version__}")
        raise typer.Exit


@app.callback()
def _options(
    version: Annotated[
        bool,
        typer.Option("--version", callback=_show_version, is_eager=True, help="Show the version."),
    ] = False,
) -> None: ...


for command in (compare.compare, tune.tune, explain.explain, info.info):
    app.command()(command)
app.add_typer(cache.app, name="cache")


def main(arguments: Sequence[str] | None = None) -> None:
    if isinstance(sys.stdout, io.TextIOWrapper):  # a layer's name must not depend on the locale
        sys.stdout.reconfigure(errors="backslashreplace")
    with warnings.catch_warnings():
        warnings.showwarning = lambda message, *_, **__: say(f"warning: {message}")
        try:
            app(arguments, prog_name="cudnn-select")
        except (CudnnSelectError, OSError) as error:
            say(f"error: {error}")
            if isinstance(error, InstallationError | NoDeviceError):
                raise SystemExit(Status.UNUSABLE) from None
            bad_input = isinstance(error, ArgumentError | ArgumentTypeError | OSError)
            raise SystemExit(Status.BAD_INPUT if bad_input else Status.FAILED) from None
