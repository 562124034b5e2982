"""The disk cache as a tier, at moments that a pipeline meets only by chance."""

import logging
import threading
import time
import tracemalloc
from concurrent.futures import Future, ThreadPoolExecutor

import numpy as np
import pytest
from pipeline_helpers import MiB

from damacy.agent import Agent, Blob, Transfer
from damacy.agent.backend import LENGTH, OFFSET, TARGET, Job, Version
from damacy.agent.chunks.pieces import Blobs, Content, Reads
from damacy.agent.memory import allocate_host
from damacy.agent.transfer import TransferPart
from damacy.plugins import select_backend
from damacy.plugins.disk import folder, writer
from damacy.plugins.disk.tier import DiskTier

KiB = 1024
STORED = np.random.default_rng(0).integers(0, 256, 8 * MiB, np.uint8)
BLOB = Blob("http://127.0.0.1:1/a", len(STORED), Version("1"))  # nothing asks this address


@pytest.fixture
def open_tier(tmp_path):
    tiers, agent = [], Agent(select_backend)
    yield lambda: tiers.append(DiskTier(str(tmp_path), 1 << 30, agent)) or tiers[-1]
    assert False not in map(close, tiers)
    agent.close()


def close(tier):
    tier.stop()
    return tier.join(time.monotonic() + 60)


def reads_of(*rows):
    """Each row is a whole piece: its offset, length and target."""
    table = np.array([(0, at, length, target, 0, at, length) for at, length, target in rows])
    region = allocate_host(max(target + length for _, length, target in rows))
    return Reads(Blobs([BLOB], [Content(BLOB)]), table, region)


def filled(reads):
    for offset, length, target in reads.table[:, [OFFSET, LENGTH, TARGET]]:
        reads.region.bytes(target, target + length)[:] = STORED[offset : offset + length]
    return reads


def storage(outcome=None):
    """A tier below, whose reads end with `outcome`, or at once."""
    if not outcome:
        (outcome := Future()).set_result({})

    def read(reads):
        nbytes, rows = int(filled(reads).table[:, LENGTH].sum()), np.arange(len(reads.table))
        return Transfer([TransferPart(Job(0, outcome, "storage"), rows, "", nbytes)], 1, 60)

    return read


def movers(tier, *rows):
    """Checks the bytes."""
    transfer = tier.read(reads := reads_of(*rows), storage())
    transfer.wait()
    for offset, length, target in rows:
        assert np.array_equal(reads.region.bytes(target, target + length), STORED[offset:][:length])
    return transfer.bytes_by_backend


def keep(tier, *rows):
    """Returns when they are written."""
    reads, released = filled(reads_of(*rows)), threading.Event()
    tier.keep(reads._replace(hold=lambda: released.set))
    assert released.wait(60)


def test_wait_for_a_partly_cached_read_ends_at_its_deadline_and_counts_once(open_tier):
    keep(tier := open_tier(), (0, KiB, 0))
    transfer = tier.read(reads_of((0, KiB, 0), (KiB, 3 * KiB, KiB)), storage(late := Future()))
    with ThreadPoolExecutor() as pool:
        waits = [pool.submit(transfer.wait), pool.submit(transfer.ends_by, time.monotonic() + 60)]
        try:
            assert not pool.submit(transfer.ends_by, time.monotonic() + 0.1).result(20)
        finally:
            late.set_result({})
    assert [each.result() for each in waits] == [None, True]
    assert transfer.bytes_by_backend == {"disk": KiB, "storage": 3 * KiB}


def test_bytes_that_fail_their_check_do_not_count_for_the_disk(open_tier, tmp_path):
    keep(tier := open_tier(), *(rows := [(0, KiB, 0), (MiB, 3 * KiB, KiB)]))
    with next(tmp_path.rglob("*.data")).open("r+b") as data:
        data.write(bytes(8))
    assert movers(tier, *rows) == {"disk": 3 * KiB, "storage": KiB}


@pytest.mark.parametrize("was_kept", [False, True])
def test_discarded_piece_does_not_return_with_a_read_that_ends_later(open_tier, was_kept):
    tier, damaged, sound = open_tier(), (0, KiB, 0), (MiB, 3 * KiB, KiB)
    if was_kept:
        keep(tier, damaged)
    tier.discard(reads_of(damaged))
    assert movers(tier, damaged) == {"storage": KiB}
    keep(tier, damaged, sound)
    assert movers(open_tier(), damaged, sound) == {"storage": KiB, "disk": 3 * KiB}


