"""Runs a benchmark that is no command of `damacy`, for `python -m`."""

from __future__ import annotations

import signal
import sys
from collections.abc import Callable

import typer

from damacy.cli.terminal import EXPECTED_ERRORS, print_error


def run_alone(benchmark: Callable[..., None]) -> None:
    app = typer.Typer(add_completion=False, pretty_exceptions_enable=False)
    app.command()(benchmark)
    signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))  # to end its servers
    try:
        app()
    except EXPECTED_ERRORS as error:
        print_error(str(error))
        sys.exit(1)
