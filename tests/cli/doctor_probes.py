"""Probes for the doctor's subprocess to import."""

import ctypes
import os
import signal

from damacy.cli.doctor.check import Check, Severity


def hang(case):
    yield Check("before", Severity.OK, str(os.getpid()))
    ctypes.PyDLL(None).pause()  # as native code does, with the GIL


def crash(case):
    os.write(1, b"last words\n")
    os.kill(os.getpid(), signal.SIGKILL)


def fail(case):
    raise KeyError("surprise")
