"""The agent on its own, over NIXL's POSIX backend."""

import gc
import os
import shutil
import threading
import time
import weakref

import numpy as np
import pytest
from pipeline_helpers import run_script

from damacy.agent import Agent, AgentClosed, Settings, TransferError, TransferTimeout
from damacy.agent.memory import Pool, allocate_host
from damacy.plugins import select_backend
from damacy.plugins.files import posix

CONTENT = np.random.default_rng(0).integers(0, 256, 1 << 20, np.uint8)


@pytest.fixture
def file(tmp_path):
    CONTENT.tofile(tmp_path / "file")
    return tmp_path / "file"


@pytest.fixture
def through_nixl_alone(monkeypatch):
    failed = {0: TransferError("NIXL failed")}
    monkeypatch.setattr(posix, "_read_one_by_one", lambda *arguments: failed)


@pytest.mark.usefixtures("through_nixl_alone")
@pytest.mark.parametrize("longest", [7, 1 << 20])
def test_ranges_land_where_asked(file, longest):
    buffer = np.zeros(600_000, np.uint8)
    with Agent(select_backend, Settings(max_read_bytes=longest)) as agent:
        ranges = [(3, 500_000, 100), (0, 0, 0), (len(CONTENT) - 5, 5, 0)]
        agent.read(file, ranges, agent.register(buffer)).wait()
    expected = np.zeros_like(buffer)
    expected[100:500_100], expected[:5] = CONTENT[3:500_003], CONTENT[-5:]
    assert (buffer == expected).all()


def test_short_read_fails_its_own_range_alone(file):
    buffer = np.zeros(30, np.uint8)
    with Agent(select_backend) as agent:
        region = agent.register(buffer)
        ranges = [(0, 10, 0), (len(CONTENT) - 5, 10, 10), (20, 10, 20)]
        failures = agent.read(file, ranges, region).failures()
        assert list(failures) == [1]
        assert f"{file}: it has {len(CONTENT)} bytes" in str(failures[1])
        assert (buffer[20:] == CONTENT[20:30]).all()
        agent.read(file, [(50, 30, 0)], region).wait()
    assert (buffer == CONTENT[50:80]).all()


def test_bad_requests_are_refused(file):
    with Agent(select_backend) as agent:
        region = agent.register(bytearray(8))
        for ranges in [(0, 9, 0)], [(-1, 1, 0)], [(0, 1)], [(0.5, 1, 0)]:
            with pytest.raises(ValueError, match="range"):
                agent.read(file, ranges, region)
        with pytest.raises(ValueError, match="writable"):
            agent.register(b"constant")
        with pytest.raises(TransferError, match="does not exist"):
            agent.read(f"{file}-absent", [(0, 1, 0)], region)
    with pytest.raises(AgentClosed):
        agent.read(file, [(0, 1, 0)], region)


def test_stalled_read_holds_neither_wait_nor_close_past_its_deadline(file, monkeypatch):
    reading, resume = threading.Event(), threading.Event()

    def stalled(*arguments):
        reading.set()
        resume.wait()
        return {}

    monkeypatch.setattr(posix, "_read_one_by_one", stalled)
    agent = Agent(select_backend, Settings(timeout_s=0.05))
    transfer = agent.read(file, [(len(CONTENT), 1, 0)], agent.register(bytearray(1)))
    with pytest.raises(TransferTimeout, match=r"within 0\.05 s"):
        transfer.wait()
    reading.wait()
    assert not transfer.done
    assert not agent.close(timeout_s=0.05)
    resume.set()


def test_pool_lends_disjoint_parts_and_waits():
    pool = Pool(allocate_host(3 * 4096), max_leases=8)
    first, second = pool.lease(1), pool.lease(4097)
    assert (first.start, second.start) == (0, 4096)
    threading.Timer(0.05, first.release).start()
    assert pool.lease(4096).start == 0
    threading.Timer(0.05, pool.close).start()
    with pytest.raises(AgentClosed):
        pool.lease(1)


def test_nixl_leaves_the_programs_logging_alone(file):
    script = """
        import logging, sys
        from damacy.agent import Agent
        from damacy.plugins import select_backend
        logging.basicConfig(filename=sys.argv[1] + ".log", filemode="w")
        with Agent(select_backend) as agent:
            agent.read(sys.argv[1], [(0, 1, 0)], agent.register(bytearray(1))).wait()
        logging.error("still here")
        assert "torch" not in sys.modules
    """
    finished = run_script(script, file)
    assert (finished.returncode, finished.stderr) == (0, "")
    assert "still here" in file.with_suffix(".log").read_text()


def test_a_buffer_in_place_of_its_region_is_a_type_error(file):
    with Agent(select_backend) as agent, pytest.raises(TypeError, match="register"):
        agent.register(buffer := np.zeros(8, np.uint8))
        agent.read(file, [(0, 8, 0)], buffer)


def test_deregistered_buffers_are_let_go(file):
    with Agent(select_backend) as agent:
        kept, alive = agent.register(np.zeros(10, np.uint8)), []
        for start in range(50):
            buffer = np.zeros(100_000, np.uint8)
            region = agent.register(buffer)
            agent.read(file, [(start, len(buffer), 0)], region).wait()
            agent.deregister(region)
            assert (buffer == CONTENT[start : start + len(buffer)]).all()
            alive.append(weakref.ref(buffer))
        with pytest.raises(ValueError, match="not registered"):
            agent.read(file, [(0, 1, 0)], region)
        del buffer, region
        gc.collect()
        assert not any(each() is not None for each in alive)
        agent.read(file, [(5, 10, 0)], kept).wait()
        assert (kept.bytes(0, 10) == CONTENT[5:15]).all()


def test_region_is_not_let_go_while_a_read_may_write_to_it(file, monkeypatch):
    resume = threading.Event()
    monkeypatch.setattr(posix, "_read_one_by_one", lambda *arguments: resume.wait() and {})
    with Agent(select_backend) as agent:
        region = agent.register(np.zeros(10, np.uint8))
        transfer = agent.read(file, [(len(CONTENT), 10, 0)], region)
        with pytest.raises(ValueError, match="not done"):
            agent.deregister(region)
        resume.set()
        transfer.wait()
        agent.deregister(region)


def test_transfer_names_the_files_that_may_have_changed(file):
    with Agent(select_backend) as agent:
        region, before = agent.register(np.zeros(20, np.uint8)), agent.stat(file)
        shutil.copy2(file, f"{file}.new")
        os.replace(f"{file}.new", file)
        while agent.stat(file).version.is_weak:
            time.sleep(0.01)
        transfer = agent.gather([agent.stat(file), before], [(0, 0, 5, 0), (1, 0, 5, 5)], region)
        transfer.wait()
        assert transfer.doubted == {1}


def test_no_change_passes_within_one_tick_of_the_clock(file):
    with Agent(select_backend) as agent, open(file, "r+b", buffering=0) as writer:
        region = agent.register(np.zeros(1, np.uint8))
        for _ in range(200):
            writer.write(b"a")
            blob = agent.stat(file)
            writer.write(b"b")
            transfer = agent.gather([blob], [(0, 0, 1, 0)], region)
            assert transfer.failures() or transfer.doubted
