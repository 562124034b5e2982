"""Times our LZ4 decoder on a GPU, by content and by the size and number of streams in a call.

PYTHONPATH=tests python -m benchmarks.lz4_decoder
"""

from __future__ import annotations

import itertools
import statistics
import sys

import numcodecs

from benchmarks.decoder_trial import DecoderTrial, KiB, MiB, make_chunk
from damacy.cli.synthetic import Content
from damacy.devices.cuda import context
from damacy.devices.cuda.lz4 import Lz4Decoder

CONTENTS: tuple[Content, ...] = ("camera", "floats", "labels")
CALLS = ((32 * KiB, 8192), (256 * KiB, 1), (256 * KiB, 2048), (16 * MiB, 32))
_REPEATS = 5


def seconds(trial: DecoderTrial, decoder: Lz4Decoder) -> float:
    events = [trial.stream.record()]
    for _ in range(_REPEATS):
        decoder.decompress(trial.call, trial.stream)
        events.append(trial.stream.record())
    trial.stream.synchronize()
    return statistics.median(end.seconds_since(at) for at, end in itertools.pairwise(events))


def main() -> int:
    gpu, wrong = context.primary(0), 0
    with gpu:
        decoder = Lz4Decoder(gpu)
        for content, (size, streams) in itertools.product(CONTENTS, CALLS):
            chunk = make_chunk(content, size)
            stored = numcodecs.LZ4().encode(chunk)[4:]  # after its size
            trial = DecoderTrial(gpu, chunk, stored, streams)
            is_right, taken = trial.is_right(decoder), seconds(trial, decoder)
            wrong += not is_right
            estimate = decoder.seconds(streams, len(stored), size)
            print(
                f"{content:6} {streams:4} x {size // KiB:5} KiB, ratio {size / len(stored):5.1f}:"
                f" {streams * size / taken / 1e9:6.1f} GB/s, {1e3 * taken:5.2f} ms"
                f" (estimated {1e3 * estimate:5.2f}){'' if is_right else ' WRONG'}"
            )
    return bool(wrong)


if __name__ == "__main__":
    sys.exit(main())
