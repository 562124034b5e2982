"""The few calls of the CUDA driver that we need, all of which CUDA 12.0 has.

Not through CuPy, whose every call gives up the GIL: beside a busy training thread, getting it back
takes 5 ms, and a wave makes dozens of calls. Here only the calls that wait give it up.
"""

from __future__ import annotations

import contextlib
import ctypes
import functools
import threading
from collections.abc import Callable, Iterable
from functools import partial
from typing import Any, NoReturn

from damacy.agent import Region
from damacy.agent.arrays import c_function
from damacy.devices.cuda import dead_context
from damacy.devices.cuda.compiled import Borrowed, QuickCalls
from damacy.devices.finalizers import when_gone
from damacy.errors import DamacyError, InvalidArgument, NativeCudaError, OutOfMemory

_LIBRARY = "libcuda.so.1"
_OUT_OF_MEMORY = 2
_NOT_READY = 600
_NON_BLOCKING_STREAM = 1
_BLOCKING_SYNC_EVENT = 1
_RELAXED_CAPTURE = 2
_HIGHEST_PRIORITY = -100  # the driver clamps it
_PORTABLE, _DEVICE_MAP = 1, 2


@functools.cache
def _libraries() -> tuple[Any, Any]:
    try:
        return ctypes.PyDLL(_LIBRARY), ctypes.CDLL(_LIBRARY)
    except OSError as error:
        raise InvalidArgument(
            f'there is no NVIDIA driver ({error}); pass device="cpu" or device="auto"'
        ) from None


_c_function = functools.cache(c_function)


def address_of(name: str) -> int:
    """Return a driver function's address, for compiled code."""
    return _c_function(_libraries()[0], name)


def call(name: str, *arguments: Any, waits: bool = False) -> None:
    words = [ctypes.c_uint64(each) if isinstance(each, int) else each for each in arguments]
    if status := getattr(_libraries()[waits], name)(*words):
        _raise(name, status)


def _raise(name: str, status: int) -> NoReturn:
    problem = _describe(name, status)
    if status == _OUT_OF_MEMORY:
        raise OutOfMemory(f"{problem}; lower max_gpu_memory_bytes, or free some memory")
    if status in dead_context.STICKY:
        dead_context.note(problem)
        raise dead_context.error() from None  # the clean-up after it fails too
    raise NativeCudaError(problem)


def _describe(name: str, status: int) -> str:
    text = ctypes.c_char_p()
    _libraries()[0].cuGetErrorName(status, ctypes.byref(text))
    return f"{name} failed with CUDA error {status} ({(text.value or b'unknown').decode()})"


def result_of(name: str, *arguments: Any, waits: bool = False) -> int:
    """Make a call whose first parameter receives a handle, address or count, and return that."""
    result = ctypes.c_uint64()
    call(name, ctypes.byref(result), *arguments, waits=waits)
    return result.value


class _CaptureModes(threading.local):
    def __init__(self) -> None:
        self.earlier: list[int] = []


_capture_modes = _CaptureModes()


class Context:
    """A CUDA context. Within `with`, it is the calling thread's.

    The thread is then in the relaxed capture mode, too. Else each of our waits and allocations
    would ruin a CUDA graph that the program is capturing, on this thread or on any other.
    """

    def __init__(self, handle: int, index: int) -> None:
        self.handle = handle
        self.index = index
        self.calls = QuickCalls(address_of, _raise)
        self.idle_events: list[int] = []  # a wave records a dozen, so they are used again

    def __enter__(self) -> None:
        _capture_modes.earlier.append(self.calls.push_context(self.handle, _RELAXED_CAPTURE))

    def __exit__(self, *exception: object) -> None:
        self.calls.pop_context(_capture_modes.earlier.pop())

    def stage(self, name: str) -> contextlib.AbstractContextManager[None]:
        """As `with self`, around the queueing of one stage's work. See debug_sync.py."""
        return self

    def on_release(
        self, owner: object, name: str, handle: int, waits: bool = False
    ) -> Callable[[], object]:
        """Call `name(handle)` when `owner` goes, or earlier through the function returned."""
        library, mode = _libraries()[0], ctypes.c_int(_RELAXED_CAPTURE)
        exchange_modes = partial(library.cuThreadExchangeStreamCaptureMode, ctypes.byref(mode))
        return when_gone(
            owner,
            partial(library.cuCtxPushCurrent_v2, ctypes.c_uint64(self.handle)),
            exchange_modes,
            partial(getattr(_libraries()[waits], name), ctypes.c_uint64(handle)),
            exchange_modes,
            partial(library.cuCtxPopCurrent_v2, ctypes.byref(ctypes.c_uint64())),
        )


