"""`print(stats)` names what really holds the loop up. Each test makes one thing slow, by far."""

import dataclasses
import itertools
import time

import numpy as np
import pytest
from format_helpers import LITTLE, codec
from pipeline_helpers import CPU, MiB, pipeline_for, volume, write
from storage.loopback_http import FaultProxy, RangeServer

import damacy

BOX = [(0, 16), (0, 16)]
DELAY_S = 0.04


def conclusion(stats):
    return " ".join(str(stats).partition("Bottleneck: ")[2].split())


def after_running(pipeline, samples, batches=8, step=lambda batch: None):
    """The conclusion, without the start-up."""
    with pipeline:
        pipeline.push(samples)
        for _ in "warm-up", "timed":
            pipeline.stats_reset()
            for batch in pipeline.batches(batches):
                with batch:
                    step(batch)
        return conclusion(pipeline.stats())


@pytest.fixture(scope="module")
def uri(tmp_path_factory):
    write(root := tmp_path_factory.mktemp("array"), volume((16, 16)), (16, 16))
    return root


def endless(uri, box=BOX):
    return itertools.repeat(damacy.Sample(uri, box))


def test_a_slow_loop(uri):
    found = after_running(
        pipeline_for(CPU, (16, 16)), endless(uri), 3, lambda batch: time.sleep(4 * DELAY_S)
    )
    assert found.startswith("your loop")


def test_a_slow_iterable(uri):
    samples = (time.sleep(DELAY_S) or each for each in endless(uri))
    assert after_running(pipeline_for(CPU, (16, 16)), samples, 4).startswith("samples")


def test_slow_metadata(tmp_path):
    write(tmp_path, volume((64, 4)), (1, 4), shards=(1, 4))
    latency = damacy.LatencyModel(baseline_ns=int(DELAY_S * 1e9))
    pipeline = pipeline_for(CPU, (1, 4), metadata_latency=latency, metadata_io_concurrency=1)
    samples = (damacy.Sample(tmp_path, [(row, row + 1), (0, 4)]) for row in range(64))
    assert after_running(pipeline, samples, 4).startswith("metadata. Raise metadata_io_concurrency")


def test_slow_storage_under_a_loader_and_the_advice_works(uri):
    with RangeServer(uri.parent) as server, FaultProxy(server.server_port, None) as proxy:
        crops = damacy.RandomCrops([f"{proxy.url}/{uri.name}"], (16, 16), n=36)
        proxy.choose = lambda request: time.sleep(DELAY_S / 2) if "/c/" in request.path else None
        found = []
        for cache in 0, MiB:
            settings = {"host_cache_bytes": cache, "storage_options": {"max_requests": 1}}
            with damacy.Loader(crops, 1, device="cpu", output="numpy", **settings) as loader:
                for _ in loader:
                    time.sleep(DELAY_S / 8)
                found.append(loader.stats())
    assert conclusion(found[0]).startswith("storage. Set host_cache_bytes")
    assert "max_requests" in conclusion(found[0])
    assert "35 batches in" in str(found[0])
    assert found[1].io.output_bytes < found[0].io.output_bytes / 4


@pytest.mark.filterwarnings("ignore:Numcodecs codecs are not in")
@pytest.mark.parametrize(
    ("compressor", "named"),
    [(codec("numcodecs.bz2", level=1), "host codecs"), (codec("zstd", level=1), "decoding")],
    ids=["bz2", "zstd"],
)
def test_slow_decoding(tmp_path, compressor, named):
    import zarr

    shape = (512, 512) if named == "host codecs" else (4096, 4096)
    array = zarr.create_array(
        tmp_path, shape=shape, chunks=shape, dtype="u2", serializer=LITTLE, compressors=[compressor]
    )
    array[:] = np.random.default_rng(0).integers(0, 2, shape, np.uint16)
    box = [(length - 16, length) for length in shape]
    pipeline = pipeline_for(CPU, (16, 16), max_gpu_memory_bytes=128 * MiB)
    assert after_running(pipeline, endless(tmp_path, box), 4).startswith(named)


def test_held_slots(tmp_path):
    """Two slots, of which the loop keeps one: a batch is made only while the loop waits for it."""
    write(tmp_path, volume((4096, 2048)), (64, 2048), codecs=[LITTLE], box=np.s_[:1, :1])
    pipeline = pipeline_for(CPU, (4096, 2048), max_gpu_memory_bytes=80 * MiB)
    pipeline.push(endless(tmp_path, [(0, 4096), (0, 2048)]))
    kept = pipeline.pop()

    def step(batch):  # takes as long as a batch does, on any machine
        assemble = pipeline.stats().assemble
        time.sleep(assemble.ms / max(assemble.count, 1) / 1e3)

    found = after_running(pipeline, [], 4, step)
    assert found.startswith("slots. Release batches")
    kept.release()


def test_the_table(device, uri):
    with pipeline_for(device, (16, 16)) as pipeline:
        assert "No batch has been delivered" in str(pipeline.stats())
        pipeline.push([damacy.Sample(uri, BOX)] * 2)
        assert len([batch.release() for batch in pipeline]) == 2
        stats = pipeline.stats()
    rows = {line.split("  ")[0]: line for line in str(stats).splitlines()}
    assert str(stats).startswith("2 batches in")
    assert "512 bytes" in rows["decoding"] and "1.0 kB" in rows["slots"]
    assert ("upload" in rows) == (device is not CPU)
    assert "by POSIX" in str(stats) and "from storage" in str(stats)
    assert "_window" not in dataclasses.asdict(stats)
