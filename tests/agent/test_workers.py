"""Thread pools after a fork, and under a limit on address space."""

from pipeline_helpers import run_script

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
