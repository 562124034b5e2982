"""Idle cores decode in the GPU's place, but only behind a training step that they keep up with."""

from types import SimpleNamespace

import numpy as np
import pytest
from format_helpers import GZIP, LITTLE, ZSTD, assert_same_bits
from pipeline_helpers import (
    CPU,
    MiB,
    blosc,
    camera,
    crops_of,
    drain,
    pipeline_for,
    random_boxes,
    write,
)

import damacy
from damacy.engine.spare_cores import SpareCores, spare_core_count

STEP_S = 0.01
GB = 10**9


def after_steps(count=8, seconds=STEP_S, cores=8):
    spare = SpareCores(cores)
    for _ in range(count):
        spare.note_step(seconds, is_ahead=True)
    return spare


def share_taken(spare, nbytes, batches=1):
    return sum(spare.take(int(nbytes), batches) for _ in range(100)) / 100


@pytest.mark.parametrize(
    ("core_seconds", "batches", "share"),
    [(0.05, 1, 1), (0.144, 1, 0.5), (0.144, 2, 1), (0.3, 1, 0), (0.001, 1, 0)],
)
def test_cores_take_as_many_requests_as_the_steps_leave_time_for(core_seconds, batches, share):
    taken = share_taken(after_steps(), core_seconds * GB, batches)
    assert taken == pytest.approx(share, abs=0.02)


@pytest.mark.parametrize("steps", [{"count": 7}, {"seconds": 0.001}, {"cores": 0}], ids=str)
def test_nothing_is_taken_without_cores_or_a_run_of_training_steps(steps):
    assert not share_taken(after_steps(**steps), 5 * MiB)


def test_one_long_pause_earns_nothing():
    spare = after_steps()
    spare.note_step(60, is_ahead=True)
    assert not share_taken(spare, GB)


@pytest.mark.parametrize(("new_pass", "share"), [(False, 0.6), (True, 1)])
def test_a_wait_lowers_the_share_unless_a_pass_has_just_begun(new_pass, share):
    spare = after_steps()
    assert spare.take(int(0.06 * GB), 1)
    if new_pass:
        spare.restart()
    spare.note_step(STEP_S, is_ahead=False)
    assert not share_taken(spare, 0.06 * GB)
    for _ in range(8):
        spare.note_step(STEP_S, is_ahead=True)
    assert share_taken(spare, 0.06 * GB) == pytest.approx(share, abs=0.02)


@pytest.mark.parametrize(("cpu_seconds", "recovers"), [(1, True), (9, False)])
def test_crowded_cores_are_left_alone_for_a_while_and_slow_codecs_for_good(cpu_seconds, recovers):
    spare = after_steps()
    for _ in range(20):
        spare.note_job(GB, max(3, cpu_seconds), cpu_seconds)
    shares = [share_taken(spare, 0.06 * GB) for _ in range(10)]
    assert not shares[0]
    assert bool(shares[-1]) == recovers


@pytest.mark.parametrize(
    ("fields", "kind", "count"),
    [
        ({}, {}, 0),
        ({"spare_cores": 3}, {}, 3),
        ({"spare_cores": 3}, {"label": "cpu"}, 0),
        ({"spare_cores": 3}, {"direct": True}, 0),
        ({"spare_cores": 3}, {"gpu_cache": True}, 0),
    ],
    ids=str,
)
def test_cores_are_spare_only_if_asked_for_and_of_use(fields, kind, count):
    device = {"label": 0, "direct": None, "gpu_cache": None} | kind
    config = damacy.Config(samples_per_batch=1, sample_shape=(1,), **fields)
    assert spare_core_count(config, SimpleNamespace(**device)) == count


@pytest.mark.parametrize(
    "codecs",
    [[ZSTD], [GZIP], [blosc("lz4", blocksize=4096)], []],
    ids=["zstd", "gzip", "blosc", ""],
)
def test_batches_are_right_when_cores_and_gpu_take_turns(device, monkeypatch, tmp_path, codecs):
    if device is CPU:
        pytest.skip("the host decodes all")
    turns = iter(np.random.default_rng(0).permutation(64) % 2)
    monkeypatch.setattr(SpareCores, "step_seconds", STEP_S)
    monkeypatch.setattr(SpareCores, "take", lambda self, nbytes, batches: nbytes and next(turns))
    values = write(tmp_path, camera((200, 300)), (64, 64), [LITTLE, *codecs], box=np.s_[:, :256])
    boxes = random_boxes(np.random.default_rng(0), values.shape, 64, (50, 70))
    with pipeline_for(device, (50, 70), 1, dtype=values.dtype, spare_cores=2) as pipeline:
        pipeline.push(damacy.Sample(tmp_path, box) for box in boxes)
        assert_same_bits(drain(device, pipeline), crops_of(values, boxes))
        stats = pipeline.stats()
    assert stats.chunks_host_decoded < stats.chunks_to_load
    assert bool(stats.chunks_host_decoded) == bool(codecs)
