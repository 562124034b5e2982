"""Mutated frames, for any device. As a script, on the host under ASan and UBSan.

PYTHONPATH=.:tests python tests/devices/cuda/zstd/zstd_mutate.py SMALL SPREAD LARGE [SEED]

SMALL counts streams that one thread block executes, SPREAD streams of up to 40 KB that take the way
of large ones in tiny segments, and LARGE streams of 1 to 2 MiB.
"""

import collections
import itertools
import sys

import numpy as np
from decoder_helpers import SANITIZERS, is_sanitized, run_sanitized_script
from emulator.driver import build_zstd
from zstd_devices import Host, spreading_all
from zstd_frames import large_mutations, mutations, reference

from damacy.devices.cuda.zstd import ZstdStatus


def judge(cases, results):
    """Whatever is accepted, libzstd must decode to the same bytes. Returns the statuses."""
    for case, result in zip(cases, results, strict=True):
        if result.status is ZstdStatus.OK:
            assert result.decoded == reference(*case), f"libzstd differs on {case[0][:9000].hex()}"
        else:
            assert result.actual_bytes == 0
    return [result.status for result in results]


def check_small(device, count, seed):
    """Returns how often each status came, as do the next two."""
    statuses, cases = collections.Counter(), mutations(count, seed)
    while batch := list(itertools.islice(cases, 500)):
        statuses.update(judge(batch, device.decode(*zip(*batch, strict=True))))
    return statuses


def check_spread(device, count, seed):
    """Calls differ in their streams, segments and passes. Spreading must change no verdict."""
    statuses, cases = collections.Counter(), mutations(count, seed, 40000)
    random = np.random.default_rng(seed)
    while batch := list(itertools.islice(cases, random.choice([1, 3, 10, 40]))):
        sources, sizes = zip(*batch, strict=True)
        spreading = spreading_all(int(random.integers(8, 13)))
        spare_bytes = int(random.choice([0, 1, 4])) * sum(sizes)
        spread = judge(batch, device.decode(sources, sizes, None, spreading, spare_bytes))
        whole = [result.status for result in device.decode(sources, sizes)]
        assert list(map(bool, spread)) == list(map(bool, whole))
        statuses.update(spread)
    return statuses


def check_large(device, count, seed):
    statuses, cases = collections.Counter(), large_mutations(count, seed)
    while batch := list(itertools.islice(cases, 10)):
        statuses.update(judge(batch, device.decode(*zip(*batch, strict=True))))
    return statuses


def run_sanitized(small, spread, large, seed=0):
    build_zstd(flags=SANITIZERS)
    return run_sanitized_script(__file__, small, spread, large, seed)


if __name__ == "__main__":
    *counts, seed = [*map(int, sys.argv[1:]), 0][:4]
    if not is_sanitized():
        sys.exit(run_sanitized(*counts, seed))
    host = Host(flags=SANITIZERS)
    for check, count in zip((check_small, check_spread, check_large), counts, strict=True):
        found = check(host, count, seed)
        print(check.__name__, {status.name: times for status, times in found.most_common()})
