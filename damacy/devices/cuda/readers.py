"""Finds the streams on which the program may still be reading a batch that it has dropped.

DLPack names one stream, but a tensor can be read on any, and torch's `record_stream` ignores
memory that is not torch's. The driver's waits for a whole context would ruin a CUDA graph that
any thread is capturing. So we wait, one by one, for all the streams that the frameworks have.
"""

from __future__ import annotations

import functools
import sys
import threading
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from damacy.devices.cuda import driver, program_streams
from damacy.devices.cuda.stream_waits import wait_for_streams
from damacy.devices.dlpack import LEGACY_STREAM, PER_THREAD_STREAM

_taking = threading.Lock()


class StreamExport(NamedTuple):
    """How to wait for the stream that a reader has named."""

    is_known: bool = True
    jax_device: Any = None


UNKNOWN = StreamExport(is_known=False)


class StreamReaders:
    """Tracks the streams that may read the batches on one GPU."""

    def __init__(self, context: driver.Context) -> None:
        self.follows_program = False  # slots wait for all its work, not for events that it names
        self._context = context
        self._torch_streams: frozenset[int] = frozenset()
        self._gone = program_streams.look(context.index).gone  # whose work is known to be done

    def identify(self, stream: int) -> StreamExport:
        """Work out how to wait for a reader's stream.

        On the reader's thread, while its stream is sure to exist.
        """
        gpu = self._context.index
        if (cuda := sys.modules.get("torch.cuda")) and cuda.is_initialized():
            self._torch_streams = _torch_pool(cuda.Stream, gpu)
        if stream in (LEGACY_STREAM, PER_THREAD_STREAM) or stream in self._torch_streams:
            return StreamExport()
        if any(each.ptr == stream for each in program_streams.look(gpu).of_cupy):
            return StreamExport()
        if device := _jax_device(gpu, stream):
            return StreamExport(jax_device=device)
        return UNKNOWN

    def hold_back(self, writer: driver.Stream, exports: Sequence[StreamExport]) -> None:
        """Make `writer` wait for all that the program has queued. The context must be current."""
        self.follows_program = True
        for device in {each.jax_device for each in exports if each.jax_device}:
            _wait_for_jax(writer, device)
        now = program_streams.look(self._context.index)
        # The legacy stream stands for all that are not "non-blocking", the per-thread ones too.
        streams = {LEGACY_STREAM, *self._torch_streams, *(stream.ptr for stream in now.of_cupy)}
        are_known = all(each.is_known for each in exports) and now.borrowed <= streams
        if not (are_known and now.gone == self._gone and wait_for_streams(writer, streams)):
            # An unknown stream may have been destroyed, and one being captured takes no events.
            wait_for_everything(self._context)
            self._gone = now.gone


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

    def take(priority: int) -> int:
        handle: int = stream_class(gpu, priority).cuda_stream
        program_streams.ignored.add(handle)
        return handle

    priorities = range(highest, lowest + 1)
    return frozenset().union(*(_all_in_turn(functools.partial(take, each)) for each in priorities))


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
