"""Runs probes in a subprocess. One that hangs or crashes ends it, and another takes the rest."""

from __future__ import annotations

import contextlib
import math
import os
import pickle
import signal
import subprocess
import sys
import tempfile
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from multiprocessing.connection import Connection, Pipe

from damacy.cli.doctor.check import Case, Check, Probe, Severity

_START_S = 120.0  # for Python's imports, which a network filesystem makes slow
_LONGEST_POLL_S = 2e6  # the system counts it in 31 bits of milliseconds
_LOG_BYTES = 4096


def run_probes(
    probes: Sequence[Probe], case: Case, on_start: Callable[[str], None]
) -> Iterator[Check]:
    waiting = deque(probes)
    while waiting:
        with _Subprocess(waiting, case) as child:
            limit = _START_S
            try:
                child.receive(limit)
                while waiting:
                    on_start(waiting[0].name)
                    limit = case.timeout_s * waiting[0].patience
                    while check := child.receive(limit):
                        yield check
                    waiting.popleft()
                return
            except TimeoutError:
                detail, advice = f"no answer within {limit:g} s", "--timeout allows more time"
            except EOFError:
                detail, advice = child.how_it_ended(), ""
        probe = waiting.popleft()
        level = Severity.FAILED if probe.needed(case) else Severity.WARNING
        fix = "; ".join(filter(None, [probe.fix_if_stuck, advice]))
        yield Check(probe.name, level, detail, fix)
        for skipped in [each for each in waiting if each.after == probe.name]:
            waiting.remove(skipped)
            yield Check(skipped.name, Severity.UNUSED, f"not checked, since {probe.name} is stuck")


class _Subprocess:
    def __init__(self, probes: Sequence[Probe], case: Case) -> None:
        variables = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)}
        variables["NIXL_LOG_LEVEL"] = "WARN"  # only its log says why a backend does not start
        self._log = tempfile.TemporaryFile("a+b")  # noqa: SIM115
        self._replies, writer = Pipe(duplex=False)
        script = f"from {__name__} import serve; serve({writer.fileno()})"
        with writer, tempfile.TemporaryFile() as orders:  # in a pipe, they could block us
            pickle.dump(([(each.name, each.run, each.patience) for each in probes], case), orders)
            orders.seek(0)
            self._process = subprocess.Popen(
                [sys.executable, "-P", "-c", script],
                stdin=orders,
                stdout=self._log,  # native libraries log to it too
                stderr=self._log,
                pass_fds=[writer.fileno()],
                env=variables,
                start_new_session=True,  # so that a credential helper ends with it
            )

    def receive(self, timeout_s: float) -> Check | None:
        """None once it has started, and after each probe. Raises EOFError if it has ended."""
        if not self._replies.poll(min(timeout_s, _LONGEST_POLL_S)):
            raise TimeoutError
        check: Check | None = self._replies.recv()
        return check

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
        self._replies.close()

    def _end(self) -> None:
        """In a read of a dead mount, a process may outlast even SIGKILL."""
        with contextlib.suppress(ProcessLookupError, subprocess.TimeoutExpired):
            if self._process.returncode is None:
                os.killpg(self._process.pid, signal.SIGKILL)
            self._process.wait(1)


def last_logged(descriptor: int = 2, count: int = 1) -> str:
    """The last lines that the subprocess's libraries printed during the present probe."""
    try:
        start = max(0, os.fstat(descriptor).st_size - _LOG_BYTES)
        text = os.pread(descriptor, _LOG_BYTES, start).decode(errors="replace")
    except OSError:
        return ""
    lines = [line.partition("] ")[2] or line for line in text.splitlines() if line.strip()]
    return "; ".join(lines[-count:])


def serve(descriptor: int) -> None:
    os.set_inheritable(descriptor, False)  # or a credential helper would hide this process's end
    replies = Connection(descriptor, readable=False)
    probes, case = pickle.load(sys.stdin.buffer)
    replies.send(None)
    for name, run, patience in probes:
        os.ftruncate(2, 0)
        # Ends a stuck probe whose parent is gone.
        signal.alarm(math.ceil(min(4 * case.timeout_s * patience + 5, 2**31 - 1)))
        try:
            for check in run(case):
                replies.send(check)
        except Exception as error:
            problem = f"{type(error).__name__}: {error}"
            replies.send(Check(name, Severity.FAILED, problem, "please report this"))
        replies.send(None)
    os._exit(0)  # libraries can hang as they unload
