"""Mutated streams, for any device. As a script, on the host under ASan and UBSan.

PYTHONPATH=.:tests python tests/devices/cuda/inflate/inflate_mutate.py COUNT [SEED]
"""

import collections
import itertools
import sys

from decoder_helpers import SANITIZERS, is_sanitized, run_sanitized_script
from emulator.driver import build_inflate
from inflate_devices import SMALL_PIECES, SMALL_TUNING, WHOLE, InflateOnHost
from inflate_streams import mutations, reference

from damacy.devices.cuda.inflate.program import DEFAULT_TUNING

TUNINGS = {"small": SMALL_TUNING, "default": DEFAULT_TUNING}


def check_mutations(device, count, seed, per_call=50):
    """The device accepts just what zlib accepts. Returns how often each status came."""
    statuses, spreads = collections.Counter(), itertools.cycle([WHOLE, SMALL_PIECES])
    for is_gzip in False, True:
        cases = mutations(count // 2, 2 * seed + is_gzip, is_gzip)
        while batch := list(itertools.islice(cases, per_call)):
            results = device.decode(*zip(*batch, strict=True), is_gzip, next(spreads))
            for (source, size), result in zip(batch, results, strict=True):
                statuses[result.status] += 1
                decoded = None if result.status else result.decoded
                assert decoded == reference(source, size, is_gzip), (result.status, source.hex())
                assert decoded is not None or result.actual_bytes == 0
    return statuses


def run_sanitized(count, seed=0, tuning="small"):
    build_inflate(TUNINGS[tuning], SANITIZERS)
    return run_sanitized_script(__file__, count, seed, tuning)


if __name__ == "__main__":
    count, seed, tuning = sys.argv[1:] + ["", "0", "small"][len(sys.argv) - 1 :]
    if not is_sanitized():
        sys.exit(run_sanitized(count, seed, tuning))
    found = check_mutations(InflateOnHost(TUNINGS[tuning], SANITIZERS), int(count), int(seed))
    print({status.name: times for status, times in found.most_common()})
