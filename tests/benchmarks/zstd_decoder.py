"""Checks our zstd decoder against libzstd on a GPU, and times it: small streams beside nvCOMP.

PYTHONPATH=tests python -m benchmarks.zstd_decoder
"""

from __future__ import annotations

import collections
import itertools
import statistics
import struct
import sys
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import Any

import numcodecs
import numpy as np
from numpy.typing import NDArray

from damacy.cli.synthetic import Content, make_volume
from damacy.devices.cuda import context, nvcomp, zstd
from damacy.devices.cuda.decoder import Decoder, DecoderCall, StreamColumns
from damacy.devices.cuda.driver import Context, DeviceMemory, Stream, call
from damacy.devices.cuda.zstd.launches import launches

# Streams in a call. The last two are a batch's worth; a blosc chunk has 8 streams.
CALL_SIZES = {
    "sparse-zstd": (512, 2048),
    "camera-zstd": (512, 2048, 4096),
    "camera-blosc-zstd": (8 * 5760,),
    "tiles-zstd": (3840,),
}
# Of these, a chunk's content and shape, and the streams in a call. nvCOMP would take seconds.
LARGE_CALLS: tuple[tuple[Content, tuple[int, ...], tuple[int, ...]], ...] = (
    ("camera", (32, 512, 512), (1, 4, 32)),
    ("floats", (13, 721, 1440), (1, 4, 12)),
    ("labels", (72, 512, 512), (1, 4)),
)
_SPARE_SCRATCH_BYTES = 1 << 30  # as a wave of large chunks has in a budget of 6 GiB
_VOLUME, _CHUNK, _TILE = (128, 256, 256), (32, 64, 64), (1, 128, 128)
_REPEATS = 5
_POISON = 0xCD
_BLOSC_HEADER_BYTES = 16


def _cut(volume: NDArray[Any], shape: tuple[int, ...]) -> list[NDArray[Any]]:
    axes = zip(volume.shape, shape, strict=True)
    slices = [[slice(at, at + step) for at in range(0, size, step)] for size, step in axes]
    return [np.ascontiguousarray(volume[box]) for box in itertools.product(*slices)]


def _blosc_frames(chunk: NDArray[Any]) -> list[bytes]:
    stored = numcodecs.Blosc("zstd", 1, numcodecs.Blosc.BITSHUFFLE).encode(chunk)
    nbytes, block_bytes = struct.unpack_from("<2I", stored, 4)
    starts = struct.unpack_from(f"<{nbytes // block_bytes}I", stored, _BLOSC_HEADER_BYTES)
    return [stored[at + 4 :][: struct.unpack_from("<I", stored, at)[0]] for at in starts]


def _small_frames() -> dict[str, list[bytes]]:
    camera, encode = make_volume("camera", _VOLUME), numcodecs.Zstd(3).encode
    return {
        "sparse-zstd": [encode(each) for each in _cut(make_volume("sparse", _VOLUME), _CHUNK)],
        "camera-zstd": [encode(each) for each in _cut(camera, _CHUNK)],
        "camera-blosc-zstd": [
            frame for each in _cut(camera, _CHUNK) for frame in _blosc_frames(each)
        ],
        "tiles-zstd": [encode(each) for each in _cut(camera, _TILE)],
    }


class _Trial:
    """One call's buffers. The frames repeat, but each stream has a copy, so none is cached."""

    def __init__(
        self, gpu: Context, frames: Sequence[bytes], streams: int, decoders: Sequence[Decoder]
    ) -> None:
        self.stream = Stream(gpu)
        self._expected = np.stack(
            [np.frombuffer(numcodecs.Zstd().decode(frame), np.uint8) for frame in frames]
        )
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


def _large_frame(content: Content, shape: tuple[int, ...]) -> bytes:
    return bytes(numcodecs.Zstd(3).encode(make_volume(content, shape)))


def _report(
    name: str, trial: _Trial, ours: zstd.ZstdDecoder, theirs: Decoder | None = None
) -> bool:
    """Print one line, and return whether our bytes were right."""
    wrong, call = trial.wrong_streams(ours), trial.call
    (taken,) = trial.milliseconds(partial(ours.decompress, call, trial.stream))
    line = f"{name:17} x {call.streams:5}: {call.total / taken / 1e6:4.0f} GB/s, {taken:5.2f} ms"
    line += f" (estimated {1e3 * ours.seconds(call.streams, trial.stored, call.longest):5.2f})"
    if wrong:
        line += f", {wrong} WRONG"
    if theirs:
        verdict = " WRONG" if trial.wrong_streams(theirs) else ""
        (taken,) = trial.milliseconds(partial(theirs.decompress, call, trial.stream))
        line += f"; nvCOMP {call.total / taken / 1e6:4.0f} GB/s{verdict}"
    steps, by_kernel = launches(call, ours.tuning), collections.defaultdict[str, float](float)
    times = trial.milliseconds(*(partial(ours.launch, each, trial.stream) for each in steps))
    for step, ms in zip(steps, times, strict=True):
        by_kernel[step.kernel.removeprefix("zstd_")] += ms
    parts = [f"{kernel} {ms:.2f}" for kernel, ms in by_kernel.items() if ms > 0.05]
    print(line, "|", ", ".join(parts), flush=True)
    return not wrong


def main() -> int:
    gpu, right = context.primary(0), []
    with ThreadPoolExecutor() as pool, gpu:
        small = pool.submit(_small_frames)
        large = [pool.submit(_large_frame, content, shape) for content, shape, _ in LARGE_CALLS]
        decoders = zstd.ZstdDecoder(gpu), nvcomp.NvcompZstd(gpu)
        for frame, (content, _, sizes) in zip(large, LARGE_CALLS, strict=True):
            for streams in sizes:
                trial = _Trial(gpu, [frame.result()], streams, decoders[:1])
                name = f"{content}, {trial.call.longest / 1e6:.0f} MB"
                right.append(_report(name, trial, decoders[0]))
        for name, sizes in CALL_SIZES.items():
            for streams in sizes:
                trial = _Trial(gpu, small.result()[name], streams, decoders)
                right.append(_report(name, trial, *decoders))
    return 0 if all(right) else 1


if __name__ == "__main__":
    sys.exit(main())
