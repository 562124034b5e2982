from pipeline_helpers import CPU, drain, pipeline_for, volume, write

import damacy


def test_stats_count_the_work_and_reset_keeps_the_caches_counts(device, tmp_path):
    write(tmp_path, volume(), (16, 16), shards=(32, 48))
    with pipeline_for(device, (20, 16), 2) as pipeline:
        for _ in range(3):
            pipeline.push([damacy.Sample(tmp_path, [(0, 20), (0, 16)])] * 2)
            drain(device, pipeline)
        stats = pipeline.stats()
        assert (stats.batches_emitted, stats.chunks_planned, stats.chunks_to_load) == (3, 12, 6)
        assert (stats.array_meta_misses, stats.shard_index_misses) == (1, 1)
        assert (stats.array_meta_hits, stats.shard_index_hits) == (2, 2)
        assert stats.assemble.output_bytes == 6 * 20 * 16 * 4
        assert stats.decode.output_bytes == 6 * 16 * 16 * 2
        assert 0 < stats.plan.best_ms <= stats.plan.ms
        pipeline.stats_reset()
        after = pipeline.stats()
    assert (after.batches_emitted, after.io) == (0, damacy.Metric("io"))
    assert (after.array_meta_hits, after.gpu_bytes_committed) == (2, stats.gpu_bytes_committed)


def test_metadata_is_fetched_concurrently_up_to_the_limit(tmp_path):
    write(tmp_path, volume((16, 8)), (1, 8), shards=(1, 8))
    latency = damacy.LatencyModel(baseline_ns=30_000_000)
    settings = {"metadata_latency": latency, "metadata_io_concurrency": 4}
    with pipeline_for(CPU, (16, 8), **settings) as pipeline:
        pipeline.push([damacy.Sample(tmp_path, [(0, 16), (0, 8)])])
        pipeline.pop()
        stats = pipeline.stats()
    assert 1 < stats.metadata_latency_max_active <= 4
    assert stats.metadata_latency_total_sleep_ns == 17 * 30_000_000


def test_tiny_caches_only_cost_misses(tmp_path):
    values = write(tmp_path, volume((16, 8)), (1, 8), shards=(2, 8))
    with pipeline_for(CPU, (16, 8), n_shard_index_cache=1, dtype="u16") as pipeline:
        for _ in range(2):
            pipeline.push([damacy.Sample(tmp_path, [(0, 16), (0, 8)])])
            assert (drain(CPU, pipeline) == values).all()
        assert pipeline.stats().shard_index_misses == 15
