"""File readers multiply while storage keeps them waiting."""

import os
import threading

import numpy as np
import pytest

from damacy.agent import Agent, Settings
from damacy.plugins import select_backend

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
