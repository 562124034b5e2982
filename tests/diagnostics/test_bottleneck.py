"""`print(stats)` names what really holds the loop up.

Verdicts are tested on made-up numbers. Real pipelines show that each stage's time reaches its row.
"""

import contextlib
import dataclasses
import itertools
import signal
import threading
import time

import numpy as np
import pytest
from format_helpers import LITTLE, codec
from loopback_http import FaultProxy, RangeServer
from pipeline_helpers import CPU, MiB, pipeline_for, volume, write

import damacy
from damacy.diagnostics.report import report
from damacy.diagnostics.stats import Recorder
from damacy.diagnostics.window import Setup, Window

BOX = [(0, 16), (0, 16)]
DELAY_S = 0.04


def flat(text):
    return " ".join(str(text).split())


def conclusion(stats):
    return flat(stats).partition("Bottleneck: ")[2]


def made_up(busy, setup=(), window=(), **counts):
    """The report on 100 batches in 100 s, so `busy` is in percent."""
    stats = dataclasses.replace(Recorder().snapshot(), batches_emitted=101, **counts)
    whole = Window(100.0, 100, {"waiting": 100} | busy, True, setup=Setup(**dict(setup)))
    return flat(report(stats, whole._replace(**dict(window))))


def moving(name):
    return {name: damacy.Metric(name, output_bytes=MiB)}


@pytest.mark.parametrize(
    ("busy", "verdict"),
    [
        ({"waiting": 4, "assemble": 99}, "your loop. It hardly waits"),
        ({"waiting": 6, "assemble": 29}, "your loop. No setting can make it more than 6% faster."),
        ({"waiting": 8, "sampling": 8, "assemble": 30, "bind_wait": 90}, "your loop. No setting"),
        (
            {"waiting": 40, "sampling": 40},
            "your loop. No setting can make it more than 67% faster. Next comes samples. Make",
        ),
        ({"waiting": 30, "io_wait": 95}, "storage."),
        ({"waiting": 70, "assemble": 20}, "Python's work"),
        ({"waiting": 50, "assemble": 50, "bind_wait": 60}, "slots. Release"),
        ({"assemble": 95, "bind_wait": 99}, "decoding."),
        ({"plan_wait": 90, "metadata_backend_read": 80}, "metadata."),
        ({"plan_wait": 90, "metadata_backend_read": 10}, "planning."),
    ],
)
def test_verdict_names_the_busiest_stage(busy, verdict):
    assert conclusion(made_up(busy)).startswith(verdict)
    assert "lookahead_samples" not in made_up(busy)


def test_a_stage_comes_with_the_most_that_could_be_gained():
    assert made_up({"waiting": 20, "io_wait": 95}).endswith("more than 25% faster.")


@pytest.mark.parametrize(
    ("cache", "busy", "counts"),
    [
        ("host_cache", {"io_wait": 90}, {}),
        ("gpu_cache", {"io_wait": 90}, {"bytes_from_peers": 1}),
        ("gpu_cache", {"assemble": 90}, moving("decode")),
        ("gpu_cache", {"host_wait": 90}, moving("host_decode")),
        ("gpu_cache", {"input_transfer": 90}, moving("input_transfer")),
    ],
)
def test_advice_on_a_cache_follows_its_setting_and_hits(cache, busy, counts):
    setting = f"{cache}_bytes"

    def advice(size, hits, misses, at_reset=()):
        looked_up = {f"{cache}_hits": hits, f"{cache}_misses": misses}
        window = {"at_reset": dict(at_reset)}
        return conclusion(made_up(busy, {setting: size}, window, **counts, **looked_up))

    assert f"Set {setting}" in advice(0, 0, 0)
    assert f"Raise {setting}" in advice(MiB, 50, 50)
    assert setting not in advice(MiB, 97, 3)
    assert setting not in advice(MiB, 50, 50, {f"{cache}_misses": 50})
    assert "compress" not in advice(MiB, 100, 0)


def test_other_advice_that_cannot_help_is_left_out():
    assert "RandomCrops" in made_up({"sampling": 90}, {"samples": "iterable"})
    assert "RandomCrops" not in made_up({"sampling": 90}, {"samples": "sampler"})
    assert "use a gpu" in made_up({"assemble": 90}).lower()
    assert "use a gpu" not in made_up({"assemble": 90}, {"on_gpu": True}).lower()
    assert "compress" in made_up({"input_transfer": 90}, **moving("input_transfer"))
    compressed = moving("input_transfer") | moving("decode")
    assert "compress" not in made_up({"input_transfer": 90}, **compressed)
    busy, setup = {"plan_wait": 90, "metadata_backend_read": 90}, {"metadata_io_concurrency": 32}
    for most in 4, 32:
        text = made_up(busy, setup, metadata_backend_read_max_active=most)
        assert ("metadata_io_concurrency" in text) == (most == 32)


