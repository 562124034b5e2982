"""Ranks as real processes, which run the functions below for a test.

They are forked from one process that has done the imports, and so start in milliseconds.
"""

import contextlib
import logging
import multiprocessing
import os
import signal
import sys
import threading
import time
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import numpy as np
import psutil
from loopback_http import RangeServer
from pipeline_helpers import CPU, GPU, MiB, crops_of, drain, pipeline_for

import damacy
from damacy.agent.group.node import meeting
from damacy.plugins.cluster import handles

CHUNK = 64, 64
# A test that waits for a deadline shortens it. The others must not meet one on a busy machine.
PATIENT = {"join_timeout_s": 60, "peer_timeout_s": 20, "lease_s": 60}
_REPLY_TIMEOUT_S = 200

_context = multiprocessing.get_context("forkserver")
_context.set_forkserver_preload(["preloaded"])
here = SimpleNamespace(pipeline=None, device=CPU, logged=[])  # in a rank


class Rank:
    def __init__(self, **variables):
        self._pipe, theirs = _context.Pipe()
        self.process = _context.Process(target=_serve, args=(theirs, os.environ | variables))
        with mock.patch.dict(os.environ, PYTHONPATH=os.pathsep.join(sys.path)):
            self.process.start()
        self.pid = self.process.pid
        theirs.close()

    def start(self, function, *arguments, **keywords):
        self._pipe.send((function, arguments, keywords))
        return self

    def result(self):
        assert self._pipe.poll(_REPLY_TIMEOUT_S), "the rank hangs"
        result = self._pipe.recv()
        if isinstance(result, BaseException):
            raise result
        return result

    def __call__(self, function, *arguments, **keywords):
        return self.start(function, *arguments, **keywords).result()

    @contextlib.contextmanager
    def frozen(self):
        os.kill(self.pid, signal.SIGSTOP)
        eventually(lambda: psutil.Process(self.pid).status() == psutil.STATUS_STOPPED)
        try:
            yield
        finally:
            os.kill(self.pid, signal.SIGCONT)

    def kill(self):
        self.process.kill()
        self.process.join()


def on_all(ranks, function, *arguments, **keywords):
    return [each.result() for each in [r.start(function, *arguments, **keywords) for r in ranks]]


def eventually(condition, timeout_s=60):
    deadline = time.monotonic() + timeout_s
    while not (result := condition()):
        assert time.monotonic() < deadline, "it did not come true"
        time.sleep(0.02)
    return result


def tiles(shape, side=CHUNK[0]):
    """A box for each chunk."""
    ys, xs = (range(0, length, side) for length in shape)
    return [[(y, y + side), (x, x + side)] for y in ys for x in xs]


def _serve(pipe, variables):
    os.environ.clear()
    os.environ.update(variables)
    # Each is a node by itself, unless it has the NODE of another. "" is this process's.
    address_of, node = meeting.address_of, variables.get("NODE", str(os.getpid()))
    meeting.address_of = lambda settings: address_of(settings) + node
    handler = logging.Handler()
    handler.emit = lambda record: here.logged.append(record.getMessage())
    logging.getLogger("damacy").addHandler(handler)
    with contextlib.suppress(EOFError):
        while True:
            function, arguments, keywords = pipe.recv()
            try:
                pipe.send(function(*arguments, **keywords))
            except Exception as error:
                pipe.send(error)


def join(name, rank, world_size, cache=4 * MiB, config=None, gpu=False, shape=CHUNK, **settings):
    group = damacy.RankGroup(name, rank, world_size, **PATIENT | settings)
    fields = {"dtype": "uint16", "drop_last": False, "pop_timeout_s": 120} | (config or {})
    here.device = GPU if gpu else CPU
    here.pipeline = pipeline_for(
        here.device, shape, 8, group=group, host_cache_bytes=cache, **fields
    )


def leave():
    here.pipeline.close()


def read(uri, values, boxes=None):
    """Checks every voxel. Returns the stats of this read."""
    boxes = boxes or tiles(values.shape)
    here.pipeline.stats_reset()
    here.pipeline.push(damacy.Sample(uri, box) for box in boxes)
    assert np.array_equal(drain(here.device, here.pipeline), crops_of(values, boxes))
    return here.pipeline.stats()


def session():
    return handles.open_handles()[0].session()


def peers():
    return session().peers


def members():
    """Those that this rank would ask now."""
    view, down = peers().membership.view, peers().exchange.down
    return {member.rank: member.pid for agent, member in view.members.items() if agent not in down}


def logged():
    return "\n".join(here.logged)


def push_without_taking(uri, values):
    here.pipeline.push(damacy.Sample(uri, box) for box in tiles(values.shape))


@contextlib.contextmanager
def gated_server(folder):
    """Gives a server that holds chunks back, an event that one was asked for, and the gate."""
    asked, gate = threading.Event(), threading.Event()

    def hold_back(request, reply):
        if request.method == "GET" and "/c/" in request.path and len(reply.body) > 1000:
            asked.set()
            gate.wait(60)

    with RangeServer(Path(folder), hold_back) as server:
        yield server, asked, gate
