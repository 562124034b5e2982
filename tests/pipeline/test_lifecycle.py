"""Feeding a pipeline, and ending it."""

import itertools
import signal
import subprocess
import sys
import threading
import time

import numpy as np
import psutil
import pytest
from cli_support import environment
from pipeline_helpers import (
    CPU,
    EMULATED,
    GPU,
    MiB,
    drain,
    pipeline_for,
    run_script,
    volume,
    write,
)

import damacy
from damacy import Sample


@pytest.fixture
def uri(tmp_path):
    write(tmp_path, np.arange(512, dtype=np.uint16), (16,))
    return tmp_path


def numbered(uri, numbers):
    return (Sample(uri, [(number % 512, number % 512 + 1)]) for number in numbers)


def our_threads():
    return [thread.name for thread in threading.enumerate() if thread.name.startswith("damacy")]


def test_iterables_are_pulled_lazily_by_the_calling_thread(uri):
    pullers = []

    def endless():
        for sample in numbered(uri, itertools.count()):
            pullers.append(threading.current_thread())
            yield sample

    with pipeline_for(CPU, [1], 4) as pipeline:
        pipeline.push(endless())
        assert [batch.info.batch_id for batch in pipeline.batches(50)] == list(range(50))
        assert pipeline.pending
    assert set(pullers) == {threading.current_thread()}
    assert len(pullers) <= 4 * (50 + 64)


@pytest.mark.parametrize(("drop_last", "count"), [(True, 8), (False, 10)])
def test_iteration_spans_pushes_and_ends(device, uri, drop_last, count):
    with pipeline_for(device, [1], 4, drop_last=drop_last) as pipeline:
        pipeline.push(numbered(uri, range(3)))
        pipeline.push(numbered(uri, range(3, 10)))
        assert drain(device, pipeline).ravel().tolist() == list(range(count))
        assert not pipeline.pending


def test_a_pushed_list_may_be_shuffled_or_refilled(uri):
    samples = list(numbered(uri, range(40)))
    with pipeline_for(CPU, [1], 2) as pipeline:
        pipeline.push(samples)
        samples.reverse()
        pipeline.push(samples)
        samples.clear()
        assert drain(CPU, pipeline).ravel().tolist() == [*range(40), *reversed(range(40))]


def test_numpy_is_told_how_to_view_a_batch(uri):
    with pipeline_for(CPU, [1]) as pipeline, pytest.raises(TypeError, match="from_dlpack"):
        pipeline.push(numbered(uri, [0]))
        np.asarray(pipeline.pop())


def test_users_exception_passes_through_and_loses_nothing(uri):
    def failing():
        yield from numbered(uri, range(3))
        raise KeyError("mine")

    with pipeline_for(CPU, [1], 2) as pipeline:
        with pytest.raises(KeyError, match="mine"):
            pipeline.push(failing())
        pipeline.push(numbered(uri, [3]))
        assert drain(CPU, pipeline).ravel().tolist() == [0, 1, 2, 3]


def test_push_and_pop_from_different_threads_keep_the_order(uri):
    with pipeline_for(CPU, [1], 3) as pipeline:
        pusher = threading.Thread(
            target=lambda: [pipeline.push(numbered(uri, [number])) for number in range(300)]
        )
        pusher.start()
        seen = []
        while len(seen) < 300:
            try:
                seen += np.from_dlpack(pipeline.pop()).ravel().tolist()
            except damacy.TryAgain:
                time.sleep(0)
        pusher.join()
    assert seen == list(range(300))


def test_close_wakes_a_waiting_pop(uri):
    latency = damacy.LatencyModel(baseline_ns=10**12)
    pipeline = pipeline_for(CPU, [1], pop_timeout_s=None, metadata_latency=latency)
    pipeline.push(numbered(uri, [0]))
    closer = threading.Timer(0.1, pipeline.close)
    closer.start()
    with pytest.raises(damacy.ShutdownError):
        pipeline.pop()
    closer.join()
    assert our_threads() == []


