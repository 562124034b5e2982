"""The command line. A command is a function in a file of its own, listed in COMMANDS."""

from __future__ import annotations

import signal
import sys

import typer

from damacy.cli.bench import bench
from damacy.cli.demo import demo
from damacy.cli.doctor import doctor
from damacy.cli.inspect import inspect
from damacy.cli.replay import replay
from damacy.cli.terminal import EXPECTED_ERRORS, print_error
from damacy.cli.verify import verify

COMMANDS = (demo, doctor, inspect, verify, replay, bench)


def main() -> None:
    app = typer.Typer(
        help="Stream crops of Zarr arrays into GPU batches.",
        no_args_is_help=True,
        add_completion=False,
        pretty_exceptions_enable=False,
    )
    for command in COMMANDS:
        app.command()(command)
    # Unwinding, as on Ctrl-C, ends subprocesses and removes temporary data.
    signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))
    try:
        app(prog_name="damacy")
    except EXPECTED_ERRORS as error:
        print_error(str(error))
        sys.exit(1)
