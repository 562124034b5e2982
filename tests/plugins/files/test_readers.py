"""File readers multiply while storage keeps them waiting, and while jobs pile up."""

import os
import threading
from concurrent.futures import ThreadPoolExecutor, wait

import numpy as np
import pytest

from damacy.agent import Agent, Settings
from damacy.plugins import select_backend
from damacy.plugins.compiled import JobQueue
from damacy.plugins.files.jobs import FILE_READS
from damacy.plugins.files.readers import FileReaders

PIECE, PIECES = 1 << 20, 48


def readers():
    return sum(thread.name.startswith("damacy-io-") for thread in threading.enumerate())


@pytest.fixture
def cold_file(tmp_path):
    content = np.random.default_rng(0).integers(0, 256, PIECE * PIECES, np.uint8)
    with open(tmp_path / "file", "w+b") as file:
        file.write(content)
        file.flush()
        os.fsync(file.fileno())
        os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
        try:
            os.preadv(file.fileno(), [bytearray(1)], 0, os.RWF_NOWAIT)
        except BlockingIOError:
            return tmp_path / "file", content
        except OSError:
            pass
    pytest.skip("this filesystem keeps its files in memory")


@pytest.mark.parametrize("threads", [None, 2])
def test_cold_reads_get_more_readers_unless_threads_is_set(cold_file, monkeypatch, threads):
    monkeypatch.setattr("damacy.plugins.files.posix.core_share", lambda cpus: 2)
    path, content = cold_file
    target, before = np.zeros_like(content), readers()
    ranges = [(start, PIECE, start) for start in range(0, len(content), PIECE)][::-1]
    with Agent(select_backend, Settings(threads=threads)) as agent:
        agent.read(path, ranges, agent.register(target)).wait()
        started = readers() - before
    assert started == 2 if threads else started > 2
    np.testing.assert_array_equal(target, content)


def test_extra_readers_end_once_reads_have_stopped_waiting(cold_file, monkeypatch):
    monkeypatch.setattr("damacy.plugins.files.posix.core_share", lambda cpus: 2)
    path, content = cold_file
    target, before = np.zeros_like(content), readers()
    ranges = [(start, PIECE, start) for start in range(0, len(content), PIECE)][::-1]
    with Agent(select_backend) as agent:
        region = agent.register(target)
        agent.read(path, ranges, region).wait()
        assert readers() - before > 2
        for _ in range(500):
            agent.backend("/")._readers._queue.all_needed_at -= 60  # a minute passes
            agent.read(path, ranges, region).wait()
            if readers() - before == 2:
                break
        assert readers() - before == 2
        target[:] = 0
        agent.read(path, ranges, region).wait()
    np.testing.assert_array_equal(target, content)


def test_a_reader_ends_if_the_agent_closes_just_as_more_are_wanted(cold_file, monkeypatch):
    monkeypatch.setattr("damacy.plugins.files.posix.core_share", lambda cpus: 2)
    start, wanted = FileReaders._start_allowed, threading.Event()

    def start_too_late(self):
        self.stop()
        wanted.set()
        start(self)

    monkeypatch.setattr(FileReaders, "_start_allowed", start_too_late)
    path, content = cold_file
    target, before = np.zeros_like(content), readers()
    ranges = [(at, PIECE, at) for at in range(0, len(content), PIECE)][::-1]
    agent = Agent(select_backend)
    agent.read(path, ranges, agent.register(target))
    assert wanted.wait(60)
    assert agent.close(30)
    assert readers() == before


def test_the_last_readers_work_only_while_jobs_pile_up():
    ranges, jobs = np.ones((100, 4), np.int64), np.zeros(4, FILE_READS)
    jobs["rows"], jobs["ranges"], jobs["piece_bytes"] = len(ranges), ranges.ctypes.data, 1
    queue = JobQueue(16, 32, 2)
    with ThreadPoolExecutor(18) as pool:
        waiting = {pool.submit(queue.take_piece, 1, False) for _ in range(18)}
        try:
            for number, at_work in enumerate([10, 12, 14, 16]):
                queue.put(jobs[number:].ctypes.data, False)
                while len(waiting) > 18 - at_work:
                    done, waiting = wait(waiting, 30, "FIRST_COMPLETED")
                    assert done
                assert len(wait(waiting, 0.05).not_done) == 18 - at_work
        finally:
            queue.stop()
