"""Times our inflate on a GPU, by content and by the size and number of streams in a call.

PYTHONPATH=tests python -m benchmarks.inflate_decoder
"""

from __future__ import annotations

import gzip
import itertools
import statistics
import sys
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import numpy as np
from numpy.typing import NDArray

from damacy.cli.synthetic import Content, make_volume
from damacy.devices.cuda import context
from damacy.devices.cuda.decoder import DecoderCall, StreamColumns
from damacy.devices.cuda.driver import Context, DeviceMemory, Stream, call
from damacy.devices.cuda.inflate import GzipDecoder

KiB, MiB = 1 << 10, 1 << 20
CONTENTS: tuple[Content, ...] = ("camera", "floats", "labels")
CALLS = ((32 * KiB, 8192), (256 * KiB, 1), (256 * KiB, 2048), (16 * MiB, 1), (16 * MiB, 32))
_LEVEL, _REPEATS, _POISON = 5, 5, 0xCD


def make_chunk(content: Content, nbytes: int) -> bytes:
    side = 64 if nbytes < MiB else 512
    planes = -(-nbytes // make_volume(content, (1, side, side)).nbytes)
    return make_volume(content, (planes, side, side)).tobytes()[:nbytes]


class InflateTrial:
    """One call's buffers. Each stream has its own copy of the chunk, so that none is cached."""

    def __init__(self, gpu: Context, chunk: bytes, stored: bytes, streams: int) -> None:
        self._stream, self._chunk = Stream(gpu), chunk
        sizes = streams * len(stored), streams * len(chunk), 6 * 8 * streams, 256 * MiB
        self._memory = [DeviceMemory(gpu, nbytes) for nbytes in sizes]
        sources, self._targets, at, scratch = (each.address for each in self._memory)
        self._upload(sources, np.frombuffer(stored, np.uint8))
        done = len(stored)
        while done < sizes[0]:
            more = min(done, sizes[0] - done)
            call("cuMemcpyDtoDAsync_v2", sources + done, sources, more, self._stream.handle)
            done += more
        table = np.zeros((6, streams), np.int64)
        table[0], table[1] = sources + len(stored) * np.arange(streams), len(stored)
        table[2], table[4] = len(chunk), self._targets + len(chunk) * np.arange(streams)
        self._upload(at, table)
        columns = StreamColumns(*(at + 8 * streams * row for row in range(6)))
        self.call = DecoderCall(columns, streams, len(chunk), sizes[1], scratch, sizes[3])

    def _upload(self, address: int, array: NDArray[Any]) -> None:
        self._stream.upload(address, array.ctypes.data, array.nbytes, pinned=False)

    def _download(self, address: int, count: int, dtype: type) -> NDArray[Any]:
        array: NDArray[Any] = np.empty(count, dtype)
        self._stream.download(array.ctypes.data, address, array.nbytes)
        self._stream.synchronize()
        return array

    def is_right(self, decoder: GzipDecoder) -> bool:
        """Every stream passes its checksum, and the last is compared byte by byte."""
        columns, streams, size, total, *_ = self.call
        call("cuMemsetD8Async", self._targets, _POISON, total, self._stream.handle)
        decoder.decompress(self.call, self._stream)
        last = self._download(self._targets + total - size, size, np.uint8)
        sizes = self._download(columns.actual_bytes, streams, np.int64)
        return bool((sizes == size).all()) and last.tobytes() == self._chunk

    def milliseconds(self, decoder: GzipDecoder) -> dict[str, float]:
        """The median for each kernel."""
        runs, launches = [], decoder.launches(self.call)
        for _ in range(_REPEATS):
            events = [self._stream.record()]
            for launch in launches:
                decoder.launch(launch, self._stream)
                events.append(self._stream.record())
            self._stream.synchronize()
            runs.append([1e3 * end.seconds_since(at) for at, end in itertools.pairwise(events)])
        times = zip(launches, zip(*runs, strict=True), strict=True)
        return {launch.kernel: statistics.median(each) for launch, each in times}


def main() -> int:
    def prepare(case: tuple[Content, int]) -> tuple[bytes, bytes]:
        chunk = make_chunk(*case)
        return chunk, gzip.compress(chunk, _LEVEL)

    cases = list(itertools.product(CONTENTS, {size for size, _ in CALLS}))
    with ThreadPoolExecutor() as pool:
        chunks = dict(zip(cases, pool.map(prepare, cases), strict=True))
    gpu, wrong = context.primary(0), 0
    with gpu:
        decoder = GzipDecoder(gpu)
        for content, (size, streams) in itertools.product(CONTENTS, CALLS):
            chunk, stored = chunks[content, size]
            trial = InflateTrial(gpu, chunk, stored, streams)
            is_right, times = trial.is_right(decoder), trial.milliseconds(decoder)
            wrong += not is_right
            taken, estimate = sum(times.values()), decoder.seconds(streams, len(stored), size)
            print(
                f"{content:6} {streams:4} x {size // KiB:5} KiB, ratio {size / len(stored):5.1f}:"
                f" {streams * size / taken / 1e6:6.1f} GB/s, {taken:5.2f} ms"
                f" (estimated {1e3 * estimate:5.2f}){'' if is_right else ' WRONG'} |",
                ", ".join(
                    f"{name.removeprefix('inflate_')} {ms:.2f}" for name, ms in times.items()
                ),
            )
    return bool(wrong)


if __name__ == "__main__":
    sys.exit(main())
