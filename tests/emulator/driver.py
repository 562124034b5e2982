"""The CUDA driver, on host memory.

Queued work runs as late as it may, or by chance at once, so a missing wait gives wrong bytes.
It has no call that CUDA 12.0 lacks.
"""

import contextlib
import ctypes
import hashlib
import itertools
import random
import subprocess
import tempfile
import threading
import traceback
from collections import deque
from pathlib import Path

import numpy as np

from damacy.devices.cuda import kernels
from damacy.devices.cuda.inflate import program as inflate_program
from damacy.devices.cuda.lz4 import program as lz4_program
from damacy.devices.cuda.zstd import program

POISON = 0xCD
OUT_OF_MEMORY = 2
INVALID_CONTEXT = 201
NOT_READY = 600
UNKNOWN_ERROR = 999
MAX_PARAMETERS = 13
GLOBAL_MODE, RELAXED_MODE = 0, 2
# While a graph is captured, these may be called only by threads in the relaxed mode.
UNSAFE_CALLS = (
    *("cuEventQuery", "cuEventSynchronize", "cuStreamQuery", "cuStreamSynchronize"),
    *("cuMemAlloc", "cuMemFree", "cuMemHostRegister", "cuMemHostUnregister", "cuModule"),
)
CAPTURED = "captured"  # in place of an event's markers
WORD, INT = ctypes.c_uint64, ctypes.POINTER(ctypes.c_int)
C_PARAMETERS = {
    "cuCtxPushCurrent_v2": [WORD],
    "cuCtxPopCurrent_v2": [ctypes.POINTER(ctypes.c_int64)],
    "cuThreadExchangeStreamCaptureMode": [INT],
    "cuStreamIsCapturing": [WORD, INT],
    "cuStreamWaitEvent": [WORD] * 3,
    "cuEventRecord": [WORD] * 2,
    "cuEventQuery": [WORD],
    "cuEventSynchronize": [WORD],
    "cuEventElapsedTime": [ctypes.POINTER(ctypes.c_float), WORD, WORD],
    "cuMemcpyHtoDAsync_v2": [WORD] * 4,
    "cuMemcpyDtoHAsync_v2": [WORD] * 4,
    "cuLaunchKernel": [WORD] * 9 + [ctypes.POINTER(WORD), WORD],
}


def c_function(driver, name):
    """A driver's call for compiled code. One that raises fails, so that a test notices."""

    def call(*arguments):
        is_launch = name == "cuLaunchKernel"
        plain = [a if isinstance(a, int) or is_launch else a.contents for a in arguments]
        try:
            return getattr(driver, name)(*plain)
        except Exception:
            traceback.print_exc()
            return UNKNOWN_ERROR

    return ctypes.CFUNCTYPE(ctypes.c_int, *C_PARAMETERS[name])(call)


def build(name, text, flags):
    """A shared library, kept between runs."""
    digest = hashlib.sha256(f"{flags} {text}".encode()).hexdigest()[:16]
    library = Path(__file__).parent / "__pycache__" / f"{name}-{digest}.so"
    if not library.exists():
        library.parent.mkdir(exist_ok=True)
        with tempfile.TemporaryDirectory(dir=library.parent) as folder:
            command = ["g++", "-O1", "-shared", "-fPIC", "-fno-strict-aliasing", *flags]
            command += ["-xc++", "-", "-o", f"{folder}/out"]
            subprocess.run(command, input=text.encode(), check=True, timeout=280)
            Path(folder, "out").rename(library)
    return library


def zstd_source(tuning=program.DEFAULT_TUNING):
    return (Path(__file__).parent / "fibers.h").read_text() + program.source(tuning)


def build_zstd(tuning=program.DEFAULT_TUNING, flags=()):
    return build("zstd", zstd_source(tuning), ("-std=c++17", *flags))


def inflate_source(tuning=inflate_program.DEFAULT_TUNING):
    return (Path(__file__).parent / "fibers.h").read_text() + inflate_program.source(tuning)


def build_inflate(tuning=inflate_program.DEFAULT_TUNING, flags=()):
    return build("inflate", inflate_source(tuning), ("-std=c++17", *flags))


def build_lz4(flags=()):
    text = (Path(__file__).parent / "fibers.h").read_text() + lz4_program.source()
    return build("lz4", text, ("-std=c++17", *flags))


def build_kernels():
    text = (Path(__file__).parent / "shim.h").read_text() + kernels.source()
    return build("kernels", text, ("-std=c++20", "-ffp-contract=off"))


