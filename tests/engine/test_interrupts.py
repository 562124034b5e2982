"""Ctrl-C, or another signal's handler, while a batch is half submitted, and the program goes on."""

import numpy as np
import pytest
from pipeline_helpers import CPU, MiB, crops_of, pipeline_for, volume, write

import damacy
from damacy.engine.intake import Intake


@pytest.fixture(params=[KeyboardInterrupt, TimeoutError])
def interruption(request, monkeypatch):
    """It hits the third start."""
    kind = request.param

    def start(intake, request):
        if next(starts, 0) == 3:
            raise kind
        real_start(intake, request)

    real_start, starts = Intake.start, iter([1, 2, 3])
    monkeypatch.setattr(Intake, "start", start)
    return kind


def test_interrupted_pipeline_stops(tmp_path, interruption):
    write(tmp_path, volume(), (8, 16))
    with pipeline_for(CPU, (5, 7)) as pipeline:
        with pytest.raises(interruption):
            pipeline.push([damacy.Sample(tmp_path, np.s_[:5, :7])] * 9)
        with pytest.raises(damacy.ShutdownError, match="interrupted"):
            list(pipeline)


def test_interrupted_loader_is_right_in_its_next_pass(tmp_path, interruption):
    values = write(tmp_path, volume(), (8, 16))
    crops = damacy.RandomCrops([str(tmp_path)], (5, 7), 20)
    settings = {"device": "cpu", "output": "numpy", "max_gpu_memory_bytes": 32 * MiB}
    with damacy.Loader(crops, 2, pop_timeout_s=10, **settings) as loader:
        with pytest.raises(interruption):
            list(loader)
        batches = list(loader)
    assert len(batches) == 10
    for batch in batches:
        (voxels,) = batch.values()
        boxes = [[(y, y + 5), (x, x + 7)] for y, x in batch.origin]
        np.testing.assert_array_equal(voxels, crops_of(values, boxes))


def test_a_panic_in_a_stage_reaches_the_reader(tmp_path, monkeypatch):
    class Panic(BaseException):
        pass

    def panic(*arguments):
        raise Panic("in native code")

    monkeypatch.setattr("damacy.engine.planner.Planner.plan", panic)
    with pipeline_for(CPU, (5, 7)) as pipeline:
        pipeline.push([damacy.Sample(tmp_path, np.s_[:5, :7])])
        with pytest.raises(damacy.DamacyError, match="Panic: in native code"):
            pipeline.pop()