def test_discarded_piece_does_not_return_with_the_queued_write_of_another_rank(open_tier):
    slow, finder, damaged = open_tier(), open_tier(), (0, KiB, 0)
    slow._writer._thread.submit((turn := threading.Event()).wait, 60)
    slow.keep(filled(reads_of(damaged)))
    finder.discard(reads_of(damaged))
    turn.set()
    assert close(slow)
    next_job = open_tier()
    assert movers(next_job, damaged) == {"storage": KiB}
    keep(next_job, damaged)
    assert movers(open_tier(), damaged) == {"disk": KiB}


def test_ranges_are_found_while_the_index_is_numbered_anew(open_tier, monkeypatch):
    tier, other = open_tier(), open_tier()
    keep(tier, (0, KiB, 0), wanted := (4 * MiB, 4 * MiB, KiB))
    tier.discard(reads_of((0, KiB, 0)))
    keep(other, *((MiB + 64 * row, 64, 64 * row) for row in range(2000)))
    catching_up = threading.Thread(target=tier._contents.catch_up)

    def resize(*arguments, resize=np.resize):
        if not catching_up.ident:
            catching_up.start()
            catching_up.join(0.2)
        return resize(*arguments)

    monkeypatch.setattr(np, "resize", resize)
    assert movers(tier, wanted) == {"disk": 4 * MiB}
    catching_up.join()


def test_rows_are_found_when_another_thread_has_just_taken_in_the_index(open_tier, monkeypatch):
    keep(open_tier(), row := (0, KiB, 0))
    contents = (tier := open_tier())._contents
    catch_up = contents.catch_up
    monkeypatch.setattr(contents, "catch_up", lambda: [catch_up(), catch_up()][1])
    assert movers(tier, row) == {"disk": KiB}


def test_rows_at_both_ends_of_a_host_cache_are_kept_without_what_lies_between(open_tier):
    rows = [(0, KiB, 0), (KiB, KiB, KiB), (MiB, KiB, 64 * MiB), (2 * MiB, KiB, 32 * MiB)]
    tier, reads = open_tier(), filled(reads_of(*rows))
    tracemalloc.start()
    tier.keep(reads)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 16 * MiB
    assert close(tier)
    assert movers(open_tier(), *rows) == {"disk": 4 * KiB}


def test_copies_do_not_pile_up_before_a_slow_drive(open_tier, tmp_path, monkeypatch):
    monkeypatch.setattr(writer, "_MOST_COPIED_BYTES", MiB, raising=False)
    tier = open_tier()
    with ThreadPoolExecutor() as pool, folder.CacheFolder(str(tmp_path)).locked():
        tier.keep(filled(reads_of((0, MiB, 0))))
        with pytest.raises(TimeoutError):
            pool.submit(tier.keep, filled(reads_of((MiB, MiB, 0)))).result(0.2)


def test_rank_waits_its_turn_for_as_long_as_another_writes(open_tier, monkeypatch, caplog):
    monkeypatch.setattr(folder, "_LOCK_WAIT_S", 0.01)
    tier, tries = open_tier(), iter(range(50))
    busy, try_lock = tier._writer._folder, folder._try_lock

    def try_while_another_writes(file):
        if next(tries, None) is None:
            return try_lock(file)
        busy.start_segment()
        return False

    monkeypatch.setattr(folder, "_try_lock", try_while_another_writes)
    with caplog.at_level(logging.WARNING, "damacy"):
        keep(tier, (0, KiB, 0))
    assert (movers(tier, (0, KiB, 0)), caplog.messages) == ({"disk": KiB}, [])


def test_close_leaves_what_a_slow_drive_cannot_take_in_time(open_tier, monkeypatch):
    monkeypatch.setattr(writer, "_LAST_WRITES_S", 0, raising=False)
    monkeypatch.setattr(writer, "_MOST_BYTES_A_CALL", MiB, raising=False)
    tier, calls = open_tier(), []

    def append_ranges(*arguments, append_ranges=writer.append_ranges):
        calls.append(tier.stop())
        return append_ranges(*arguments)

    monkeypatch.setattr(writer, "append_ranges", append_ranges)
    keep(tier, (0, 8 * MiB, 0))
    assert len(calls) == 1
    assert movers(open_tier(), (0, KiB, 0), (MiB, KiB, KiB)) == {"disk": KiB, "storage": KiB}


def test_segment_that_a_cleaner_of_old_files_took_is_filled_again(open_tier, tmp_path):
    keep(tier := open_tier(), *(rows := [(0, KiB, 0), (MiB, KiB, KiB)]))
    for path in [*tmp_path.rglob("*.data"), *tmp_path.rglob("*.index")]:
        path.unlink()
    assert movers(tier, *rows) == {"storage": 2 * KiB}
    keep(tier, *rows)
    assert movers(tier, *rows) == {"disk": 2 * KiB}
