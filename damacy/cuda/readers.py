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

from damacy.cuda import driver
from damacy.cuda.stream_waits import wait_for_streams
from damacy.dlpack import LEGACY_STREAM, PER_THREAD_STREAM

_taking = threading.Lock()
own_streams: set[int] = set()  # that we have wrapped for a framework, and that read no batch


class Export(NamedTuple):
    """How to wait for the stream that a reader has named."""

    is_known: bool = True
    cupy_stream: Any = None  # kept, since it is destroyed with its last reference
    jax_device: Any = None


UNKNOWN = Export(is_known=False)


class Readers:
    """Of the batches on one GPU."""

    def __init__(self, context: driver.Context) -> None:
        self._context = context
        self._torch_streams: frozenset[int] = frozenset()
        _cupy_streams(context.index)  # the first searches, before batches flow
        _wrapped_streams()

    def identify(self, stream: int) -> Export:
        """On the reader's thread, while its stream is sure to exist."""
        gpu = self._context.index
        if (cuda := sys.modules.get("torch.cuda")) and cuda.is_initialized():
            self._torch_streams = _torch_pool(cuda.Stream, gpu)
        if stream in (LEGACY_STREAM, PER_THREAD_STREAM) or stream in self._torch_streams:
            return Export()
        for each in _cupy_streams(gpu):
            if each.ptr == stream:
                return Export(cupy_stream=each)
        if device := _jax_device(gpu, stream):
            return Export(jax_device=device)
        return UNKNOWN

    def hold_back(self, writer: driver.Stream, exports: Sequence[Export]) -> None:
        """Make `writer` wait for all that the program has queued. The context must be current."""
        for device in {each.jax_device for each in exports if each.jax_device}:
            _wait_for_jax(writer, device)
        of_cupy = _cupy_streams(self._context.index)
        # The legacy stream stands for all that are not "non-blocking", the per-thread ones too.
        streams = {LEGACY_STREAM, *self._torch_streams, *(stream.ptr for stream in of_cupy)}
        are_known = all(each.is_known for each in exports) and _wrapped_streams() <= streams
        if not (are_known and wait_for_streams(writer, streams)):
            # An unknown stream may have been destroyed, and one being captured takes no events.
            wait_for_everything(self._context)


def wait_for_everything(context: driver.Context) -> None:
    """Freeing memory does, and spares captures. But other threads can queue nothing meanwhile."""
    driver.Memory(context, 1).free()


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


class _Instances:
    """Of a class that keeps no list of them. Each of them refers to the class."""

    def __init__(self, module: str, name: str) -> None:
        self._module, self._name = module, name
        self._found: list[weakref.ref[Any]] = []
        self._other_references = 0

    def alive(self) -> list[Any]:
        kind = getattr(sys.modules.get(self._module), self._name, None)  # it may be half imported
        if kind is None:
            return []
        found = [instance for each in self._found if (instance := each())]
        # A search takes tens of milliseconds, so it waits until the count shows a new one.
        if sys.getrefcount(kind) - len(found) != self._other_references:
            references = sys.getrefcount(kind)
            found = [each for each in gc.get_referrers(kind) if type(each) is kind]
            self._found = [weakref.ref(each) for each in found]
            self._other_references = references - len(found)
        return found


_CUPY_STREAMS = _Instances("cupy.cuda", "Stream")
_CUPY_WRAPPERS = _Instances("cupy.cuda", "ExternalStream")
_TORCH_WRAPPERS = _Instances("torch.cuda", "ExternalStream")


def _cupy_streams(gpu: int) -> list[Any]:
    # One that is still being made has no device yet, and one from another library has -1.
    on_gpu = [s for s in _CUPY_STREAMS.alive() if getattr(s, "device_id", None) in (gpu, -1)]
    return [each for each in on_gpu if each.ptr > PER_THREAD_STREAM]  # no default streams


def _wrapped_streams() -> set[int]:
    """Those of other libraries, on which the program can run torch or CuPy."""
    handles = {each.cuda_stream for each in _TORCH_WRAPPERS.alive()}
    handles |= {getattr(each, "ptr", 0) for each in _CUPY_WRAPPERS.alive()}
    return {handle for handle in handles if handle > PER_THREAD_STREAM} - own_streams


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
