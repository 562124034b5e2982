"""The soak's short form."""

import os
import re
import subprocess
import sys
import threading
from contextlib import ExitStack
from pathlib import Path

import pytest
import soak_usage
from cli_support import environment
from soak_usage import Usage

from damacy.agent.workers import usable_cores

FOLDER = Path(__file__).parent


def soak(*arguments):
    command = [sys.executable, FOLDER / "soak.py", *arguments]
    finished = subprocess.run(
        command, env=environment(), capture_output=True, text=True, timeout=280
    )
    print(finished.stdout)
    assert finished.returncode == 0, finished.stderr
    assert "Traceback" not in finished.stderr, finished.stderr
    return finished.stdout


def test_soak_passes_with_storage_faults(s3_server):
    report = soak("--seconds=2", "--cycles=20", f"--s3-port={s3_server.port}")
    assert int(re.search(r"(\d+) faults injected", report)[1]) > 0
    assert all(f"by {mover}" in report for mover in ("OBJ", "AZURE_BLOB", "obstore"))


def test_soak_passes_in_a_group():
    report = soak("--seconds=2", "--cycles=24", "--no-s3", "--group", "--pause=0.01")
    assert re.search(r"group: [1-9]\d* bytes from the node's cache, [1-9]\d* from peers", report)


@pytest.mark.gpu
def test_soak_passes_beside_a_training_step():
    shared = ["--shared-gpu"] * ("PYTEST_XDIST_WORKER" in os.environ)
    report = soak("--seconds=8", "--cycles=20", "--gpu", "--no-s3", *shared)
    assert "on the GPU" in report
    assert ("GPU memory" in report) != bool(shared)


def test_a_leak_is_noticed():
    usage = Usage()
    with ExitStack() as leaked:
        for _ in range(20):
            leaked.enter_context(open(os.devnull))
            usage.sample()
    assert "descriptors" in usage.grown()


def test_obstore_threads_that_stay_are_noticed(monkeypatch):
    named, end = threading.Semaphore(0), threading.Event()

    def stay():
        Path("/proc/thread-self/comm").write_text("tokio-rt-worker")
        named.release()
        end.wait()

    monkeypatch.setattr(soak_usage, "SETTLE_S", 0.1)
    try:
        for _ in range(usable_cores() + 1):
            threading.Thread(target=stay).start()
            assert named.acquire(timeout=60)
        assert not soak_usage.obstore_threads_end()
    finally:
        end.set()


def test_threads_that_end_soon_are_no_leak():
    usage = Usage()
    for _ in range(3):
        usage.sample()
    for _ in range(20):
        threading.Timer(0.5, int).start()
    usage.settle()
    usage.sample()
    assert "threads" not in usage.grown()
