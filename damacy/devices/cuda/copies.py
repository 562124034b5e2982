"""Copies of a batch in torch's or CuPy's own GPU memory, as safe on any stream as the batch.

They are made on a stream of ours, and are complete on return. Both frameworks use a stream's freed
memory again only on that stream, so a dropped copy is overwritten by nothing but a later copy,
which first waits for its readers.
"""

from __future__ import annotations

import functools
from typing import Any

from damacy.devices.cuda import driver, program_streams
from damacy.devices.cuda.readers import StreamReaders
from damacy.devices.dlpack import LEGACY_STREAM


def copy_torch(torch: Any, tensor: Any) -> Any:
    device = tensor.device
    gpu, stream, _ = _lasting_stream(device.index)
    with gpu, torch.cuda.stream(torch.cuda.ExternalStream(stream.handle, device)):
        # Not `empty_like`, which in deterministic mode fills the memory before we have waited.
        storage = torch.UntypedStorage(tensor.nbytes, device=device)
        copy = tensor.new_empty(0).set_(storage, 0, tensor.shape)
        _fill(device.index, copy.data_ptr(), tensor.data_ptr(), tensor.nbytes)
    copy.record_stream(torch.cuda.current_stream(device))  # cudaMallocAsync shares among streams
    return copy


def copy_cupy(cupy: Any, array: Any) -> Any:
    gpu, stream, _ = _lasting_stream(array.device.id)
    pool = cupy.get_default_memory_pool()  # another allocator may share memory among streams
    with array.device, gpu, cupy.cuda.Stream.from_external(stream):
        copy = cupy.ndarray(array.shape, array.dtype, pool.malloc(array.nbytes))
        _fill(gpu.index, copy.data.ptr, array.data.ptr, array.nbytes)
    return copy


def _fill(index: int, target: int, source: int, nbytes: int) -> None:
    _, stream, readers = _lasting_stream(index)
    readers.hold_back(stream, [readers.identify(LEGACY_STREAM)])
    stream.copy(target, source, nbytes)
    stream.synchronize()


@functools.cache
def _lasting_stream(index: int) -> tuple[driver.Context, driver.Stream, StreamReaders]:
    """Return a stream that is never destroyed, since the frameworks' allocators remember it."""
    gpu = driver.Context(driver.result_of("cuDevicePrimaryCtxRetain", index), index)
    with gpu:
        stream = driver.Stream(gpu, urgent=True)
    program_streams.ignored.add(stream.handle)
    return gpu, stream, StreamReaders(gpu)
