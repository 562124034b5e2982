"""Thread pools after a burst, after a fork, and under a limit on address space."""

import random
import threading
import time

from pipeline_helpers import eventually, run_script

from damacy.agent import workers
from damacy.agent.workers import Workers

LIMIT = """
    import resource, threading
    from damacy.agent.workers import ThreadRefused, Workers

    def leave(nbytes):
        used = int(open("/proc/self/statm").read().split()[0]) * resource.getpagesize()
        resource.setrlimit(resource.RLIMIT_AS, (used + nbytes, resource.RLIM_INFINITY))
"""


def printed_by(script):
    finished = run_script(script, timeout=60)
    assert finished.returncode == 0, finished.stderr
    return finished.stdout


def test_pool_makes_do_with_the_threads_that_fit():
    script = """
    leave(1 << 30)
    workers, go = Workers("test", 200), threading.Event()
    futures = [workers.submit(go.wait) for _ in range(200)]
    go.set()
    assert all(each.result() for each in futures)
    assert 2 < threading.active_count() < 100
    print(len(bytearray(256 << 20)) >> 20)
    """
    assert printed_by(LIMIT + script) == "256\n"


def test_job_is_refused_when_no_thread_fits():
    script = """
    workers = Workers("test", 2)
    leave(4 << 20)
    try:
        workers.submit(print, "never")
    except ThreadRefused as error:
        print(error)
    leave(1 << 30)
    workers.submit(print, "later").result()
    """
    refusal, later = printed_by(LIMIT + script).splitlines()
    assert "raise `ulimit -u`, `ulimit -v`" in refusal
    assert later == "later"


def test_inherited_pool_refuses_jobs_and_a_new_one_runs_them():
    script = """
    import os
    from damacy.agent.errors import AgentForked
    from damacy.agent.workers import Workers

    inherited = Workers("test", 1)
    inherited.submit(int).result()
    if os.fork():
        os.wait()
    else:
        try:
            inherited.submit(int).result()
        except AgentForked:
            inherited.stop()
            print(Workers("test", 1).submit(len, "abc").result())
    """
    assert printed_by(script) == "3\n"


def test_a_burst_leaves_no_threads_behind_while_jobs_go_on(monkeypatch):
    def threads():
        return sum(each.name.startswith("damacy-burst-") for each in threading.enumerate())

    monkeypatch.setattr(workers, "_IDLE_S", 0.2)
    pool = Workers("burst", 16)
    try:
        for _ in range(2):
            together = threading.Barrier(17, timeout=60)
            burst = [pool.submit(together.wait) for _ in range(16)]
            assert threads() == 16
            together.wait()
            for future in burst:
                future.result()
            eventually(lambda: pool.submit(threads).result() <= 2)
        eventually(lambda: threads() == 1)
        time.sleep(0.5)
        assert threads() == 1
    finally:
        pool.stop()
    assert pool.join(time.monotonic() + 60)


def test_no_job_is_lost_while_threads_end(monkeypatch):
    monkeypatch.setattr(workers, "_IDLE_S", 1e-4)
    pool, rng = Workers("ending", 4), random.Random(0)
    try:
        for _ in range(500):
            count = rng.randint(1, 4)
            together = threading.Barrier(count, timeout=60)
            futures = [pool.submit(together.wait) for _ in range(count)]
            assert sorted(each.result(60) for each in futures) == list(range(count))
            time.sleep(rng.uniform(0, 3e-4))
    finally:
        pool.stop()
