"""Python swallows a Ctrl-C that meets a finalizer's code, so dropping a batch must run none."""

import ctypes
import os
import signal
import sys
from functools import partial
from operator import call

import numpy as np
import pytest
import torch
from pipeline_helpers import CPU, EMULATED, MiB, pipeline_for, run_script, volume, write

import damacy
from damacy.devices.finalizers import when_gone

BOX = [(0, 5), (0, 7)]


class Owner:
    pass


@pytest.fixture
def uri(tmp_path):
    write(tmp_path, volume(), (8, 16))
    return tmp_path


def code_run_by(action):
    """The files whose functions this thread enters."""
    files = set()
    sys.setprofile(lambda frame, event, _: event == "call" and files.add(frame.f_code.co_filename))
    try:
        action()
    finally:
        sys.setprofile(None)
    return files


@pytest.mark.parametrize("early", [False, True])
def test_steps_run_once_and_in_order(early):
    owner, done = Owner(), []
    run_now = when_gone(owner, partial(done.append, 1), partial(done.append, 2))
    if early:
        run_now()
    assert done == ([1, 2] if early else [])
    del owner
    assert done == [1, 2]
    run_now()
    assert done == [1, 2]


def test_no_finalizer_runs_in_a_forked_child_or_at_exit():
    script = """
        import os, functools, damacy.devices.finalizers
        class Owner: pass
        owners = [Owner(), Owner()]
        for owner, text in zip(owners, [b"dropped ", b"left "]):
            damacy.devices.finalizers.when_gone(owner, functools.partial(os.write, 1, text))
        if child := os.fork():
            os.waitpid(child, 0)
        del owners[0]
    """
    assert run_script(script).stdout == "dropped "


@pytest.mark.parametrize("closed", [False, True])
def test_dropping_a_batch_runs_no_code_of_ours(device, uri, closed):
    with pipeline_for(device, (5, 7)) as pipeline:
        pipeline.push([damacy.Sample(uri, BOX)])
        held = [pipeline.pop()]
        held.append(held[0].__dlpack__())
        if closed:
            pipeline.close()
        files = code_run_by(held.clear)
    assert [name for name in files if device is not EMULATED or "emulator" not in name] == []


@pytest.mark.parametrize("consume", [np.from_dlpack, torch.from_dlpack])
def test_ctrl_c_while_a_tensor_is_dropped_arrives_and_frees_the_slot(uri, consume):
    # Unlike os.kill, this leaves the handler to the next Python code.
    interrupt = partial(ctypes.PyDLL(None)["raise"], int(signal.SIGINT))
    settings = {"max_gpu_memory_bytes": MiB // 4 + 1024, "pop_timeout_s": 20}  # two slots
    with pipeline_for(CPU, (5, 7), **settings) as pipeline:
        pipeline.push([damacy.Sample(uri, BOX)] * 5)
        for _ in range(5):
            held = [consume(pipeline.pop())]
            with pytest.raises(KeyboardInterrupt):
                list(map(call, [interrupt, held.clear]))
                os.getpid()
            assert not held