class Marker:
    """A point in a stream."""

    def __init__(self, stream):
        self.stream = stream
        self.passed = False

    def __call__(self):
        self.passed = True


class Driver:
    def __init__(self, gpus=1, memory_bytes=4 << 30):
        self.gpus = gpus
        self.memory_bytes = memory_bytes
        self.allocations = {}
        self.pinned = {}
        self.streams = {0: deque(), 1: deque()}
        self.events = {}
        self._captures = {}  # by stream: the calls that have ruined it
        self._libraries = {"": build_kernels(), "zstd": build_zstd(), "lz4": build_lz4()}
        self._launchers = {}
        self._callbacks = {}
        self._handles = itertools.count(1000)
        self._random = random.Random(0)
        self._lock = threading.RLock()
        self._thread = threading.local()

    @property
    def allocated_bytes(self):
        return sum(memory.nbytes for memory in self.allocations.values())

    def __getattr__(self, name):
        if not name.startswith("cu"):
            raise AttributeError(name)
        method = getattr(self, "_" + name.removesuffix("_v2"))

        def call(*arguments):
            plain = [a.value if isinstance(a, ctypes.c_uint64) else a for a in arguments]
            with self._lock:
                is_unsafe = name.startswith(UNSAFE_CALLS) and self.capture_mode != RELAXED_MODE
                if is_unsafe or name == "cuCtxSynchronize":
                    self._ruin_captures(name)
                return method(*[getattr(a, "_obj", a) for a in plain]) or 0

        return call

    def __getitem__(self, name):
        """As a C function, for compiled code."""
        return self._callbacks.setdefault(name, c_function(self, name))

    @property
    def capture_mode(self):
        """The calling thread's."""
        return getattr(self._thread, "mode", GLOBAL_MODE)

    @contextlib.contextmanager
    def capture(self, stream):
        """In the global mode, which is the strictest. It fails if a call has ruined it."""
        self._captures[stream] = ruined_by = []
        try:
            yield
        finally:
            with self._lock:
                del self._captures[stream]
        assert not ruined_by, ruined_by

    def _ruin_captures(self, call):
        for calls in self._captures.values():
            calls.append(call)

    def enqueue(self, stream, work):
        with self._lock:
            queue = self.streams[stream]
            queue.append(work)
            if self._random.random() < 0.2:
                self._drain(queue)

    def _drain(self, queue, until=None):
        while queue and not (until and until.passed):
            queue.popleft()()

    def _reach(self, markers):
        for marker in markers:
            self._drain(marker.stream, marker)

    def _mark(self, stream):
        marker = Marker(self.streams[stream])
        self.enqueue(stream, marker)
        return marker

    def _contexts(self):
        return self._thread.__dict__.setdefault("contexts", [])

    def _cuInit(self, flags):
        pass

    def _cuGetErrorName(self, status, text):
        text.value = b"CUDA_ERROR_EMULATED"

    def _cuDeviceGetCount(self, out):
        out.value = self.gpus

    def _cuDeviceGetAttribute(self, out, attribute, gpu):
        out.value = {75: 9, 76: 0}[attribute]

    def _cuDeviceGetPCIBusId(self, text, size, gpu):
        text.value = b"FFFF:FF:FF.0"

    def _cuDevicePrimaryCtxRetain(self, out, gpu):
        out.value = 100 + gpu

    def _cuCtxGetCurrent(self, out):
        out.value = [0, *self._contexts()][-1]

    def _cuCtxGetDevice(self, out):
        out.value = self._contexts()[-1] - 100

    def _cuCtxPushCurrent(self, context):
        self._contexts().append(context)

    def _cuCtxPopCurrent(self, out):
        if not self._contexts():
            return INVALID_CONTEXT
        out.value = self._contexts().pop()
        return None

    def _cuThreadExchangeStreamCaptureMode(self, mode):
        self._thread.mode, mode.value = mode.value, self.capture_mode

    def _cuStreamIsCapturing(self, stream, out):
        assert stream in self.streams, "the handle of a destroyed stream"
        out.value = stream in self._captures

    def _cuMemAlloc(self, out, nbytes):
        assert self._contexts()
        if self.allocated_bytes + nbytes > self.memory_bytes:
            return OUT_OF_MEMORY
        memory = np.full(nbytes + 256, POISON, np.uint8)
        memory = memory[-memory.ctypes.data % 256 :][:nbytes]
        out.value = memory.ctypes.data
        self.allocations[out.value] = memory
        return None

    def _cuMemFree(self, address):
        for queue in list(self.streams.values()):
            self._drain(queue)
        del self.allocations[address]

    def _cuMemHostRegister(self, address, nbytes, flags):
        assert not self._is_pinned(address), "the driver pins a page only once"
        self.pinned[address] = nbytes

    def _cuMemHostUnregister(self, address):
        del self.pinned[address]

    def _cuMemHostGetDevicePointer(self, out, address, flags):
        assert self._is_pinned(address)
        out.value = address

    def _cuStreamCreateWithPriority(self, out, flags, priority):
        out.value = next(self._handles)
        self.streams[out.value] = deque()

    def _cuStreamDestroy(self, stream):
        self._drain(self.streams.pop(stream))

    def _cuStreamSynchronize(self, stream):
        self._drain(self.streams[stream])

    def _cuStreamQuery(self, stream):
        return NOT_READY if self.streams[stream] else None

    def _cuCtxSynchronize(self):
        for queue in list(self.streams.values()):
            self._drain(queue)

    def _cuStreamWaitEvent(self, stream, event, flags):
        markers = self.events[event]
        if markers is CAPTURED:
            self._ruin_captures("cuStreamWaitEvent")
            return
        self.enqueue(stream, lambda: self._reach(markers))

    def _cuEventCreate(self, out, flags):
        out.value = next(self._handles)
        self.events[out.value] = []

    def _cuEventDestroy(self, event):
        del self.events[event]

    def _cuEventRecord(self, event, stream):
        self.events[event] = CAPTURED if stream in self._captures else [self._mark(stream)]

    def _cuEventQuery(self, event):
        return None if all(marker.passed for marker in self.events[event]) else NOT_READY

    def _cuEventSynchronize(self, event):
        self._reach(self.events[event])

    def _cuEventElapsedTime(self, out, start, end):
        assert all(marker.passed for marker in self.events[start] + self.events[end])
        out.value = 0.001

    def check_span(self, address, nbytes):
        spans = [(start, memory.nbytes) for start, memory in list(self.allocations.items())]
        assert any(start <= address <= start + size - nbytes for start, size in spans)

    def _is_pinned(self, address):
        return any(start <= address < start + size for start, size in list(self.pinned.items()))

    def _cuMemcpyHtoDAsync(self, target, source, nbytes, stream):
        self.check_span(target, nbytes)
        spans = list(self.pinned.items())
        ends = [start + size for start, size in spans if start <= source < start + size]
        assert all(source + nbytes <= end for end in ends), "a copy runs out of its pinned region"
        content = source if ends else ctypes.string_at(source, nbytes)
        self.enqueue(stream, lambda: ctypes.memmove(target, content, nbytes))

    def _cuMemcpyDtoHAsync(self, target, source, nbytes, stream):
        self.check_span(source, nbytes)
        self.enqueue(stream, lambda: ctypes.memmove(target, source, nbytes))
        if not self._is_pinned(target):
            self._drain(self.streams[stream])

    def _cuMemcpyDtoDAsync(self, target, source, nbytes, stream):
        self.check_span(target, nbytes)
        self.check_span(source, nbytes)
        self.enqueue(stream, lambda: ctypes.memmove(target, source, nbytes))

    def _cuModuleLoadData(self, out, image):
        out.value = next(self._handles)

    def _cuModuleUnload(self, module):
        pass

    def _cuModuleGetFunction(self, out, module, name):
        decoder = name.decode().partition("_")[0]
        if decoder == "inflate":  # most tests need none of these, so they are built late
            self._libraries[decoder] = build_inflate()
        library = ctypes.CDLL(str(self._libraries.get(decoder, self._libraries[""])))
        out.value = ctypes.cast(library[name.decode()], ctypes.c_void_p).value
        self._launchers[out.value] = library.launch

    def _cuLaunchKernel(self, kernel, x, y, z, threads, ty, tz, shared, stream, pointers, extra):
        assert 0 < x < 2**31 and 0 < y < 2**16
        given = itertools.takewhile(bool, map(pointers.__getitem__, itertools.count()))
        values = [ctypes.c_int64.from_address(pointer).value for pointer in given]
        words = (ctypes.c_int64 * MAX_PARAMETERS)(*values)
        launch = self._launchers[kernel]
        self.enqueue(stream, lambda: launch(ctypes.c_void_p(kernel), x, y, threads, words))
