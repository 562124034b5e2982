"""Mutated frames, for any device. As a script, on the host under ASan and UBSan.

PYTHONPATH=.:tests python tests/devices/cuda/zstd/zstd_mutate.py COUNT [SEED]
"""

import collections
import itertools
import os
import subprocess
import sys

from emulator.driver import build_zstd
from zstd_devices import SANITIZERS, Host
from zstd_frames import mutations, reference

from damacy.devices.cuda.zstd import ZstdStatus


def check_mutations(device, count, seed, per_call=500):
    """Returns how often each status came."""
    statuses, cases = collections.Counter(), mutations(count, seed)
    while batch := list(itertools.islice(cases, per_call)):
        sources, sizes = zip(*batch, strict=True)
        for case, result in zip(batch, device.decode(sources, sizes), strict=True):
            statuses[result.status] += 1
            if result.status is ZstdStatus.OK:
                assert result.decoded == reference(*case), f"libzstd differs on {case[0].hex()}"
            else:
                assert result.actual_bytes == 0
    return statuses


def run_sanitized(count, seed=0):
    """In a new process, because ASan must be the first library that it loads."""
    build_zstd(flags=SANITIZERS)
    libraries = [
        subprocess.check_output(["g++", f"-print-file-name={name}"], text=True).strip()
        for name in ("libasan.so", "libstdc++.so")
    ]
    environment = os.environ | {
        "PYTHONPATH": os.pathsep.join(sys.path),
        "LD_PRELOAD": " ".join(libraries),
        "ASAN_OPTIONS": "detect_leaks=0:detect_stack_use_after_return=0:malloc_context_size=0",
    }
    return subprocess.call([sys.executable, __file__, str(count), str(seed)], env=environment)


if __name__ == "__main__":
    numbers = [*map(int, sys.argv[1:]), 0][:2]
    if "libasan" not in os.environ.get("LD_PRELOAD", ""):
        sys.exit(run_sanitized(*numbers))
    found = check_mutations(Host(flags=SANITIZERS), *numbers)
    print({status.name: times for status, times in found.most_common()})
