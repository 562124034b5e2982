"""Calls a function in a fresh process, which has peaks of its own and can be ended at once."""

from __future__ import annotations

import os
import pickle
import subprocess
import sys
from collections.abc import Callable
from typing import ParamSpec, TypeVar

from damacy.cli.terminal import EXPECTED_ERRORS, CommandError, print_line

P = ParamSpec("P")
R = TypeVar("R")


def call_isolated(function: Callable[P, R], /, *args: P.args, **kwargs: P.kwargs) -> R:
    command = [sys.executable, "-P", "-c", f"from {__name__} import serve; serve()"]
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)}
    pipe = subprocess.PIPE
    with subprocess.Popen(command, stdin=pipe, stdout=pipe, stderr=pipe, env=environment) as child:
        try:
            reply, logged = child.communicate(pickle.dumps((function, args, kwargs)))
        except BaseException:
            child.kill()
            child.wait()  # its files may be removed next
            raise
    for line in logged.decode(errors="replace").splitlines():
        print_line(line, stderr=True)
    if child.returncode < 0:
        raise CommandError(f"a subprocess was ended by signal {-child.returncode}")
    if child.returncode:
        raise CommandError(f"a subprocess failed with status {child.returncode}")
    outcome: R | CommandError = pickle.loads(reply)
    if isinstance(outcome, CommandError):
        raise outcome
    return outcome


def serve() -> None:
    with os.fdopen(os.dup(sys.stdout.fileno()), "wb") as reply:
        os.dup2(sys.stderr.fileno(), sys.stdout.fileno())  # native libraries log to stdout
        function, args, kwargs = pickle.load(sys.stdin.buffer)
        try:
            outcome = function(*args, **kwargs)
        except EXPECTED_ERRORS as error:
            outcome = CommandError(str(error))
        pickle.dump(outcome, reply)
