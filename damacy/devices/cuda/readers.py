"""Finds the streams on which the program may still be reading a batch that it has dropped.

DLPack names one stream, but a tensor can be read on any, and torch's `record_stream` ignores
memory that is not torch's. The driver's waits for a whole context would ruin a CUDA graph that
any thread is capturing. So we wait, one by one, for all the streams that the frameworks have.
"""

from __future__ import annotations

import functools
import gc
import sys
import threading
import weakref
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from damacy.devices.cuda import driver
from damacy.devices.cuda.stream_waits import wait_for_streams
from damacy.devices.dlpack import LEGACY_STREAM, PER_THREAD_STREAM

_taking = threading.Lock()
own_streams: set[int] = set()  # that we have wrapped for a framework, and that read no batch


class StreamExport(NamedTuple):
    """How to wait for the stream that a reader has named."""

    is_known: bool = True
    cupy_stream: Any = None  # kept, since it is destroyed with its last reference
    jax_device: Any = None


UNKNOWN = StreamExport(is_known=False)


class StreamReaders:
    """Tracks the streams that may read the batches on one GPU."""

    def __init__(self, context: driver.Context) -> None:
        self._context = context
        self._torch_streams: frozenset[int] = frozenset()
        _cupy_streams.alive(context.index, on_users_thread=True)  # searches before batches flow
        _wrapped_streams()

    def identify(self, stream: int) -> StreamExport:
        """Work out how to wait for a reader's stream.

        On the reader's thread, while its stream is sure to exist.
        """
        gpu = self._context.index
        if (cuda := sys.modules.get("torch.cuda")) and cuda.is_initialized():
            self._torch_streams = _torch_pool(cuda.Stream, gpu)
        of_cupy = _cupy_streams.alive(gpu, on_users_thread=True)
        if stream in (LEGACY_STREAM, PER_THREAD_STREAM) or stream in self._torch_streams:
            return StreamExport()
        for each in of_cupy:
            if each.ptr == stream:
                return StreamExport(cupy_stream=each)
        if device := _jax_device(gpu, stream):
            return StreamExport(jax_device=device)
        return UNKNOWN

    def hold_back(self, writer: driver.Stream, exports: Sequence[StreamExport]) -> None:
        """Make `writer` wait for all that the program has queued. The context must be current."""
        for device in {each.jax_device for each in exports if each.jax_device}:
            _wait_for_jax(writer, device)
        of_cupy = _cupy_streams.alive(self._context.index)
        # The legacy stream stands for all that are not "non-blocking", the per-thread ones too.
        streams = {LEGACY_STREAM, *self._torch_streams, *(stream.ptr for stream in of_cupy)}
        are_known = all(each.is_known for each in exports) and _wrapped_streams() <= streams
        if not (are_known and wait_for_streams(writer, streams)):
            # An unknown stream may have been destroyed, and one being captured takes no events.
            wait_for_everything(self._context)


def wait_for_everything(context: driver.Context) -> None:
    """Freeing memory does, and spares captures. But other threads can queue nothing meanwhile."""
    driver.DeviceMemory(context, 1).free()


def _all_in_turn(take: Callable[[], int]) -> set[int]:
    """The streams that `take` hands out in turn. Afterwards, the same one is due as before."""
    with _taking:
        handles = [take()]
        while (handle := take()) not in handles:
            handles.append(handle)
        return {*handles, *(take() for _ in handles[1:])}


@functools.cache
def _torch_pool(stream_class: Any, gpu: int) -> frozenset[int]:
    """For each priority, torch has a few streams, which it never destroys."""
    lowest, highest = stream_class.priority_range()

    def of_priority(priority: int) -> set[int]:
        return _all_in_turn(lambda: stream_class(gpu, priority).cuda_stream)

    return frozenset().union(*map(of_priority, range(highest, lowest + 1)))


class _CupyStreams:
    """CuPy keeps no list of its streams, but each of them refers to their class."""

    def __init__(self) -> None:
        self._found: list[weakref.ref[Any]] = []
        self._other_references = 0
        self._lock = threading.RLock()  # since each search refers to the class too

    def alive(self, gpu: int, on_users_thread: bool = False) -> list[Any]:
        """Only the user's thread knows that no stream is being made, which adds a reference."""
        with self._lock:
            streams = self._search(may_count=on_users_thread)
        # One that is still being made has no device yet, and one from another library has -1.
        on_gpu = [each for each in streams if getattr(each, "device_id", None) in (gpu, -1)]
        return [each for each in on_gpu if each.ptr > PER_THREAD_STREAM]  # no default streams

    def _search(self, may_count: bool) -> list[Any]:
        kind = getattr(sys.modules.get("cupy.cuda"), "Stream", None)  # it may be half imported
        if kind is None:
            return []
        streams = [stream for each in self._found if (stream := each())]
        # A search takes tens of milliseconds, so it waits until the count shows a new stream.
        if (before := sys.getrefcount(kind)) - len(streams) != self._other_references:
            streams = _instances_of(kind)
            self._found = [weakref.ref(each) for each in streams]
            if may_count:  # too low a number costs a search, and too high a one hides a stream
                self._other_references = min(before, sys.getrefcount(kind)) - len(streams)
        return streams


class _ExternalStreams:
    """The same for a framework's wrappers of other libraries' streams.

    It keeps only their handles: a weak reference to one of torch's outlives it, and crashes.
    """

    def __init__(self, module: str, attribute: str) -> None:
        self._module, self._attribute = module, attribute
        self._handles: set[int] = set()
        self._references = 0

    def handles(self) -> set[int]:
        kind = getattr(sys.modules.get(self._module), "ExternalStream", None)
        if kind and (references := sys.getrefcount(kind)) != self._references:
            found = {getattr(each, self._attribute, 0) for each in _instances_of(kind)}
            self._handles = {handle for handle in found if handle > PER_THREAD_STREAM}
            self._references = references
        return self._handles


def _instances_of(kind: type) -> list[Any]:
    return [each for each in gc.get_referrers(kind) if type(each) is kind]


_cupy_streams = _CupyStreams()
_of_torch = _ExternalStreams("torch.cuda", "cuda_stream")
_of_cupy = _ExternalStreams("cupy.cuda", "ptr")


def _wrapped_streams() -> set[int]:
    return (_of_torch.handles() | _of_cupy.handles()) - own_streams


def _jax_device(gpu: int, stream: int) -> Any:
    """JAX's device, if JAX names this stream when it takes a tensor."""
    # Any public way to ask would start JAX, which then takes most of the GPU's memory.
    bridge = sys.modules.get("jax._src.xla_bridge")
    if bridge and bridge.backends_are_initialized():
        for device in sys.modules["jax"].local_devices():
            if device.platform == "gpu" and device.local_hardware_id == gpu:
                return device if stream in _jax_import_streams(device) else None
    return None


@functools.cache
def _jax_import_streams(device: Any) -> set[int]:
    return _all_in_turn(device.get_stream_for_external_ready_events)


def _wait_for_jax(writer: driver.Stream, device: Any) -> None:
    """JAX lets go of an array as soon as its readers are queued, all on one hidden stream."""
    last = -_jax_scalar(device)
    last.__dlpack__(stream=writer.handle)  # makes that stream wait for the result


@functools.cache
def _jax_scalar(device: Any) -> Any:
    return sys.modules["jax"].device_put(1.0, device)
