import time
from types import SimpleNamespace

import numpy as np
import pytest
from pipeline_helpers import EMULATED, MiB, drain, pipeline_for, to_numpy, write
from training_data import loader_for

import damacy
from damacy.engine import pace
from damacy.engine.read_ahead import ReadAhead


@pytest.mark.parametrize(
    ("step", "next_is_ready", "pause"),
    [(1.0, True, 0.005), (0.016, True, 0.002), (0.004, True, None), (1.0, False, None)],
)
def test_stages_pause_only_after_a_long_step_that_they_kept_ahead_of(
    monkeypatch, step, next_is_ready, pause
):
    now, sleeps = [100.0], []
    clock = SimpleNamespace(monotonic=lambda: now[0], sleep=sleeps.append)
    monkeypatch.setattr(pace, "time", clock)
    stages = pace.Pace()
    stages.end_step(True)  # the first pop follows no step
    stages.pause_if_asked()
    stages.start_step()
    now[0] += step
    stages.end_step(next_is_ready)
    stages.pause_if_asked()
    now[0] += 0.01
    stages.pause_if_asked()
    assert sleeps == ([pytest.approx(pause)] if pause else [])


def during_a_step(monkeypatch, step, next_is_ready=True):
    """A Pace at the start of a step, after one of this length. Its clock stands still."""
    now = [100.0]
    monkeypatch.setattr(pace, "time", SimpleNamespace(monotonic=lambda: now[0]))
    stages = pace.Pace()
    stages.start_step()
    now[0] += step
    stages.end_step(next_is_ready)
    stages.start_step()
    return stages


@pytest.mark.parametrize(
    ("step", "was_ready", "ready", "wait"),
    [(0.1, True, 1, 0.075), (0.1, True, 0, None), (0.1, False, 1, None), (0.004, True, 1, None)],
)
def test_launch_waits_for_a_steps_end_only_with_a_batch_to_spare(
    monkeypatch, step, was_ready, ready, wait
):
    waits = []
    bell = SimpleNamespace(get=lambda timeout: waits.append(timeout))
    monkeypatch.setattr(pace, "SimpleQueue", lambda: bell)
    during_a_step(monkeypatch, step, was_ready).wait_until_late_in_step(lambda: ready)
    assert waits == ([pytest.approx(wait)] if wait else [])


@pytest.mark.parametrize("ending", ["pop", "close"])
def test_a_wait_for_a_steps_end_keeps_no_batch_and_no_close_waiting(
    emulator, tmp_path, monkeypatch, caplog, ending
):
    monkeypatch.setattr(pace, "_SHORTEST_STEP_S", 0)
    monkeypatch.setattr(pace, "_LATE_IN_STEP", 1e6)  # hours
    write(tmp_path, np.arange(200, dtype="u2"), (10,))
    with pipeline_for(EMULATED, [1], 1, max_gpu_memory_bytes=64 * MiB) as pipeline:
        pipeline.push(damacy.Sample(tmp_path, [(at, at + 1)]) for at in range(200))
        stages, seen = pipeline._reader.engine().pace, []
        while not stages._bell:
            seen.append(to_numpy(EMULATED, pipeline.pop()).item())
            time.sleep(0.03)
        if ending == "pop":
            seen += drain(EMULATED, pipeline).ravel().tolist()
            assert seen == list(range(200))
    assert not caplog.records


def test_a_loader_that_replaces_a_sample_does_not_wait_for_a_steps_end(
    emulator, tmp_path, monkeypatch
):
    monkeypatch.setattr(pace, "_SHORTEST_STEP_S", 0)
    monkeypatch.setattr(pace, "_LATE_IN_STEP", 1e6)
    write(tmp_path, np.arange(400, dtype="u2"), (4,))
    for chunk in range(30, 100, 10):
        (tmp_path / f"c/{chunk}").write_bytes(b"damaged")
    tiles = damacy.Tiles(tmp_path, (4,))
    with loader_for(tiles, 1, EMULATED, on_error="skip", pop_timeout_s=10) as loader:
        skipped = []
        for batch in loader:
            skipped += batch.skipped
            time.sleep(0.01)
    assert len(skipped) >= 7


@pytest.mark.parametrize("steps_are_long", [True, False])
def test_read_ahead_grows_behind_long_steps(emulator, tmp_path, monkeypatch, steps_are_long):
    monkeypatch.setattr(pace.Pace, "is_pausing", steps_are_long)
    monkeypatch.setattr(ReadAhead, "deepen", lambda self: None)  # as it would after a wait
    write(tmp_path, np.arange(200, dtype="u2"), (10,))
    with pipeline_for(EMULATED, [1], 1, max_gpu_memory_bytes=64 * MiB) as pipeline:
        pipeline.push(damacy.Sample(tmp_path, [(at, at + 1)]) for at in range(200))
        for batch in pipeline.batches(10):
            batch.release()
        slots, depth = pipeline._reader.slots, pipeline._reader.read_ahead.depth
        assert (depth >= slots.count * slots.batches_each) == steps_are_long
