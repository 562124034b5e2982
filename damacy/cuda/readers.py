"""Finds the streams on which the program may still be reading a batch that it has dropped.

DLPack names one stream, but a tensor can be read on any, and torch's `record_stream` ignores
memory that is not torch's. The driver's waits for a whole context would ruin a CUDA graph that
any thread is capturing. So we wait, one by one, for all the streams that the frameworks have.
"""

from __future__ import annotations

import functools
import gc
import sys
import weakref
from collections.abc import Sequence
from typing import Any, NamedTuple

from damacy.cuda import driver
from damacy.cuda.stream_waits import wait_for_streams
from damacy.dlpack import LEGACY_STREAM, PER_THREAD_STREAM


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
        _cupy_streams.alive(context.index)  # the first search, before batches flow

    def identify(self, stream: int) -> Export:
        """On the reader's thread, while its stream is sure to exist."""
        gpu = self._context.index
        if (cuda := sys.modules.get("torch.cuda")) and cuda.is_initialized():
            self._torch_streams = _torch_pool(cuda.Stream, gpu)
        if stream in (LEGACY_STREAM, PER_THREAD_STREAM) or stream in self._torch_streams:
            return Export()
        for each in _cupy_streams.alive(gpu):
            if each.ptr == stream:
                return Export(cupy_stream=each)
        if device := _jax_device(gpu, stream):
            return Export(jax_device=device)
        return UNKNOWN

    def hold_back(self, writer: driver.Stream, exports: Sequence[Export]) -> None:
        """Make `writer` wait for all that the program has queued. The context must be current."""
        for device in {each.jax_device for each in exports if each.jax_device}:
            _wait_for_jax(writer, device)
        of_cupy = _cupy_streams.alive(self._context.index)
        # The legacy stream stands for all that are not "non-blocking", the per-thread ones too.
        streams = {LEGACY_STREAM, *self._torch_streams, *(stream.ptr for stream in of_cupy)}
        if not (all(each.is_known for each in exports) and wait_for_streams(writer, streams)):
            # An unknown stream may have been destroyed, and one that is being captured takes no
            # events. Freeing memory waits for their work too, and spares captures. It is slow.
            driver.Memory(self._context, 1).free()


@functools.cache
def _torch_pool(stream_class: Any, gpu: int) -> frozenset[int]:
    """For each priority, torch hands out a few lasting streams in turn."""
    handles = set()
    lowest, highest = stream_class.priority_range()
    for priority in range(highest, lowest + 1):
        turns = [stream_class(gpu, priority).cuda_stream]
        while (handle := stream_class(gpu, priority).cuda_stream) not in turns:
            turns.append(handle)
        for _ in turns[1:]:  # ends the second round, so the program gets the stream that was due
            stream_class(gpu, priority)
        handles.update(turns)
    return frozenset(handles)


class _CupyStreams:
    """CuPy keeps no list of its streams, but each of them refers to their class."""

    def __init__(self) -> None:
        self._found: list[weakref.ref[Any]] = []
        self._other_references = 0

    def alive(self, gpu: int) -> list[Any]:
        kind = getattr(sys.modules.get("cupy.cuda"), "Stream", None)  # it may be half imported
        if kind is None:
            return []
        streams = [stream for each in self._found if (stream := each())]
        # A search takes tens of milliseconds, so it waits until the count shows a new stream.
        if sys.getrefcount(kind) - len(streams) != self._other_references:
            references = sys.getrefcount(kind)
            streams = [each for each in gc.get_referrers(kind) if type(each) is kind]
            self._found = [weakref.ref(each) for each in streams]
            self._other_references = references - len(streams)
        made = [each for each in streams if hasattr(each, "device_id")]  # not still being made
        others = [each for each in made if each.ptr > PER_THREAD_STREAM]  # than the default ones
        return [each for each in others if each.device_id in (gpu, -1)]


_cupy_streams = _CupyStreams()


def _jax_device(gpu: int, stream: int) -> Any:
    """JAX's device, if JAX names this stream when it takes a tensor."""
    # Any public way to ask would start JAX, which then takes most of the GPU's memory.
    bridge = sys.modules.get("jax._src.xla_bridge")
    if bridge and bridge.backends_are_initialized():
        for device in sys.modules["jax"].local_devices():
            if device.platform == "gpu" and device.local_hardware_id == gpu:
                return device if device.get_stream_for_external_ready_events() == stream else None
    return None


def _wait_for_jax(writer: driver.Stream, device: Any) -> None:
    """JAX lets go of an array as soon as its readers are queued, all on one hidden stream."""
    last = -_jax_scalar(device)
    last.__dlpack__(stream=writer.handle)  # makes that stream wait for the result


@functools.cache
def _jax_scalar(device: Any) -> Any:
    return sys.modules["jax"].device_put(1.0, device)
