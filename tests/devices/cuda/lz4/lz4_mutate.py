"""Mutated blocks, for any device. As a script, on the host under ASan and UBSan.

PYTHONPATH=.:tests python tests/devices/cuda/lz4/lz4_mutate.py COUNT [SEED]
"""

import collections
import itertools
import sys

from decoder_helpers import SANITIZERS, is_sanitized, run_sanitized_script
from emulator.driver import build_lz4
from lz4_blocks import mutations, reference
from lz4_devices import Host

from damacy.devices.cuda.lz4 import Lz4Status


def check_mutations(device, count, seed):
    """What fills its target, liblz4 must decode to the same bytes. Counts the statuses."""
    statuses, cases = collections.Counter(), mutations(count, seed)
    while batch := list(itertools.islice(cases, 500)):
        results = device.decode(*zip(*batch, strict=True))
        for (source, size), result in zip(batch, results, strict=True):
            if result.actual_bytes == size:
                assert result.decoded == reference(source, size), source[:9000].hex()
            elif result.status is not Lz4Status.OK:
                assert result.actual_bytes == 0
            statuses[result.status] += 1
    return statuses


def run_sanitized(count, seed=0):
    build_lz4(SANITIZERS)
    return run_sanitized_script(__file__, count, seed)


if __name__ == "__main__":
    count, seed = [*map(int, sys.argv[1:]), 0][:2]
    if not is_sanitized():
        sys.exit(run_sanitized(count, seed))
    found = check_mutations(Host(SANITIZERS), count, seed)
    print({status.name: times for status, times in found.most_common()})
