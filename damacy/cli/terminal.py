"""Prints for commands: results to stdout, progress and errors to stderr.

Paths and metadata come from anywhere, so text is never read as markup, and is made printable.
One call prints one line, so that a name cannot pass for a line of ours.
"""

from __future__ import annotations

import logging
from collections.abc import Iterable, Iterator
from contextlib import contextmanager

from rich.console import Console
from rich.progress import BarColumn, Progress, SpinnerColumn, TextColumn
from rich.status import Status
from rich.text import Text

from damacy.agent import AgentError
from damacy.diagnostics.log import log
from damacy.errors import DamacyError, printable

STARTING = "Starting the pipeline (a GPU's first run compiles its kernels)"


class CommandError(Exception):
    """A command cannot go on. The message says why, and what to do."""


EXPECTED_ERRORS = (CommandError, DamacyError, AgentError, OSError)


def console(*, stderr: bool = False) -> Console:
    return Console(stderr=stderr, markup=False, emoji=False, highlight=False)


def plain(text: str) -> Text:
    return Text(printable(text).replace("\n", r"\n"))


def print_line(text: str, *, stderr: bool = False) -> None:
    console(stderr=stderr).print(plain(text), soft_wrap=True)


def print_error(message: str) -> None:
    text = Text.assemble(("Error: ", "bold red"), plain(message))
    console(stderr=True).print(text, soft_wrap=True)


@contextmanager
def printed_log() -> Iterator[None]:
    """The library's warnings are printed as all other text is."""
    handler = _LogLines()
    log.addHandler(handler)
    try:
        yield
    finally:
        log.removeHandler(handler)


class _LogLines(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        print_line(self.format(record), stderr=True)


def spinner(activity: str) -> Status:
    """Shown while the context lasts. Where stderr is no terminal, a line stands in for it."""
    stderr = console(stderr=True)
    if not stderr.is_terminal:
        print_line(activity, stderr=True)
    return stderr.status(plain(activity), refresh_per_second=5)


def progress_bar() -> Progress:
    stderr = console(stderr=True)
    columns = SpinnerColumn(), BarColumn(), TextColumn("{task.description}", markup=False)
    return Progress(
        *columns,
        console=stderr,
        transient=True,
        refresh_per_second=5,
        disable=not stderr.is_terminal,
    )


def shape_text(shape: Iterable[int]) -> str:
    return " x ".join(map(str, shape))


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def bytes_text(count: float) -> str:
    for unit in ("B", "KiB", "MiB"):
        if count < 1024:
            return f"{count:.0f} {unit}"
        count /= 1024
    return f"{count:.1f} GiB"
