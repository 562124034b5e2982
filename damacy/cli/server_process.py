"""Starts a server, waits until it answers, and ends it."""

from __future__ import annotations

import subprocess
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path

from damacy.cli.terminal import CommandError

_START_TIMEOUT_S = 90


@contextmanager
def running(
    command: Sequence[str],
    folder: Path,
    probe: Callable[[], object],
    environment: Mapping[str, str] | None = None,
) -> Iterator[None]:
    """A server's process, from when `probe` stops raising."""
    log = folder / "server.log"
    with log.open("wb") as output:
        process = subprocess.Popen(
            command, cwd=folder, env=environment, stdout=output, stderr=output
        )
    try:
        deadline = time.monotonic() + _START_TIMEOUT_S
        while True:
            try:
                probe()
                break
            except Exception as error:
                if process.poll() is not None or time.monotonic() > deadline:
                    ending = log.read_text(errors="replace")[-2000:]
                    said = " | ".join(ending.splitlines())
                    raise CommandError(f"{command[0]} did not start: {said}") from error
                time.sleep(0.1)
        yield
    finally:
        process.kill()  # its data is temporary, and a clean stop takes ten seconds
        process.wait()
