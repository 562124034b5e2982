"""Checks our zstd decoder against libzstd on a GPU, and times it: small streams beside nvCOMP.

PYTHONPATH=tests python -m benchmarks.zstd_decoder
"""

from __future__ import annotations

import collections
import itertools
import struct
import sys
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import Any

import numcodecs
import numpy as np
from numpy.typing import NDArray

from benchmarks.decoder_trial import DecoderTrial
from damacy.cli.synthetic import Content, make_volume
from damacy.devices.cuda import context, nvcomp, zstd
from damacy.devices.cuda.decoder import Decoder
from damacy.devices.cuda.driver import Context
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
_VOLUME, _CHUNK, _TILE = (128, 256, 256), (32, 64, 64), (1, 128, 128)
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


def _trial(
    gpu: Context, frames: Sequence[bytes], streams: int, decoders: Sequence[Decoder]
) -> DecoderTrial:
    chunks = [numcodecs.Zstd().decode(frame) for frame in frames]
    return DecoderTrial(gpu, frames, chunks, streams, decoders)


def _large_frame(content: Content, shape: tuple[int, ...]) -> bytes:
    return bytes(numcodecs.Zstd(3).encode(make_volume(content, shape)))


def _report(
    name: str, trial: DecoderTrial, ours: zstd.ZstdDecoder, theirs: Decoder | None = None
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
                trial = _trial(gpu, [frame.result()], streams, decoders[:1])
                name = f"{content}, {trial.call.longest / 1e6:.0f} MB"
                right.append(_report(name, trial, decoders[0]))
        for name, sizes in CALL_SIZES.items():
            for streams in sizes:
                trial = _trial(gpu, small.result()[name], streams, decoders)
                right.append(_report(name, trial, *decoders))
    return 0 if all(right) else 1


if __name__ == "__main__":
    sys.exit(main())
