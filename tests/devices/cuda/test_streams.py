"""On a GPU: batches that are read on side streams, and CUDA graphs beside a running loader."""

import contextlib
import gc
import itertools
from collections import deque
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from format_helpers import LITTLE, ZSTD
from pipeline_helpers import GPU, MiB, blosc, pipeline_for, run_script, write

import damacy
from damacy.training.outputs import can_use_gpu

pytestmark = pytest.mark.gpu

WIDTH, ROWS = 1 << 18, 24  # a batch of 1 MiB
TWO_SLOTS, THREE_SLOTS, BUNDLES = 5 * MiB, 7 * MiB, 64 * MiB
SLOW_CYCLES = 30_000_000
MODES = "global", "thread_local", "relaxed"


@pytest.fixture(scope="module")
def uri(tmp_path_factory):
    """Row i holds the number i."""
    values = np.arange(ROWS, dtype=np.float32).repeat(WIDTH).reshape(ROWS, -1)
    write(root := tmp_path_factory.mktemp("rows"), values, (1, 1 << 14), [LITTLE, ZSTD])
    return root


@contextlib.contextmanager
def rows_from(front, uri, output="torch", budget=THREE_SLOTS, count=ROWS, **settings):
    """An iterator of tensors. Nothing else refers to them."""
    samples = [damacy.Sample(uri, [(i % ROWS, i % ROWS + 1), (0, WIDTH)]) for i in range(count)]
    settings["max_gpu_memory_bytes"] = budget
    if front == "loader":
        with damacy.Loader(samples, 1, device=0, output=output, **settings) as loader:
            yield map(lambda batch: batch["image"], loader)  # noqa: C417
    else:
        with pipeline_for(GPU, (1, WIDTH), **settings) as pipeline:
            pipeline.push(samples)
            yield map(pytest.importorskip(output.replace("jax", "jax.numpy")).from_dlpack, pipeline)


def numbers_in(tensors):
    torch.cuda.synchronize()
    assert all(tensor.min() == tensor.max() for tensor in tensors)
    return [int(tensor.max()) for tensor in tensors]


def hold_up(handle):
    stream = torch.cuda.ExternalStream(handle) if handle else torch.cuda.default_stream()
    with torch.cuda.stream(stream):
        torch.cuda._sleep(SLOW_CYCLES)


def side_stream(output, kind="plain"):
    """A context in which it is current, and its handle."""
    if output == "torch":
        stream = torch.cuda.Stream(priority=-100 if kind == "other" else 0)
        return lambda: torch.cuda.stream(stream), stream.cuda_stream
    import cupy

    stream = cupy.cuda.Stream(non_blocking=kind == "plain")
    return lambda: stream, stream.ptr


@pytest.mark.parametrize("kind", ["plain", "other"])
@pytest.mark.parametrize("output", ["torch", "cupy"])
@pytest.mark.parametrize(
    ("front", "budget", "kept"),
    [
        ("pipeline", TWO_SLOTS, 0),
        ("loader", THREE_SLOTS, 0),
        ("loader", TWO_SLOTS, 0),  # every other is a copy
        ("loader", THREE_SLOTS, 4),
    ],
)
def test_dropped_batch_is_kept_until_a_side_stream_has_read(uri, front, budget, kept, output, kind):
    results, recent = [], deque(maxlen=kept)
    with rows_from(front, uri, output, budget) as rows:
        on_side, handle = side_stream(output, kind)
        for row in rows:
            hold_up(handle)
            with on_side():
                results.append(row + 0)
            recent.append(row)
        assert numbers_in(results) == list(range(ROWS))


@pytest.mark.parametrize("output", ["torch", "cupy"])
def test_kept_batches_are_complete_while_the_default_stream_is_busy(uri, output):
    (on_side, _), results, kept = side_stream(output), [], []
    with rows_from("loader", uri, output) as rows:
        for row in rows:
            kept.append(row)
            with on_side():
                results.append(row + 0)
            hold_up(0)
    assert numbers_in(results) == numbers_in(kept) == list(range(ROWS))


