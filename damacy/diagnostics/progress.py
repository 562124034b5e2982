"""Shows how a long wait goes: a bar on a terminal, and log records elsewhere."""

from __future__ import annotations

import sys
import time
from typing import Any, Self

from damacy.diagnostics.log import log

_QUIET_S = 1.0
_LOG_EVERY_S = 5.0


class Progress:
    """Shows a long wait: as a bar on a terminal, and in the log elsewhere."""

    def __init__(self, task: str) -> None:
        self.total = 0  # may grow
        self._done = 0
        self._task = task
        self._due = time.monotonic() + _QUIET_S
        self._bar: Any = None

    def advance(self, count: int) -> None:
        self._done += count
        if not self._bar and time.monotonic() >= self._due:
            self._due = time.monotonic() + _LOG_EVERY_S
            if sys.stderr and sys.stderr.isatty():
                self._start_bar()
            else:
                log.info("%s: %d of %d", self._task, self._done, self.total)
        if self._bar:
            self._bar.update(self._bar.task_ids[0], completed=self._done, total=self.total)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        if self._bar:
            self._bar.stop()

    def _start_bar(self) -> None:
        from rich import console, progress

        columns = "{task.description}", progress.BarColumn(), progress.MofNCompleteColumn()
        self._bar = progress.Progress(
            *columns, console=console.Console(stderr=True), transient=True, redirect_stdout=False
        )
        self._bar.add_task(self._task, total=self.total)
        self._bar.start()
