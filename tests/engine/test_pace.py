import itertools
import threading
import time
from types import SimpleNamespace

import numpy as np
import pytest
from pipeline_helpers import CPU, EMULATED, MiB, camera, drain, pipeline_for, to_numpy, write
from training_data import loader_for

import damacy
from damacy.devices.cuda import driver, run
from damacy.devices.cuda.zstd import ZstdDecoder
from damacy.devices.dlpack import LEGACY_STREAM
from damacy.engine import pace
from damacy.engine.read_ahead import ReadAhead


@pytest.mark.parametrize(
    ("step", "next_is_ready", "pause"),
    [(1.0, True, 0.008), (0.015, True, 0.005), (0.004, True, None), (1.0, False, None)],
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


@pytest.mark.parametrize(
    ("step", "elapsed", "ready", "wait"),
    [
        (0.1, 0.01, 3, 0.065),
        (0.1, 0.08, 3, 0.095),  # this step's end is taken
        (0.1, 0.08, 2, None),
        (0.1, 0.2, 3, None),  # the loop has stopped
        (0.004, 0.001, 3, None),
    ],
)
def test_a_decoder_waits_for_one_more_steps_end_only_with_batches_to_spare(
    monkeypatch, step, elapsed, ready, wait
):
    stages, now, waits = during_a_step(monkeypatch, step), [100 + step + elapsed], []

    def get(timeout):
        waits.append(timeout)
        now[0] += timeout + 1e-9

    monkeypatch.setattr(pace, "time", SimpleNamespace(monotonic=lambda: now[0]))
    monkeypatch.setattr(pace, "SimpleQueue", lambda: SimpleNamespace(get=get))
    assert stages.wait_until_late_in_next_step(lambda: ready) == bool(wait)
    assert waits == ([pytest.approx(wait)] if wait else [])


@pytest.mark.parametrize(
    ("steps", "is_woken"), [([True], False), ([False], True), ([True, True], True)]
)
def test_that_wait_lasts_through_one_steps_end_unless_no_batch_is_ready(
    monkeypatch, steps, is_woken
):
    stages, now, rings = during_a_step(monkeypatch, 0.1), [100.18], []

    def get(timeout):
        monkeypatch.setattr(bell, "get", lambda timeout: None)
        for next_is_ready in steps:
            now[0] += 0.02
            stages.end_step(next_is_ready)
            stages.start_step()

    bell = SimpleNamespace(get=get, put=rings.append)
    monkeypatch.setattr(pace, "time", SimpleNamespace(monotonic=lambda: now[0]))
    monkeypatch.setattr(pace, "SimpleQueue", lambda: bell)
    assert stages.wait_until_late_in_next_step(lambda: 3) == steps[-1]
    assert bool(rings) == is_woken


@pytest.mark.parametrize("program", ["plain", "names events", "debug_sync"])
def test_zstd_is_executed_in_parts_at_the_ends_of_steps(device, tmp_path, monkeypatch, program):
    if device is CPU:
        pytest.skip("it has no idle times")
    has_time, calls = itertools.cycle([True, True, False]), []
    launch, wait = ZstdDecoder.launch, run.wait_for_streams

    def noted(decoder, each, stream):
        calls.extend(each.words[-1:] * (each.kernel == "zstd_execute"))
        launch(decoder, each, stream)

    monkeypatch.setattr(ZstdDecoder, "launch", noted)
    monkeypatch.setattr(run, "wait_for_streams", lambda *a: calls.append(a[1]) or wait(*a))
    monkeypatch.setattr("damacy.devices.cuda.zstd.decoder._PART_BYTES", 1000)
    monkeypatch.setattr(pace.Pace, "follows_long_step", True)
    monkeypatch.setattr(pace.Pace, "wait_until_late_in_next_step", lambda *_: next(has_time))
    values = write(tmp_path, camera((200, 1280)), (1, 128))
    settings = {"dtype": "u16", "max_chunks_per_wave": 10, "debug_sync": program == "debug_sync"}
    with pipeline_for(device, (1, 1280), **settings) as pipeline:
        pipeline.push(damacy.Sample(tmp_path, [(y, y + 1), (0, 1280)]) for y in range(200))
        for row, batch in zip(values, pipeline, strict=True):
            batch.__dlpack__()
            np.testing.assert_array_equal(to_numpy(device, batch).ravel(), row)
            batch.release(SimpleNamespace(cuda_stream=1) if program == "names events" else None)
    if program == "plain":  # two parts that are held, and the rest
        held = [LEGACY_STREAM]
        assert calls[calls.index(held) :][:5] == [held, 0, held, 4, 8]
    else:
        assert calls and not any(calls)


def test_waits_for_steps_do_not_count_as_decoding(emulator, tmp_path, monkeypatch):
    now, record = [0.0], driver.Stream.record

    def stamped(stream):
        event = record(stream)
        event.at = now[0]
        return event

    def wait_a_second(*arguments):
        now[0] += 1
        return True

    monkeypatch.setattr(driver.Stream, "record", stamped)
    monkeypatch.setattr(driver.Event, "seconds_since", lambda end, start: end.at - start.at)
    monkeypatch.setattr(pace.Pace, "follows_long_step", True)
    monkeypatch.setattr(pace.Pace, "wait_until_late_in_next_step", wait_a_second)
    write(tmp_path, np.arange(2000, dtype="u2"), (10,))
    with pipeline_for(EMULATED, [10], 1, max_chunks_per_wave=1) as pipeline:
        pipeline.push(damacy.Sample(tmp_path, [(at, at + 10)]) for at in range(0, 2000, 10))
        for batch in pipeline:
            batch.__dlpack__()
        stats = pipeline.stats()
    assert now[0] and stats.decode.count and not stats.decode.ms


@pytest.mark.parametrize("ending", ["pop", "close"])
def test_a_decoders_wait_keeps_no_batch_and_no_close_waiting(
    emulator, tmp_path, monkeypatch, caplog, ending
):
    is_waiting = threading.Event()

    def wait_for_hours(stages, count_ready):
        if is_waiting.is_set() or count_ready() < 2:
            return False
        stages._late_at, stages._awaits_next_step = time.monotonic(), True
        is_waiting.set()
        stages._sleep_past_late(1e4)
        return False

    monkeypatch.setattr(pace.Pace, "follows_long_step", True)
    monkeypatch.setattr(pace.Pace, "wait_until_late_in_next_step", wait_for_hours)
    write(tmp_path, np.arange(200, dtype="u2"), (1,))
    with pipeline_for(EMULATED, [1], 1, max_chunks_per_wave=1) as pipeline:
        pipeline.push(damacy.Sample(tmp_path, [(at, at + 1)]) for at in range(200))
        seen = []
        while not is_waiting.wait(0.03):
            with pipeline.pop() as batch:
                batch.__dlpack__()
                seen.append(to_numpy(EMULATED, batch).item())
        if ending == "pop":
            assert seen + drain(EMULATED, pipeline).ravel().tolist() == list(range(200))
    assert not caplog.records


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
