"""Times our inflate on a GPU, by content and by the size and number of streams in a call.

PYTHONPATH=tests python -m benchmarks.inflate_decoder
"""

from __future__ import annotations

import gzip
import itertools
import sys
from concurrent.futures import ThreadPoolExecutor
from functools import partial

from benchmarks.decoder_trial import DecoderTrial, KiB, MiB, make_chunk
from damacy.cli.synthetic import Content
from damacy.devices.cuda import context
from damacy.devices.cuda.inflate import GzipDecoder

CONTENTS: tuple[Content, ...] = ("camera", "floats", "labels")
CALLS = ((32 * KiB, 8192), (256 * KiB, 1), (256 * KiB, 2048), (16 * MiB, 1), (16 * MiB, 32))
_LEVEL = 5


def milliseconds(trial: DecoderTrial, decoder: GzipDecoder) -> dict[str, float]:
    """The median for each kernel."""
    launches = decoder.launches(trial.call)
    times = trial.milliseconds(*(partial(decoder.launch, each, trial.stream) for each in launches))
    return {launch.kernel: ms for launch, ms in zip(launches, times, strict=True)}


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
            trial = DecoderTrial(gpu, [stored], [chunk], streams, [decoder])
            is_right, times = not trial.wrong_streams(decoder), milliseconds(trial, decoder)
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
