"""Checks our zstd decoder against libzstd on a GPU, then times it beside nvCOMP.

PYTHONPATH=tests python -m benchmarks.zstd_decoder
"""

from __future__ import annotations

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

from damacy.cli.synthetic import make_volume
from damacy.devices.cuda import context, nvcomp, zstd
from damacy.devices.cuda.decoder import DecoderCall, StreamColumns
from damacy.devices.cuda.driver import Context, DeviceMemory, Stream, call
from damacy.devices.cuda.zstd import program
from damacy.devices.cuda.zstd.launches import launches

TUNINGS = (
    program.DEFAULT_TUNING,
    program.Tuning(group_blocks=4, threads=128, rows=8, resident_threads=1280),
    program.Tuning(group_blocks=8, threads=256, rows=4, resident_threads=1536),
    program.Tuning(group_blocks=6, threads=128, rows=12, resident_threads=1024),
)
# Streams in a call. The last two are a batch's worth; a blosc chunk has 8 streams.
CALL_SIZES = {
    "sparse-zstd": (512, 2048),
    "camera-zstd": (512, 2048, 4096),
    "camera-blosc-zstd": (8 * 5760,),
    "tiles-zstd": (3840,),
}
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


def _make_frames() -> dict[str, list[bytes]]:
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

    def __init__(self, gpu: Context, frames: Sequence[bytes], streams: int) -> None:
        self.stream = Stream(gpu)
        self._expected = np.stack(
            [np.frombuffer(numcodecs.Zstd().decode(frame), np.uint8) for frame in frames]
        )
        size = self._expected.shape[1]
        total = streams * size
        packed = np.frombuffer(b"".join(frames), np.uint8)
        copies = -(-streams // len(frames))
        lengths = np.tile([len(frame) for frame in frames], copies)[:streams]
        self._nvcomp = nvcomp.NvcompZstd(gpu)
        self.their_scratch = self._nvcomp.scratch_bytes(streams, size, total)
        self.our_scratch = zstd.scratch_bytes(streams, size, total)
        self._sources, self._targets = (
            DeviceMemory(gpu, copies * len(packed)),
            DeviceMemory(gpu, total),
        )
        self._scratch = DeviceMemory(gpu, max(self.their_scratch, self.our_scratch))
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

    def run_nvcomp(self) -> None:
        self._nvcomp.decompress(self.call, self.stream)

    def wrong_streams(self, decode: Callable[[], None]) -> int:
        columns, streams, size, total, *_ = self.call
        for memory in self._targets, self._scratch:
            call("cuMemsetD8Async", memory.address, _POISON, memory.nbytes, self.stream.handle)
        decode()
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


def _compare(name: str, trial: _Trial, decoders: Sequence[zstd.ZstdDecoder]) -> bool:
    runs = [partial(decoder.decompress, trial.call, trial.stream) for decoder in decoders]
    wrong = [trial.wrong_streams(run) for run in runs]
    if count := trial.wrong_streams(trial.run_nvcomp):
        print(f"nvCOMP got {count} streams WRONG, so its time means nothing")
    total = trial.call.total
    (theirs,) = trial.milliseconds(trial.run_nvcomp)
    print(
        f"{name} x {trial.call.streams}: nvCOMP {theirs:.2f} ms, {total / theirs / 1e6:.0f} GB/s;"
        f" scratch per byte {trial.their_scratch / total:.2f}, ours {trial.our_scratch / total:.2f}"
    )
    for decoder, run, count in zip(decoders, runs, wrong, strict=True):
        (ours,) = trial.milliseconds(run)
        steps = launches(trial.call, decoder.tuning)
        times = trial.milliseconds(*(partial(decoder.launch, each, trial.stream) for each in steps))
        parts = [f"{each.kernel[5:]} {ms:.2f}" for each, ms in zip(steps, times, strict=True)]
        # The first row of the entropy kernel's grid takes the sequences.
        entropy = steps[2]._replace(grid=(steps[2].grid[0], 1))
        (sequences,) = trial.milliseconds(partial(decoder.launch, entropy, trial.stream))
        print(
            f"  {tuple(decoder.tuning)!s:19} {f'{count} WRONG' if count else 'right'}"
            f" {ours:6.2f} ms {total / ours / 1e6:4.0f} GB/s {theirs / ours:5.2f}x"
            f" | {', '.join(parts[1:])}; sequences alone {sequences:.2f}",
            flush=True,
        )
    return not any(wrong)


def main() -> int:
    gpu = context.primary(0)
    with ThreadPoolExecutor() as pool:
        frames = pool.submit(_make_frames)
        list(pool.map(partial(program.compile_for, context.architecture(gpu)), TUNINGS))
    print("Tunings are", program.Tuning._fields)
    with gpu:
        decoders = [zstd.ZstdDecoder(gpu, tuning) for tuning in TUNINGS]
        right = [
            _compare(name, _Trial(gpu, frames.result()[name], streams), decoders)
            for name, sizes in CALL_SIZES.items()
            for streams in sizes
        ]
    return 0 if all(right) else 1


if __name__ == "__main__":
    sys.exit(main())