@pytest.mark.parametrize(
    ("wait", "timeout", "stalled"), [(2, 30, False), (2, 2, True), (20, 30, True)]
)
def test_a_wait_is_a_stall_when_it_times_out_or_is_far_longer_than_usual(wait, timeout, stalled):
    window = {"unanswered": wait, "holdup": "storage"}
    text = made_up({"assemble": 80}, {"pop_timeout_s": timeout}, window)
    assert (f"Stalled for {wait}.00 s: storage." in text) == stalled
    assert ("Bottleneck: decoding" in text) != stalled


def test_one_backend_is_named_without_repeating_the_number():
    one = made_up({}, bytes_from_storage=3000, bytes_by_backend={"POSIX": 3000})
    assert "Chunks: 3.0 kB from storage. Moved: all by POSIX." in one
    two = made_up({}, bytes_by_backend={"POSIX": 1000, "OBJ": 2000})
    assert "Moved: 1.0 kB by POSIX, 2.0 kB by OBJ." in two


def after_running(pipeline, samples, batches=8, step=lambda batch: None, least_s=1.5):
    """The conclusion, without the start-up, and as if there had been batches enough.

    It runs for so long that a pause of this process in some other stage changes nothing.
    """

    def run():
        for batch in pipeline.batches(batches):
            with batch:
                step(batch)

    with pipeline:
        pipeline.push(samples)
        run()
        pipeline.stats_reset()
        end = time.monotonic() + least_s
        run()
        while time.monotonic() < end:
            run()
        stats = pipeline.stats()
    return conclusion(report(stats, stats._window._replace(is_warm=True)))


@pytest.fixture(scope="module")
def uri(tmp_path_factory):
    write(root := tmp_path_factory.mktemp("array"), volume((16, 16)), (16, 16))
    return root


def endless(uri, box=BOX):
    return itertools.repeat(damacy.Sample(uri, box))


def test_a_slow_loop_is_named(uri):
    found = after_running(
        pipeline_for(CPU, (16, 16)), endless(uri), 3, lambda batch: time.sleep(4 * DELAY_S)
    )
    assert found.startswith("your loop")


def test_a_slow_iterable_is_named(uri):
    samples = (time.sleep(DELAY_S) or each for each in endless(uri))
    assert after_running(pipeline_for(CPU, (16, 16)), samples, 4).startswith("samples")


def test_slow_metadata_is_named(tmp_path):
    write(tmp_path, volume((128, 4)), (1, 4), shards=(1, 4))
    latency = damacy.LatencyModel(baseline_ns=int(DELAY_S * 1e9))
    pipeline = pipeline_for(CPU, (1, 4), metadata_latency=latency, metadata_io_concurrency=1)
    samples = (damacy.Sample(tmp_path, [(row, row + 1), (0, 4)]) for row in range(128))
    found = after_running(pipeline, samples, 16, least_s=0)
    assert found.startswith("metadata. Raise metadata_io_concurrency")


def test_slow_storage_under_a_loader_is_named_and_the_advice_works(uri):
    with RangeServer(uri.parent) as server, FaultProxy(server.server_port, None) as proxy:
        crops = damacy.RandomCrops([f"{proxy.url}/{uri.name}"], (16, 16), n=36)
        proxy.choose = lambda request: time.sleep(DELAY_S * 2) if "/c/" in request.path else None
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
    assert found[1].io.output_bytes < found[0].io.output_bytes / 2


@pytest.mark.filterwarnings("ignore:Numcodecs codecs are not in")
@pytest.mark.parametrize(
    ("compressor", "named"),
    [(codec("numcodecs.bz2", level=1), "host stage"), (codec("zstd", level=1), "decoding")],
    ids=["bz2", "zstd"],
)
def test_slow_decoding_is_named(tmp_path, compressor, named):
    import zarr

    shape = (
        (512, 512) if named == "host stage" else (1024, 2048)
    )  # as large as the CPU device takes
    array = zarr.create_array(
        tmp_path, shape=shape, chunks=shape, dtype="u2", serializer=LITTLE, compressors=[compressor]
    )
    array[:] = np.random.default_rng(0).integers(0, 2, shape, np.uint16)
    box = [(length - 16, length) for length in shape]
    pipeline = pipeline_for(CPU, (16, 16), max_gpu_memory_bytes=128 * MiB)
    assert after_running(pipeline, endless(tmp_path, box), 4).startswith(named)


