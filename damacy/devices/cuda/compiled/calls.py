"""The driver's calls of each wave. Through ctypes, their arguments cost more than they do."""

from cython import address as ref
from cython import bint, cast, cclass, declare, final, no_gc
from cython.cimports.damacy.agent.arrays import (
    call_c_int,
    f32,
    i32,
    i64,
    leave_gil_if,
    retake_gil,
)

_MAX_PARAMETERS = declare(i64, 32)


def call_function(function: i64, arguments: tuple, waits: bint):
    """Call it with up to four integers, and return its status."""
    words = declare(i64[4], [0, 0, 0, 0])
    if len(arguments) > 4:
        raise ValueError("too many arguments")
    for number in range(len(arguments)):
        words[number] = arguments[number]
    left = leave_gil_if(waits)
    status: i64 = call_c_int(function, words[0], words[1], words[2], words[3])
    retake_gil(left)
    return status


def call_with_int(function: i64, value: i32):
    """Call it with a pointer to an `int`, and return what it leaves there."""
    call_c_int(function, cast(i64, ref(value)))
    return value


def pop_context(function: i64):
    popped: i64 = 0
    return call_c_int(function, cast(i64, ref(popped)))


def elapsed_ms(function: i64, start: i64, end: i64):
    """Returns the status, and the time between two events."""
    ms: f32 = 0
    status: i64 = call_c_int(function, cast(i64, ref(ms)), start, end)
    return status, ms


def launch_kernel(function: i64, kernel: i64, x: i64, y: i64, threads: i64, stream: i64, words):
    values = declare(i64[32])
    pointers = declare(i64[33])  # and a null after the last
    count: i64 = len(words)
    if count > _MAX_PARAMETERS:
        raise ValueError("too many parameters")
    for number in range(count):
        values[number], pointers[number] = words[number], cast(i64, ref(values[number]))
    pointers[count] = 0
    parameters = cast(i64, ref(pointers[0]))
    return call_c_int(function, kernel, x, y, 1, threads, 1, 1, 0, stream, parameters, 0)


@final
@no_gc
@cclass
class Borrowed:
    """Puts a handle back on its list when this goes, without running any Python."""

    home: list
    handle: object

    def __init__(self, home: list, handle):
        self.home, self.handle = home, handle

    def __dealloc__(self):
        if self.home is not None:
            self.home.append(self.handle)
