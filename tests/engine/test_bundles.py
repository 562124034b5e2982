"""Small batches share a trip through the engine when many are in flight."""

import numpy as np
import pytest
from pipeline_helpers import (
    CPU,
    crops_of,
    eventually,
    pipeline_for,
    random_boxes,
    to_numpy,
    volume,
    write,
)

import damacy

SHAPE, BATCH, BATCHES = (5, 7), 3, 60


@pytest.fixture
def arrays(tmp_path):
    return {
        str(tmp_path / name): write(tmp_path / name, volume(seed=seed), (8, 16))
        for seed, name in enumerate("abcde")
    }


def draw(arrays, count):
    rng = np.random.default_rng(0)
    uris = rng.choice(list(arrays), count).tolist()
    samples = list(map(damacy.Sample, uris, random_boxes(rng, (32, 48), count, SHAPE)))
    return samples, np.concatenate([crops_of(arrays[s.uri], [s.aabb]) for s in samples])


def warm_pipeline(device, arrays, **fields):
    """Its first plan tells it how small the batches are."""
    pipeline = pipeline_for(device, SHAPE, BATCH, lookahead_samples=BATCH * BATCHES, **fields)
    pipeline.push(draw(arrays, BATCH)[0])
    pipeline.pop().release()
    pipeline.stats_reset()
    return pipeline


@pytest.mark.parametrize("cache", [{}, {"host_cache_bytes": 1 << 20}, {"gpu_cache_bytes": 1 << 16}])
def test_bundled_batches_are_right_and_in_order(device, arrays, cache):
    samples, expected = draw(arrays, BATCH * BATCHES + 1)
    with warm_pipeline(device, arrays, drop_last=False, **cache) as pipeline:
        pipeline.push(samples)
        got = [(batch.info.batch_id, to_numpy(device, batch)) for batch in pipeline]
        assert pipeline.stats().plan.count < BATCHES / 2
    assert [number for number, _ in got] == list(range(1, BATCHES + 2))
    np.testing.assert_array_equal(np.concatenate([voxels for _, voxels in got]), expected)


def test_a_slow_loop_gets_full_bundles(device, arrays):
    samples, expected = draw(arrays, BATCH * BATCHES * 3)
    with pipeline_for(device, SHAPE, BATCH) as pipeline:
        pipeline.push(samples)
        got, engine = [], pipeline._reader.engine()
        for batch in pipeline:
            got.append(to_numpy(device, batch))
            eventually(lambda: not engine._bundler._started or engine.slots.are_all_out)
        assert pipeline.stats().plan.count < 3 * BATCHES / 5
    np.testing.assert_array_equal(np.concatenate(got), expected)


def test_an_epoch_s_last_bundle_does_not_wait_to_fill(tmp_path):
    write(tmp_path, volume((64, 64)), (32, 32))
    crops = damacy.RandomCrops(tmp_path, (4, 4), 4 * 30)
    with damacy.Loader(crops, 4, device="cpu", output="numpy", lookahead_samples=400) as loader:
        batches = iter(loader)
        next(batches)
        bundler = loader._reader.engine()._bundler
        eventually(lambda: bundler.size > 1)
        next(batches)
        assert not bundler.holds_any
        assert len(list(batches)) == 28


def test_a_held_batch_outlasts_the_rest_of_its_bundle(device, arrays):
    samples, expected = draw(arrays, BATCH * BATCHES * 3)
    with warm_pipeline(device, arrays) as pipeline:
        pipeline.push(samples)
        held = {n: batch for n, batch in enumerate(pipeline) if n in (10, 19, 28, 37)}
        for n, batch in held.items():
            np.testing.assert_array_equal(to_numpy(device, batch), expected[BATCH * n :][:BATCH])


@pytest.mark.parametrize("bad", [20, 27, 30])
@pytest.mark.parametrize("fault", [damacy.NotFound, damacy.DecodeError])
def test_every_batch_before_a_bad_one_is_delivered(safe_device, arrays, tmp_path, bad, fault):
    samples, expected = draw(arrays, BATCH * BATCHES)
    samples[BATCH * bad + 1] = damacy.Sample(tmp_path / "bad", [(0, 5), (0, 7)])
    if fault is damacy.DecodeError:
        write(tmp_path / "bad", volume(), (8, 16))
        (tmp_path / "bad/c/0/0").write_bytes(b"not zstd")
    with warm_pipeline(safe_device, arrays) as pipeline:
        pipeline.push(samples)
        got = [to_numpy(safe_device, batch) for batch in pipeline.batches(bad)]
        with pytest.raises(fault, match="bad") as caught:
            pipeline.pop()
    np.testing.assert_array_equal(np.concatenate(got), expected[: BATCH * bad])
    assert caught.value.record["batch"]["crops"] == BATCH


@pytest.mark.parametrize("bad", [None, 0, 2])
def test_batches_submitted_before_the_first_plan_are_bundled_too(arrays, tmp_path, bad):
    samples, expected = draw(arrays, BATCH * BATCHES)
    if bad is not None:
        samples[BATCH * bad] = damacy.Sample(tmp_path / "bad", [(0, 5), (0, 7)])
    latency = damacy.LatencyModel(baseline_ns=50_000_000)
    settings = {"lookahead_samples": len(samples), "metadata_latency": latency}
    with pipeline_for(CPU, SHAPE, BATCH, **settings) as pipeline:
        pipeline.push(samples)
        for number, batch in enumerate(pipeline.batches(BATCHES if bad is None else bad)):
            np.testing.assert_array_equal(to_numpy(CPU, batch), expected[BATCH * number :][:BATCH])
        if bad is None:
            assert pipeline.stats().plan.count < BATCHES / 2
        else:
            with pytest.raises(damacy.NotFound):
                pipeline.pop()
