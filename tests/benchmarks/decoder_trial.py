"""One call of a GPU decoder on many copies of some streams."""

from __future__ import annotations

import itertools
import statistics
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from damacy.cli.synthetic import Content, make_volume
from damacy.devices.cuda.decoder import Decoder, DecoderCall, StreamColumns
from damacy.devices.cuda.driver import Context, DeviceMemory, Stream, call

KiB, MiB = 1 << 10, 1 << 20
_SPARE_SCRATCH_BYTES = 1 << 30  # as a wave of large chunks has in a budget of 6 GiB
_REPEATS, _POISON = 5, 0xCD


def make_chunk(content: Content, nbytes: int) -> bytes:
    side = 64 if nbytes < MiB else 512
    planes = -(-nbytes // make_volume(content, (1, side, side)).nbytes)
    return make_volume(content, (planes, side, side)).tobytes()[:nbytes]


class DecoderTrial:
    """One call's buffers. The frames repeat, but each stream has a copy, so none is cached."""

    def __init__(
        self,
        gpu: Context,
        frames: Sequence[bytes],
        chunks: Sequence[bytes],
        streams: int,
        decoders: Sequence[Decoder],
    ) -> None:
        """`chunks` are what the frames decode to."""
        self.stream = Stream(gpu)
        self._expected = np.stack([np.frombuffer(chunk, np.uint8) for chunk in chunks])
        size = self._expected.shape[1]
        total = streams * size
        packed = np.frombuffer(b"".join(frames), np.uint8)
        self.stored = len(packed) // len(frames)
        copies = -(-streams // len(frames))
        lengths = np.tile([len(frame) for frame in frames], copies)[:streams]
        needed = max(decoder.scratch_bytes(streams, size, total) for decoder in decoders)
        self._sources, self._targets = (
            DeviceMemory(gpu, copies * len(packed)),
            DeviceMemory(gpu, total),
        )
        self._scratch = DeviceMemory(gpu, needed + _SPARE_SCRATCH_BYTES)
        self._table = DeviceMemory(gpu, 6 * 8 * streams)
        for copy in range(copies):
            self._upload(self._sources.address + copy * len(packed), packed)
        table = np.zeros((6, streams), np.int64)
        table[0], table[1] = self._sources.address + np.cumsum(lengths) - lengths, lengths
        table[2], table[4] = size, self._targets.address + size * np.arange(streams)
        self._upload(self._table.address, table)
        columns = StreamColumns(*(self._table.address + 8 * streams * row for row in range(6)))
        self.call = DecoderCall(
            columns, streams, size, total, self._scratch.address, self._scratch.nbytes
        )

    def _upload(self, address: int, array: NDArray[Any]) -> None:
        self.stream.upload(address, array.ctypes.data, array.nbytes, pinned=False)

    def _download(self, address: int, count: int, dtype: type) -> NDArray[Any]:
        array: NDArray[Any] = np.empty(count, dtype)
        self.stream.download(array.ctypes.data, address, array.nbytes)
        self.stream.synchronize()
        return array

    def wrong_streams(self, decoder: Decoder) -> int:
        columns, streams, size, total, *_ = self.call
        for memory in self._targets, self._scratch:
            call("cuMemsetD8Async", memory.address, _POISON, memory.nbytes, self.stream.handle)
        decoder.decompress(self.call, self.stream)
        wrong = self._download(columns.statuses, streams, np.int32) != 0
        wrong |= self._download(columns.actual_bytes, streams, np.int64) != size
        for first in range(0, streams, len(self._expected)):
            nbytes = min(self._expected.nbytes, total - first * size)
            rows = self._download(self._targets.address + first * size, nbytes, np.uint8)
            differs = rows.reshape(-1, size) != self._expected[: nbytes // size]
            wrong[first : first + len(differs)] |= differs.any(axis=1)
        return int(wrong.sum())

    def milliseconds(self, *steps: Callable[[], None]) -> list[float]:
        """The median for each step."""
        runs = []
        for _ in range(_REPEATS):
            events = [self.stream.record()]
            for step in steps:
                step()
                events.append(self.stream.record())
            self.stream.synchronize()
            runs.append([1e3 * end.seconds_since(at) for at, end in itertools.pairwise(events)])
        return [statistics.median(times) for times in zip(*runs, strict=True)]