class DeviceMemory:
    def __init__(self, context: Context, nbytes: int) -> None:
        self.nbytes = nbytes
        self.address = result_of("cuMemAlloc_v2", nbytes, waits=True)
        self.free = context.on_release(self, "cuMemFree_v2", self.address, waits=True)


class Module:
    """Compiled kernels, loaded in the current context."""

    def __init__(self, context: Context, image: bytes, names: Iterable[str]) -> None:
        module = result_of("cuModuleLoadData", image, waits=True)
        self.unload = context.on_release(self, "cuModuleUnload", module, waits=True)
        self.kernels = {
            name: result_of("cuModuleGetFunction", module, name.encode(), waits=True)
            for name in names
        }


class Pinning:
    """While it lives, GPUs copy from a region of host memory at full speed, and kernels read it."""

    def __init__(self, context: Context, region: Region) -> None:
        self._region = region  # which must outlive the pinning
        flags = _PORTABLE | _DEVICE_MAP
        call("cuMemHostRegister_v2", region.address, region.nbytes, flags, waits=True)
        context.on_release(self, "cuMemHostUnregister", region.address, waits=True)


def device_address(region: Region) -> int:
    """Return where the current context's kernels find a pinned region."""
    return result_of("cuMemHostGetDevicePointer_v2", region.address, 0)


class Event:
    def __init__(self, context: Context, stream: int) -> None:
        """Recorded on `stream`."""
        self._context = context  # with which the handle goes
        try:
            self.handle = context.idle_events.pop()
        except IndexError:
            self.handle = result_of("cuEventCreate", _BLOCKING_SYNC_EVENT)
            context.on_release(context, "cuEventDestroy_v2", self.handle)
        self._borrowed = Borrowed(context.idle_events, self.handle)
        context.calls.call("cuEventRecord", self.handle, stream)

    def synchronize(self) -> None:
        self._context.calls.wait_for_event(self.handle)

    def seconds_since(self, start: Event) -> float:
        return self._context.calls.seconds_between(start.handle, self.handle)


class Stream:
    def __init__(self, context: Context, urgent: bool = False) -> None:
        self._context, self._calls = context, context.calls
        priority = ctypes.c_int(_HIGHEST_PRIORITY if urgent else 0)
        self.handle = result_of("cuStreamCreateWithPriority", _NON_BLOCKING_STREAM, priority)
        context.on_release(self, "cuStreamDestroy_v2", self.handle)

    def __cuda_stream__(self) -> tuple[int, int]:
        return 0, self.handle

    def record(self) -> Event:
        return Event(self._context, self.handle)

    def wait(self, event: int) -> None:
        self._calls.call("cuStreamWaitEvent", self.handle, event, 0)

    def synchronize(self) -> None:
        call("cuStreamSynchronize", self.handle, waits=True)

    def fatal_error(self, in_flight: range, suspect: bool) -> NativeCudaError | None:
        """Return an error if the context is dead. Without a reason, the driver is not asked."""
        if not (suspect or dead_context.sightings):
            return None
        with contextlib.suppress(DamacyError), self._context:
            status = _libraries()[0].cuStreamQuery(ctypes.c_uint64(self.handle))
            if status in (0, _NOT_READY):
                return None
            dead_context.note(_describe("cuStreamQuery", status))
        return dead_context.error(in_flight) if dead_context.sightings else None

    def upload(self, target: int, source: int, nbytes: int, pinned: bool = True) -> None:
        """Queue a copy to the GPU.

        Unless the source is pinned, this returns only when it has been read.
        """
        self._calls.call(
            "cuMemcpyHtoDAsync_v2", target, source, nbytes, self.handle, waits=not pinned
        )

    def download(self, target: int, source: int, nbytes: int) -> None:
        self._calls.call("cuMemcpyDtoHAsync_v2", target, source, nbytes, self.handle)

    def copy(self, target: int, source: int, nbytes: int) -> None:
        call("cuMemcpyDtoDAsync_v2", target, source, nbytes, self.handle)

    def launch(self, kernel: int, grid: tuple[int, int], threads: int, *words: int) -> None:
        """Queue a kernel. Every parameter of our kernels is 64 bits wide."""
        self._calls.launch(kernel, grid, threads, self.handle, words)
