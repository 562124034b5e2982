"""The threads that fill the cores give way to a GPU's stages, and to the program."""

import os
import threading

import numpy as np
import pytest
from format_helpers import GZIP, LITTLE, ZSTD
from pipeline_helpers import CPU, EMULATED, camera, drain, eventually, pipeline_for, write

import damacy
from damacy.agent.workers import give_way, start_thread


def niceness_of(thread):
    return os.getpriority(os.PRIO_PROCESS, thread.native_id)


def nicer_by(steps):
    return min(niceness_of(threading.main_thread()) + steps, 19)


@pytest.mark.parametrize(("device", "steps"), [(CPU, 0), (EMULATED, 10)], ids=["cpu", "gpu"])
def test_readers_and_host_decoders_are_nicer_beside_a_gpu(emulator, tmp_path, device, steps):
    values = write(tmp_path, camera((8, 64)), (4, 64), [LITTLE, GZIP, ZSTD])  # for the host stage
    before, plain = set(threading.enumerate()), nicer_by(0)
    with pipeline_for(device, values.shape, 1, dtype="u16") as pipeline:
        pipeline.push([damacy.Sample(tmp_path, [(0, n) for n in values.shape])])
        assert np.array_equal(drain(device, pipeline)[0], values)
        ours = {each.name.split("-")[1]: each for each in set(threading.enumerate()) - before}
        wanted = {"io": nicer_by(steps), "host_decode": nicer_by(steps)}
        wanted |= dict.fromkeys(["plan", "fetch", "prepare", "launch", "finish"], plain)
        eventually(lambda: {name: niceness_of(ours[name]) for name in wanted} == wanted)
    assert nicer_by(0) == plain


def test_a_thread_that_a_nicer_one_starts_is_no_nicer_than_that():
    found = []

    def run(depth):
        give_way(3)
        found.append(niceness_of(threading.current_thread()))
        if depth:
            start_thread("nicer", lambda: run(depth - 1), frozenset()).join()

    start_thread("nicer", lambda: run(1), frozenset()).join()
    assert found == [nicer_by(3)] * 2
