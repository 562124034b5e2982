"""The driver's calls of each wave. Through ctypes, their arguments cost more than they do."""

from cython import address as ref
from cython import bint, cast, cclass, cfunc, declare, exceptval, final, no_gc
from cython.cimports.damacy.agent.arrays import (
    call_c_int,
    f32,
    i32,
    i64,
    leave_gil_if,
    retake_gil,
)

_MAX_PARAMETERS = declare(i64, 32)
_EXCHANGE_MODE = declare(str, "cuThreadExchangeStreamCaptureMode")


@final
@cclass
class QuickCalls:
    """`find(name)` gives a function's address, and `fail(name, status)` raises."""

    find: object
    fail: object
    found: dict

    def __init__(self, find, fail):
        self.find, self.fail, self.found = find, fail, {}

    def call(self, name, *arguments, waits: bint = False):
        """With up to four integers."""
        words = declare(i64[4], [0, 0, 0, 0])
        if len(arguments) > 4:
            raise ValueError("too many arguments")
        for number in range(len(arguments)):
            words[number] = arguments[number]
        function = self._address_of(name)
        left = leave_gil_if(waits)
        status: i64 = call_c_int(function, words[0], words[1], words[2], words[3])
        retake_gil(left)
        self._check(name, status)

    def push_context(self, context: i64, capture_mode: i32):
        """Returns the thread's earlier mode."""
        name = "cuCtxPushCurrent_v2"
        self._check(name, call_c_int(self._address_of(name), context))
        call_c_int(self._address_of(_EXCHANGE_MODE), cast(i64, ref(capture_mode)))
        return capture_mode

    def pop_context(self, capture_mode: i32):
        name = "cuCtxPopCurrent_v2"
        popped: i64 = 0
        call_c_int(self._address_of(_EXCHANGE_MODE), cast(i64, ref(capture_mode)))
        self._check(name, call_c_int(self._address_of(name), cast(i64, ref(popped))))

    def wait_for_event(self, event: i64):
        # Asked first, since a wait gives up the GIL even if the event has passed.
        if call_c_int(self._address_of("cuEventQuery"), event):
            self.call("cuEventSynchronize", event, waits=True)

    def seconds_between(self, start: i64, end: i64):
        name = "cuEventElapsedTime"
        ms: f32 = 0
        self._check(name, call_c_int(self._address_of(name), cast(i64, ref(ms)), start, end))
        return ms / 1e3

    def launch(self, kernel: i64, grid, threads: i64, stream: i64, words: tuple):
        values = declare(i64[32])
        pointers = declare(i64[33])  # and a null after the last
        count: i64 = len(words)
        if count > _MAX_PARAMETERS:
            raise ValueError("too many parameters")
        for number in range(count):
            values[number], pointers[number] = words[number], cast(i64, ref(values[number]))
        pointers[count] = 0
        x: i64 = grid[0]
        y: i64 = grid[1]
        name = "cuLaunchKernel"
        function, parameters = self._address_of(name), cast(i64, ref(pointers[0]))
        status = call_c_int(function, kernel, x, y, 1, threads, 1, 1, 0, stream, parameters, 0)
        self._check(name, status)

    @cfunc
    @exceptval(-1)
    def _address_of(self, name) -> i64:
        if name not in self.found:
            self.found[name] = self.find(name)
        return self.found[name]

    @cfunc
    def _check(self, name, status: i64):
        if status:
            self.fail(name, status)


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
