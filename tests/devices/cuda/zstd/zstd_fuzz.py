"""Fuzzes the kernels, guided by coverage. It needs clang++ and the system's libzstd.

PYTHONPATH=.:tests python tests/devices/cuda/zstd/zstd_fuzz.py FOLDER SECONDS
"""

import subprocess
import sys
from pathlib import Path

from decoder_helpers import SANITIZERS
from emulator.driver import zstd_source
from zstd_frames import reference, sound_streams, unusual_frames

from damacy.devices.cuda.zstd.program import Tuning

# Small batches and tiles, so that short inputs cross their edges.
TUNING = Tuning(group_blocks=2, threads=64, rows=2)


def main(folder, seconds):
    (folder / "corpus").mkdir(parents=True, exist_ok=True)
    cases = [*sound_streams(400, 3000, seed=0)]
    cases += [(source, reference(source, 20000)) for source in unusual_frames().values()]
    for number, (source, data) in enumerate(case for case in cases if case[1]):
        header = len(data).to_bytes(2, "little")
        (folder / "corpus" / f"seed-{number}").write_bytes(header + source)
    text = zstd_source(TUNING) + Path(__file__).with_name("fuzz.cc").read_text()
    command = ["clang++", "-std=c++17", "-O1", "-fno-strict-aliasing", "-fsanitize=fuzzer"]
    command += [*SANITIZERS, "-fsanitize-address-use-after-return=never", "-xc++", "-"]
    subprocess.run(
        [*command, "-l:libzstd.so.1", "-o", folder / "fuzz"], input=text.encode(), check=True
    )
    limits = [f"-max_total_time={seconds}", "-max_len=4096", "-timeout=20", "-detect_leaks=0"]
    return subprocess.call(["./fuzz", "corpus", *limits], cwd=folder)


if __name__ == "__main__":
    sys.exit(main(Path(sys.argv[1]), int(sys.argv[2])))
