"""During a long step, another thread does what would else lie between two steps."""

import gc
import itertools
import pickle
import threading
import weakref

import numpy as np
import pytest
from pipeline_helpers import EMULATED, eventually
from training_data import loader_for, numbered, places

from damacy import RandomCrops, Sample
from damacy.engine.pace import Pace
from damacy.training.fields.layout import BatchLayout
from damacy.training.iteration import Iteration


@pytest.fixture(scope="module")
def stored(tmp_path_factory):
    return numbered(tmp_path_factory.mktemp("ahead"), (300, 8), chunks=(50, 8))


@pytest.fixture
def stepping(monkeypatch):
    """Wraps a pass, so that each step is long, and ends when the work ahead has."""
    done, work = threading.Semaphore(0), Iteration.work_ahead

    def work_ahead(self):
        with self.lock:
            eventually(lambda: self.reader.has_result or not self.reader.in_flight)
            work(self)
        done.release()

    def batches(loader):
        for batch in loader:
            assert done.acquire(timeout=60)
            yield batch

    monkeypatch.setattr(Pace, "is_pausing", True)
    monkeypatch.setattr(Iteration, "work_ahead", work_ahead)
    return batches


def note_threads(monkeypatch, owner, name):
    threads, real = [], getattr(owner, name)

    def noted(*arguments):
        threads.append(threading.current_thread().name)
        return real(*arguments)

    monkeypatch.setattr(owner, name, noted)
    return threads


@pytest.mark.parametrize("keeps_them", [False, True])
def test_requests_and_tensors_are_made_during_the_step(
    device, stored, stepping, monkeypatch, keeps_them
):
    torch = pytest.importorskip("torch")
    output = "numpy" if device is EMULATED else "torch"
    crops = RandomCrops(stored[0], (2, 2), n=398)
    requests = note_threads(monkeypatch, BatchLayout, "request")
    batches = note_threads(monkeypatch, Iteration, "_empty_batch")
    kept = []
    with loader_for(crops, device=device, output=output) as loader:
        for batch in stepping(loader):
            (voxels,) = batch.values()
            kept.append((batch.origin, voxels if keeps_them else voxels + 0))
    for origins, voxels in kept:
        expected = [stored[1][y : y + 2, x : x + 2] for y, x in origins]
        np.testing.assert_array_equal(torch.as_tensor(voxels).cpu(), expected)
    assert batches[1:] == ["damacy-ahead"] * 99
    assert requests.count("damacy-ahead") > 75


def test_the_users_iterable_is_pulled_on_the_users_thread(stored, stepping):
    threads = set()

    def samples():
        for row in range(100):
            threads.add(threading.current_thread())
            yield Sample(stored[0], [(row, row + 1), (0, 2)])

    with loader_for(samples(), sources=stored[0]) as loader:
        assert [y for _, _, y, _ in places(stepping(loader))] == list(range(100))
    assert threads == {threading.current_thread()}


def test_the_work_of_an_ended_pass_reaches_no_later_one(stored, monkeypatch):
    jobs, crops = [], RandomCrops(stored[0], (2, 2), n=400)
    monkeypatch.setattr(Pace, "is_pausing", True)
    monkeypatch.setattr("damacy.engine.engine.Engine.during_step", lambda _, job: jobs.append(job))
    with loader_for(crops) as loader:
        ended = iter(loader)
        next(ended)
        for batch in itertools.islice(loader, 50):
            jobs[0]()()
            (voxels,) = batch.values()
            np.testing.assert_array_equal(voxels[:, 0, 0], stored[1][*batch.origin.T])


def test_the_thread_keeps_no_dropped_loader_open(stored, stepping):
    loader = loader_for(RandomCrops(stored[0], (2, 2), n=400))
    assert len(list(itertools.islice(stepping(loader), 3))) == 3
    reader = weakref.ref(loader._reader)
    del loader
    eventually(lambda: gc.collect() >= 0 and reader() is None)


def test_a_copy_that_is_made_during_a_request_reads_the_right_source(stored, tmp_path):
    other = numbered(tmp_path, (300, 8), chunks=(50, 8))[0]
    crops = RandomCrops([stored[0], other], (1, 8), 8)
    with loader_for(crops, 8) as loader:
        (wanted,) = loader
        loader.set_epoch(0)
        loader._layout._local[:] = 0  # as while another thread numbers a batch's arrays
        with pickle.loads(pickle.dumps(loader)) as copy:
            (got,) = copy
    np.testing.assert_array_equal(got["image"], wanted["image"])
