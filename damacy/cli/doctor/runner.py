"""Runs probes in a subprocess. One that hangs or crashes ends it, and another takes the rest."""

from __future__ import annotations

import contextlib
import json
import math
import os
import pickle
import queue
import signal
import subprocess
import sys
import tempfile
import threading
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from typing import IO

from damacy.cli.doctor.check import Case, Check, Probe, Severity

_START_S = 120.0  # for Python's imports, which a network filesystem makes slow
_STARTED, _PROBE_ENDED = b"started\n", b"ended\n"
_LOG_BYTES = 4096


def run_probes(
    probes: Sequence[Probe], case: Case, on_start: Callable[[str], None]
) -> Iterator[Check]:
    waiting = deque(probes)
    while waiting:
        with _Subprocess(waiting, case) as child:
            limit, line = _START_S, child.next_line(_START_S)
            while waiting and line in (_STARTED, _PROBE_ENDED):
                on_start(waiting[0].name)
                limit = case.timeout_s * waiting[0].patience
                while (line := child.next_line(limit)) and line != _PROBE_ENDED:
                    name, level, detail, fix = json.loads(line)
                    yield Check(name, Severity(level), detail, fix)
                if line:
                    waiting.popleft()
            if not waiting:
                return
            probe = waiting.popleft()
            level = Severity.FAILED if probe.needed(case) else Severity.WARNING
            if line is None:
                fix = "; ".join(filter(None, [probe.fix_if_stuck, "--timeout allows more time"]))
                yield Check(probe.name, level, f"no answer within {limit:g} s", fix)
            else:
                yield Check(probe.name, level, child.how_it_ended(), probe.fix_if_stuck)
        for skipped in [each for each in waiting if each.after == probe.name]:
            waiting.remove(skipped)
            yield Check(skipped.name, Severity.UNUSED, f"not checked, since {probe.name} is stuck")


class _Subprocess:
    def __init__(self, probes: Sequence[Probe], case: Case) -> None:
        variables = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)}
        variables["NIXL_LOG_LEVEL"] = "WARN"  # only its log says why a backend does not start
        self._log = tempfile.TemporaryFile("a+b")  # noqa: SIM115
        with tempfile.TemporaryFile() as orders:  # in a pipe, they could block us
            pickle.dump(([(each.name, each.run, each.patience) for each in probes], case), orders)
            orders.seek(0)
            self._process = subprocess.Popen(
                [sys.executable, "-P", "-c", f"from {__name__} import serve; serve()"],
                stdin=orders,
                stdout=subprocess.PIPE,
                stderr=self._log,
                env=variables,
                start_new_session=True,  # so that a credential helper ends with it
            )
        self._lines: queue.SimpleQueue[bytes] = queue.SimpleQueue()
        threading.Thread(target=self._read, args=(self._process.stdout,), daemon=True).start()

    def next_line(self, timeout_s: float) -> bytes | None:
        """None after the time limit, and empty if the process has ended."""
        try:
            return self._lines.get(timeout=min(timeout_s, threading.TIMEOUT_MAX))
        except queue.Empty:
            return None

    def how_it_ended(self) -> str:
        self._end()
        status = self._process.returncode or 0
        cause = signal.strsignal(-status) if status < 0 else f"status {status}"
        return f"the probe crashed ({cause}): {last_logged(self._log.fileno())}".rstrip(": ")

    def __enter__(self) -> _Subprocess:
        return self

    def __exit__(self, *exception: object) -> None:
        self._end()
        self._log.close()

    def _end(self) -> None:
        """In a read of a dead mount, a process may outlast even SIGKILL."""
        with contextlib.suppress(ProcessLookupError, subprocess.TimeoutExpired):
            if self._process.returncode is None:
                os.killpg(self._process.pid, signal.SIGKILL)
            self._process.wait(1)

    def _read(self, replies: IO[bytes]) -> None:
        with replies:
            for line in replies:
                if line.endswith(b"\n"):
                    self._lines.put(line)
        self._lines.put(b"")


def last_logged(descriptor: int = 2, count: int = 1) -> str:
    """The last lines that the subprocess's libraries printed during the present probe."""
    try:
        start = max(0, os.fstat(descriptor).st_size - _LOG_BYTES)
        text = os.pread(descriptor, _LOG_BYTES, start).decode(errors="replace")
    except OSError:
        return ""
    lines = [line.partition("] ")[2] or line for line in text.splitlines() if line.strip()]
    return "; ".join(lines[-count:])


def serve() -> None:
    replies = os.fdopen(os.dup(1), "wb", buffering=0)
    os.dup2(2, 1)  # native libraries log to stdout too
    probes, case = pickle.load(sys.stdin.buffer)
    replies.write(_STARTED)
    for name, run, patience in probes:
        os.ftruncate(2, 0)
        # Ends a stuck probe whose parent is gone.
        signal.alarm(math.ceil(min(4 * case.timeout_s * patience + 5, 2**31 - 1)))
        for check in _checks_of(name, run, case):
            replies.write(f"{json.dumps(check)}\n".encode())
        replies.write(_PROBE_ENDED)
    os._exit(0)  # libraries can hang as they unload


def _checks_of(name: str, run: Callable[[Case], Iterator[Check]], case: Case) -> Iterator[Check]:
    try:
        yield from run(case)
    except Exception as error:
        yield Check(name, Severity.FAILED, f"{type(error).__name__}: {error}", "please report this")