def test_held_slots_are_named(tmp_path):
    """Two slots, of which the loop keeps one: a batch is made only while the loop waits for it."""
    write(tmp_path, volume((4096, 2048)), (64, 2048), codecs=[LITTLE], box=np.s_[:1, :1])
    pipeline = pipeline_for(CPU, (4096, 2048), max_gpu_memory_bytes=80 * MiB)
    pipeline.push(endless(tmp_path, [(0, 4096), (0, 2048)]))
    kept = pipeline.pop()

    def step(batch):  # takes as long as a batch does, on any machine
        assemble = pipeline.stats().assemble
        time.sleep(assemble.ms / max(assemble.count, 1) / 1e3)

    found = after_running(pipeline, [], 12, step)
    assert found.startswith("slots. Release batches")
    kept.release()


def test_the_table_says_what_was_delivered_and_from_where(device, uri):
    with pipeline_for(device, (16, 16)) as pipeline:
        assert "No batch has been delivered yet" in str(pipeline.stats())
        pipeline.push([damacy.Sample(uri, BOX)] * 2)
        assert len([batch.release() for batch in pipeline]) == 2
        stats = pipeline.stats()
        assert pipeline.stats()._window.seconds == stats._window.seconds  # run out, not stalled
        pipeline.stats_reset()
        assert "No batch has been delivered since stats_reset" in str(pipeline.stats())
        pipeline.push([damacy.Sample(uri, BOX)])
        pipeline.pop().release()
        after_reset = flat(pipeline.stats())
    rows = {line.split("  ")[0]: line for line in str(stats).splitlines()}
    assert str(stats).startswith("2 batches in") and "Too few batches" in str(stats)
    assert after_reset.startswith("1 batch in") and "(since stats_reset)" in after_reset
    assert "512 bytes" in rows["decoding"] and "kB" not in rows["slots"]
    assert ("upload" in rows) == (device is not CPU)
    assert "by POSIX" in str(stats) and "from storage" in str(stats)
    assert "_window" not in dataclasses.asdict(stats)


def until_starved(pipeline, held, why):
    while True:
        try:
            held.append(pipeline.pop())
        except damacy.PoolStarved as error:
            if why in str(error):
                return


def test_a_stall_on_held_slots_is_shown_until_the_next_batch(uri):
    with pipeline_for(CPU, (16, 16), pop_timeout_s=0.05) as pipeline:
        pipeline.push(endless(uri))
        until_starved(pipeline, held := [], "slots are held")
        held.clear()
        assert "s: slots. All are held" in flat(pipeline.stats())
        assert pipeline.stats()._window.busy["waiting"] >= 0.05
        until_starved(pipeline, held, "slots are held")
        pipeline.stats_reset()
        assert "Stalled" not in flat(pipeline.stats())


def test_a_stall_on_a_partial_batch_ends_with_the_batch(uri):
    with pipeline_for(CPU, (16, 16), 2, pop_timeout_s=0.05) as pipeline:
        pipeline.push([damacy.Sample(uri, BOX)])
        until_starved(pipeline, [], "partial")
        assert "s: samples." in flat(pipeline.stats())
        pipeline.push([damacy.Sample(uri, BOX)] * 2)
        until_starved(pipeline, held := [], "partial")
        assert len(held) == 1
        pipeline.push([damacy.Sample(uri, BOX)])
        while len(held) == 1:
            with contextlib.suppress(damacy.PoolStarved):
                held.append(pipeline.pop())
        assert "Stalled" not in flat(pipeline.stats())


def eventually_says(owner, text):
    deadline = time.monotonic() + 30
    while text not in flat(owner.stats()) and time.monotonic() < deadline:
        time.sleep(0.01)
    return text in flat(owner.stats())


def test_another_thread_sees_a_stall_before_the_first_batch(uri):
    latency = damacy.LatencyModel(baseline_ns=10**12)
    with pipeline_for(CPU, (16, 16), metadata_latency=latency) as pipeline:
        pipeline.push(endless(uri))
        thread = threading.Thread(target=pytest.raises, args=(damacy.DamacyError, pipeline.pop))
        thread.start()
        assert eventually_says(pipeline, "s: metadata.")
    thread.join()


def test_a_loader_shows_its_stall_after_ctrl_c(uri):
    answer = threading.Event()
    with RangeServer(uri.parent) as server, FaultProxy(server.server_port, None) as proxy:

        def choose(request):
            if request.method == "GET" and "/c/" in request.path:
                answer.wait(30)

        def interrupt():
            eventually_says(loader, "s: storage.")
            signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)
            while loader._reader.recorder.asked_at:
                time.sleep(0.01)
            answer.set()

        proxy.choose = choose
        crops = damacy.RandomCrops([f"{proxy.url}/{uri.name}"], (16, 16), n=4)
        with damacy.Loader(crops, 1, device="cpu", output="numpy") as loader:
            loader.stats()
            thread = threading.Thread(target=interrupt)
            with pytest.raises(KeyboardInterrupt):
                thread.start()
                next(iter(loader))
            thread.join()
            assert "s: storage." in flat(loader.stats())
