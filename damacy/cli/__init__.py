"""The command line. Each command is a function in a module or package of its name."""

from __future__ import annotations

import signal
import sys
from typing import Annotated

import typer

from damacy.cli.bench.command import bench as bench_command
from damacy.cli.cache import cache
from damacy.cli.demo import demo
from damacy.cli.doctor.command import doctor as doctor_command
from damacy.cli.group.command import group as group_command
from damacy.cli.inspect.command import inspect as inspect_command
from damacy.cli.precompile import precompile
from damacy.cli.preview import preview
from damacy.cli.replay.command import replay as replay_command
from damacy.cli.terminal import EXPECTED_ERRORS, print_error, printed_log
from damacy.cli.verify.command import verify as verify_command
from damacy.version import __version__

COMMANDS = (
    demo,
    doctor_command,
    inspect_command,
    preview,
    verify_command,
    replay_command,
    group_command,
    cache,
    precompile,
    bench_command,
)


def _print_version(wanted: bool) -> None:
    if wanted:
        print(f"damacy {__version__}")
        raise typer.Exit


def _options(
    version: Annotated[
        bool, typer.Option("--version", callback=_print_version, help="Show the version and exit.")
    ] = False,
) -> None:
    """Stream crops of Zarr arrays into GPU batches."""


def main() -> None:
    app = typer.Typer(
        callback=_options,
        context_settings={"help_option_names": ["--help", "-h"]},
        no_args_is_help=True,
        add_completion=False,
        pretty_exceptions_enable=False,
    )
    for command in COMMANDS:
        app.command()(command)
    # Unwinding, as on Ctrl-C, ends subprocesses and removes temporary data.
    signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))
    try:
        with printed_log():
            app(prog_name="damacy")
    except EXPECTED_ERRORS as error:
        print_error(str(error))
        sys.exit(1)