@pytest.mark.filterwarnings("ignore:ExternalStream is deprecated")
@pytest.mark.parametrize("owner", ["cupy", "another library"])
def test_reader_on_a_stream_that_is_destroyed_at_once_gets_its_batch(uri, owner):
    import cupy

    results = cupy.zeros((ROWS, WIDTH), "f4")
    runtime = cupy.cuda.runtime
    with rows_from("pipeline", uri, "cupy", TWO_SLOTS) as rows:
        for step in range(ROWS):
            if owner == "cupy":
                stream = cupy.cuda.Stream(non_blocking=True)
            else:
                stream = cupy.cuda.ExternalStream(runtime.streamCreateWithFlags(1))
            with stream:
                row = next(rows)
                hold_up(stream.ptr)
                results[step] = row.ravel()
            if owner != "cupy":
                runtime.streamDestroy(stream.ptr)
            del stream, row
        assert numbers_in(results) == list(range(ROWS))


@pytest.mark.filterwarnings("ignore:ExternalStream is deprecated")
@pytest.mark.parametrize("output", ["torch", "cupy"])
def test_dropped_batch_is_kept_until_another_librarys_stream_has_read(uri, output):
    import cupy

    handle, results = cupy.cuda.runtime.streamCreateWithFlags(1), []
    stream = (torch if output == "torch" else cupy).cuda.ExternalStream(handle)
    with rows_from("loader", uri, output) as rows:
        for row in rows:
            with torch.cuda.stream(stream) if output == "torch" else stream:
                hold_up(handle)
                results.append(row + 0)
        assert numbers_in(results) == list(range(ROWS))


@pytest.mark.filterwarnings("ignore:ExternalStream is deprecated")
@pytest.mark.parametrize("budget", [TWO_SLOTS, THREE_SLOTS])
@pytest.mark.parametrize("kind", ["cupy", "cupy's wrapper", "torch's wrapper", "torch's function"])
def test_dropped_batch_is_kept_for_a_stream_object_that_is_gone(uri, kind, budget):
    import cupy

    handle = cupy.cuda.runtime.streamCreateWithFlags(1)
    make = {
        "cupy": lambda: cupy.cuda.Stream(non_blocking=True),
        "cupy's wrapper": lambda: cupy.cuda.ExternalStream(handle),
        "torch's wrapper": lambda: torch.cuda.ExternalStream(handle),
        "torch's function": lambda: torch.cuda.get_stream_from_external(handle),
    }[kind]
    output = "cupy" if "cupy" in kind else "torch"
    results = pytest.importorskip(output).from_dlpack(torch.zeros(ROWS, WIDTH, device="cuda"))
    with rows_from("loader", uri, output, budget) as rows:
        for step, row in enumerate(rows):
            stream = make()
            with stream if output == "cupy" else torch.cuda.stream(stream):
                if output == "cupy":
                    hold_up(stream.ptr)
                else:
                    torch.cuda._sleep(SLOW_CYCLES)
                results[step] = row.ravel()
            del stream
        assert numbers_in(results) == list(range(ROWS))


@pytest.mark.jax
@pytest.mark.parametrize(("front", "keeps"), [("pipeline", 0), ("loader", 0), ("loader", 1)])
def test_dropped_batch_is_kept_until_jax_has_read(uri, front, keeps, monkeypatch):
    jax = pytest.importorskip("jax")
    if not can_use_gpu("jax"):
        pytest.skip("this JAX has no GPU backend")
    gc.collect()  # earlier tests' streams
    monkeypatch.delattr("damacy.devices.cuda.readers.wait_for_everything")  # right too, but slow
    square = jax.numpy.zeros((8192, 8192))
    slow = jax.jit(lambda a: (a @ a @ a @ a @ a @ a @ a @ a @ a)[0, 0])
    results, kept = [], []
    with rows_from(front, uri, "jax") as rows:
        for row in rows:
            results.append(row + slow(square))
            kept += [row] * keeps
        assert numbers_in(results) == list(range(ROWS))
    assert numbers_in(kept) == list(range(ROWS)) * keeps


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("front", ["pipeline", "loader"])
@pytest.mark.parametrize("meanwhile", ["reads ahead", "drop", "take", "take on a thread"])
def test_torch_captures_a_graph_beside_a_running_loader(uri, front, mode, meanwhile):
    total, count = torch.zeros(1, device="cuda"), 1000
    with rows_from(front, uri, budget=BUNDLES, count=count) as rows, ThreadPoolExecutor(1) as other:
        numbered = zip(itertools.cycle(range(ROWS)), rows)

        def skip_some():
            deque(itertools.islice(numbered, 40), maxlen=0)

        for _ in range(3):
            skip_some()
            number, row = next(numbered)
            with torch.cuda.graph(graph := torch.cuda.CUDAGraph(), capture_error_mode=mode):
                if meanwhile != "reads ahead":
                    del row
                if meanwhile == "take":
                    skip_some()
                if meanwhile == "take on a thread":
                    other.submit(skip_some).result()
                for _ in range(500):
                    total += 1
            graph.replay()
            number, row = next(numbered)
            assert numbers_in([row]) == [number]
    assert total.item() == 1500


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("front", ["pipeline", "loader"])
def test_opening_and_closing_spare_a_capture(uri, front, mode):
    total = torch.zeros(1, device="cuda")
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph(), capture_error_mode=mode):
        total += 1
        with rows_from(front, uri) as rows:
            kept = list(itertools.islice(rows, 2 if front == "pipeline" else 6))
        del kept[0]  # its slot is freed now
        total += 1
    graph.replay()
    assert total.item() == 2
    assert numbers_in(kept) == list(range(1, len(kept) + 1))


