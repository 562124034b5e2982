"""Fuzzes the kernels, guided by coverage. It needs clang++ and zlib's headers.

PYTHONPATH=.:tests python tests/devices/cuda/inflate/inflate_fuzz.py FOLDER SECONDS
"""

import sys
from pathlib import Path

from decoder_helpers import run_fuzzer
from emulator.driver import inflate_source
from inflate_devices import SMALL_TUNING
from inflate_streams import sound_blocks, sound_streams

IS_GZIP, IS_BARE, IN_PIECES = 1, 2, 4  # the choices of fuzz.cc


def seeds():
    cases = [(IS_BARE | i % 2, *case) for i, case in enumerate(sound_blocks(300, 3000, seed=0))]
    for choices in 0, IS_GZIP:
        cases += [(choices, *case) for case in sound_streams(50, 1000, choices, bool(choices))]
    for choices, source, data in cases:
        for way in 0, IN_PIECES:
            yield len(data).to_bytes(2, "little") + bytes([choices | way]) + source


if __name__ == "__main__":
    text = inflate_source(SMALL_TUNING) + Path(__file__).with_name("fuzz.cc").read_text()
    sys.exit(run_fuzzer(text, "-lz", seeds(), Path(sys.argv[1]), int(sys.argv[2])))
