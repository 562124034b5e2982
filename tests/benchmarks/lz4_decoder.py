"""Times our LZ4 decoder on a GPU, by content and by the size and number of streams in a call.

PYTHONPATH=tests python -m benchmarks.lz4_decoder
"""

from __future__ import annotations

import itertools
import sys
from functools import partial

import numcodecs

from benchmarks.decoder_trial import DecoderTrial, KiB, MiB, make_chunk
from damacy.cli.synthetic import Content
from damacy.devices.cuda import context
from damacy.devices.cuda.lz4 import Lz4Decoder

CONTENTS: tuple[Content, ...] = ("camera", "floats", "labels")
CALLS = ((32 * KiB, 8192), (256 * KiB, 1), (256 * KiB, 2048), (16 * MiB, 32))


def main() -> int:
    gpu, wrong = context.primary(0), 0
    with gpu:
        decoder = Lz4Decoder(gpu)
        for content, (size, streams) in itertools.product(CONTENTS, CALLS):
            chunk = make_chunk(content, size)
            stored = numcodecs.LZ4().encode(chunk)[4:]  # after its size
            trial = DecoderTrial(gpu, [stored], [chunk], streams, [decoder])
            is_right = not trial.wrong_streams(decoder)
            (taken,) = trial.milliseconds(partial(decoder.decompress, trial.call, trial.stream))
            wrong += not is_right
            estimate = decoder.seconds(streams, len(stored), size)
            print(
                f"{content:6} {streams:4} x {size // KiB:5} KiB, ratio {size / len(stored):5.1f}:"
                f" {streams * size / taken / 1e6:6.1f} GB/s, {taken:5.2f} ms"
                f" (estimated {1e3 * estimate:5.2f}){'' if is_right else ' WRONG'}"
            )
    return bool(wrong)


if __name__ == "__main__":
    sys.exit(main())