@pytest.mark.parametrize("ending", ["close", "drop", "error"])
def test_nothing_is_left_behind(device, uri, ending, request):
    def gpu_bytes():
        if device is GPU:
            import torch

            return -torch.cuda.mem_get_info()[0]
        return request.getfixturevalue("emulator").allocated_bytes if device is EMULATED else 0

    def cycle():
        pipeline = pipeline_for(device, [1], 4, max_gpu_memory_bytes=64 * MiB)
        pipeline.push(numbered(uri, range(8)))
        pipeline.push(numbered(uri / "absent" if ending == "error" else uri, itertools.count()))
        for batch in pipeline.batches(2):
            batch.release()
        if ending == "error":
            with pytest.raises(damacy.NotFound):
                pipeline.pop()
        if ending != "drop":
            pipeline.close()
            return pipeline
        return None

    cycle()
    files, memory = psutil.Process().num_fds(), gpu_bytes()
    closed = [cycle() for _ in range(3)]
    assert our_threads() == []
    assert psutil.Process().num_fds() <= files
    if "PYTEST_XDIST_WORKER" not in environment() or device is not GPU:  # others share the card
        assert gpu_bytes() <= memory, closed


RUNNING = """
import itertools, sys, damacy
device = "cpu" if sys.argv[2] == "cpu" else 0
pipeline = damacy.Pipeline(damacy.Config(samples_per_batch=4, sample_shape=[99], device=device))
pipeline.push(itertools.repeat(damacy.Sample(sys.argv[1], [(0, 99)])))
batch = pipeline.pop()
capsule = batch.__dlpack__()
"""


def test_interpreter_exits_cleanly_without_close(real_device, uri):
    finished = run_script(RUNNING, uri, real_device)
    assert (finished.returncode, finished.stderr) == (0, "")


def test_ctrl_c_ends_the_program_with_one_traceback(real_device, uri):
    script = RUNNING + "print(flush=True)\nwhile True: pipeline.pop()"
    command = [sys.executable, "-c", script, str(uri), str(real_device)]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    with subprocess.Popen(command, env=environment(), text=True, **pipes) as process:
        process.stdout.readline()
        process.send_signal(signal.SIGINT)
        errors = process.communicate()[1]
    assert errors.count("Traceback") == 1
    assert errors.endswith("KeyboardInterrupt\n")


def test_forked_child_gets_an_error(uri):
    script = RUNNING + (
        "import os\n"
        "if not os.fork():\n"
        "    try: pipeline.pop()\n"
        "    except damacy.ShutdownError as error: sys.exit(print(error))\n"
        "os.wait()\n"
        "print(pipeline.pop().info.batch_id)"
    )
    first, second = run_script(script, uri, "cpu").stdout.splitlines()
    assert ("forked" in first, second) == (True, "1")


def test_host_memory_is_flat(tmp_path):
    write(tmp_path, volume((256, 256)), (8, 8))
    script = """
        import itertools, sys, damacy, psutil
        config = damacy.Config(
            samples_per_batch=64, sample_shape=(9, 9), device="cpu", max_gpu_memory_bytes=8 << 20
        )
        boxes = ([(i % 241, i % 241 + 9), (i % 239, i % 239 + 9)] for i in itertools.count())
        with damacy.Pipeline(config) as pipeline:
            pipeline.push(damacy.Sample(sys.argv[1], box) for box in boxes)
            for count in 300, 900:
                for batch in pipeline.batches(count):
                    batch.release()
                print(psutil.Process().memory_info().rss)
    """
    early, late = map(int, run_script(script, tmp_path).stdout.split())
    assert late - early < 12 * MiB


@pytest.mark.parametrize("budget", [MiB, 5 * MiB + 1, 100 * MiB])
def test_budget_is_a_hard_cap(emulator, uri, budget):
    before = emulator.allocated_bytes
    with pipeline_for(EMULATED, [500], 32, max_gpu_memory_bytes=budget) as pipeline:
        pipeline.push([Sample(uri, [(0, 500)])] * 96)
        assert len(drain(EMULATED, pipeline)) == 96
        assert emulator.allocated_bytes - before <= pipeline.stats().gpu_bytes_committed <= budget