@pytest.mark.parametrize("non_blocking", [True, False])
def test_cupy_captures_on_a_stream_that_has_yet_to_read(uri, non_blocking):
    import cupy

    stream = cupy.cuda.Stream(non_blocking=non_blocking)
    results, total = cupy.zeros((ROWS, WIDTH), "f4"), cupy.zeros(1) + 0
    with rows_from("loader", uri, "cupy") as rows, stream:
        for step in range(0, ROWS, 6):
            row = next(rows)
            hold_up(stream.ptr)
            results[step] = row.ravel()
            stream.begin_capture(cupy.cuda.runtime.streamCaptureModeGlobal)
            del row
            later = list(itertools.islice(rows, 5))
            total += 1
            stream.end_capture().launch(stream)
            for number, row in enumerate(later, step + 1):
                results[number] = row.ravel()
            del later, row
        assert numbers_in(results) == list(range(ROWS))
    assert total.item() == ROWS // 6


@pytest.mark.parametrize("decoder", ["lz4", "nvcomp"])
def test_other_decoders_spare_a_capture(tmp_path, decoder):
    values = np.arange(ROWS, dtype=np.float32).repeat(WIDTH).reshape(ROWS, -1)
    codec = blosc("lz4", typesize=4) if decoder == "lz4" else ZSTD
    write(tmp_path, values, (1, 1 << 14), [LITTLE, codec])
    total = torch.zeros(1, device="cuda")
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        total += 1
        with rows_from("loader", tmp_path, budget=4 * BUNDLES, zstd_decoder="nvcomp") as rows:
            kept = list(rows)
    graph.replay()
    assert (total.item(), numbers_in(kept)) == (1, list(range(ROWS)))


def test_gds_spares_a_thread_local_capture(uri, udev_record):
    """cuFile's threads are not in the relaxed mode, so the capture cannot be a global one."""
    total = torch.zeros(1, device="cuda")
    with rows_from("loader", uri, budget=BUNDLES, count=10 * ROWS, enable_gds=True) as rows:
        kept = [next(rows)]
        with torch.cuda.graph(graph := torch.cuda.CUDAGraph(), capture_error_mode="thread_local"):
            total += 1
            kept += rows
    graph.replay()
    assert (total.item(), numbers_in(kept)) == (1, list(range(ROWS)) * 10)


def test_torch_compile_with_cuda_graphs_sees_the_right_batches(uri):
    script = """
        import sys, damacy, torch
        from torch._dynamo.utils import counters
        weight = torch.ones(1, device="cuda", requires_grad=True)
        mean = torch.compile(lambda x: (x * weight).mean(), mode="reduce-overhead")
        crops = damacy.RandomCrops(sys.argv[1], (1, 4096), n=800)
        for batch in damacy.Loader(crops, 4, device=0, max_gpu_memory_bytes=64 << 20):
            weight.grad = None
            mean(batch["image"]).backward()
            assert abs(weight.grad.item() - batch.origin[:, 0].mean()) < 1e-3
        assert not counters["inductor"]["cudagraph_skips"]
    """
    finished = run_script(script, uri)
    assert finished.returncode == 0, finished.stderr
