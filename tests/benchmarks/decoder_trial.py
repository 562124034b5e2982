"""One call of a GPU decoder on many copies of a chunk."""

from __future__ import annotations

from typing import Any

import numpy as np
from numpy.typing import NDArray

from damacy.cli.synthetic import Content, make_volume
from damacy.devices.cuda.decoder import Decoder, DecoderCall, StreamColumns
from damacy.devices.cuda.driver import Context, DeviceMemory, Stream, call

KiB, MiB = 1 << 10, 1 << 20
_POISON = 0xCD


def make_chunk(content: Content, nbytes: int) -> bytes:
    side = 64 if nbytes < MiB else 512
    planes = -(-nbytes // make_volume(content, (1, side, side)).nbytes)
    return make_volume(content, (planes, side, side)).tobytes()[:nbytes]


class DecoderTrial:
    """One call's buffers. Each stream has its own copy of the chunk, so that none is cached."""

    def __init__(self, gpu: Context, chunk: bytes, stored: bytes, streams: int) -> None:
        self.stream, self._chunk = Stream(gpu), chunk
        sizes = streams * len(stored), streams * len(chunk), 6 * 8 * streams, 256 * MiB
        self._memory = [DeviceMemory(gpu, nbytes) for nbytes in sizes]
        sources, self._targets, at, scratch = (each.address for each in self._memory)
        self._upload(sources, np.frombuffer(stored, np.uint8))
        done = len(stored)
        while done < sizes[0]:
            more = min(done, sizes[0] - done)
            call("cuMemcpyDtoDAsync_v2", sources + done, sources, more, self.stream.handle)
            done += more
        table = np.zeros((6, streams), np.int64)
        table[0], table[1] = sources + len(stored) * np.arange(streams), len(stored)
        table[2], table[4] = len(chunk), self._targets + len(chunk) * np.arange(streams)
        self._upload(at, table)
        columns = StreamColumns(*(at + 8 * streams * row for row in range(6)))
        self.call = DecoderCall(columns, streams, len(chunk), sizes[1], scratch, sizes[3])

    def _upload(self, address: int, array: NDArray[Any]) -> None:
        self.stream.upload(address, array.ctypes.data, array.nbytes, pinned=False)

    def _download(self, address: int, count: int, dtype: type) -> NDArray[Any]:
        array: NDArray[Any] = np.empty(count, dtype)
        self.stream.download(array.ctypes.data, address, array.nbytes)
        self.stream.synchronize()
        return array

    def is_right(self, decoder: Decoder) -> bool:
        """Every stream gives its size, and the last is compared byte by byte."""
        columns, streams, size, total, *_ = self.call
        call("cuMemsetD8Async", self._targets, _POISON, total, self.stream.handle)
        decoder.decompress(self.call, self.stream)
        last = self._download(self._targets + total - size, size, np.uint8)
        sizes = self._download(columns.actual_bytes, streams, np.int64)
        return bool((sizes == size).all()) and last.tobytes() == self._chunk
