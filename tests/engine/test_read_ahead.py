"""How far ahead is read, and how full waves get. All by counts."""

import threading
from concurrent.futures import Future

import numpy as np
import pytest
from format_helpers import LITTLE, assert_same_bits
from pipeline_helpers import (
    CPU,
    EMULATED,
    MiB,
    camera,
    check_crops,
    crops_of,
    drain,
    eventually,
    pipeline_for,
    random_boxes,
    write,
)

import damacy
from damacy.agent import AgentClosed, fair_share
from damacy.agent.backend import LENGTH, Job
from damacy.agent.chunks.store import ChunkStore
from damacy.agent.chunks.tiers import Tier, TierGaveUp
from damacy.agent.transfer import Transfer, TransferPart
from damacy.devices import budget
from damacy.devices.cuda.run import CudaRun
from damacy.engine import chunk_store, packer
from damacy.engine.slots import Slots
from damacy.plugins.files.posix import Posix

ROW = 1 << 16  # voxels of a chunk, of 128 KiB


@pytest.fixture(scope="module")
def rows(tmp_path_factory):
    """An array of 64 chunks that do not compress, and its values."""
    root = tmp_path_factory.mktemp("rows")
    values = np.random.default_rng(0).integers(0, 1 << 16, (64, ROW), np.uint16)
    return root, write(root, values, (1, ROW))


@pytest.fixture
def submitted(monkeypatch):
    """The lengths of the reads that were started. None ends until the backend stops."""
    lengths, outcome, stop = [], Future(), Posix.stop

    def submit(backend, blobs, ranges, region):
        lengths.extend(ranges[:, LENGTH].tolist())
        return [Job(0, outcome, "POSIX")]

    def end_and_stop(backend):
        outcome.set_exception(AgentClosed())
        stop(backend)

    monkeypatch.setattr(Posix, "submit", submit)
    monkeypatch.setattr(Posix, "stop", end_and_stop)
    return lengths


@pytest.mark.parametrize(
    ("window", "bound", "size"),
    [(0, None, 128), (100, None, 300), (100, 40 * MiB, 40)],
    ids=["files", "distant store", "bounded"],
)
def test_reads_in_flight_follow_the_store_and_not_the_budget(
    safe_device, rows, submitted, monkeypatch, window, bound, size
):
    monkeypatch.setattr(Posix, "window_bytes", window * MiB)
    monkeypatch.setattr(chunk_store, "memory_share", lambda: 64 << 30)
    settings = {"max_gpu_memory_bytes": 4 * MiB, "max_read_ahead_bytes": bound}
    with pipeline_for(safe_device, (64, 1), lookahead_samples=60, **settings) as pipeline:
        pipeline.push([damacy.Sample(rows[0], [(0, 64), (0, 1)])] * 60)
        eventually(lambda: sum(submitted) >= 0.7 * size * MiB)
        assert sum(submitted) <= pipeline.stats().read_ahead_bytes <= size * MiB


def test_depth_grows_to_fill_a_distant_stores_window(rows, monkeypatch):
    depths = []
    for window in 0, 100 * MiB:
        monkeypatch.setattr(Posix, "window_bytes", window)
        with pipeline_for(CPU, (64, 1), max_gpu_memory_bytes=4 * MiB) as pipeline:
            pipeline.push([damacy.Sample(rows[0], [(0, 64), (0, 1)])])
            pipeline.pop().release()
            for _ in range(100):
                pipeline._reader.read_ahead.deepen()
            depths.append(pipeline._reader.read_ahead.depth)
    assert depths[0] < 16 < 300 / 8 <= depths[1]


@pytest.mark.parametrize(("ranks", "size"), [(1, 128), (8, 16)])
def test_ring_keeps_to_this_ranks_share_of_memory(monkeypatch, ranks, size):
    monkeypatch.setattr(fair_share, "memory_limit", lambda: 1 << 30)
    monkeypatch.setenv("LOCAL_WORLD_SIZE", str(ranks))
    with pipeline_for(CPU, (8, 8), max_gpu_memory_bytes=None) as pipeline:
        assert pipeline.stats().read_ahead_bytes == size * MiB


def test_pinned_cache_beyond_the_memory_limit_is_refused(emulator, monkeypatch):
    monkeypatch.setattr(chunk_store, "memory_limit", lambda: 100 * MiB)
    before = dict(emulator.pinned)
    with pytest.raises(damacy.OutOfMemory, match="lower host_cache_bytes"):
        pipeline_for(EMULATED, (8, 8), host_cache_bytes=101 * MiB)
    assert emulator.pinned == before


def test_batch_larger_than_the_ring_passes_through_it(device, rows):
    root, values = rows
    check_crops(device, root, values, [[(0, 64), (5, 9)]] * 2, batch=1, max_read_ahead_bytes=MiB)


def test_lone_chunk_may_have_more_tables_than_a_wave(device, tmp_path, monkeypatch):
    monkeypatch.setattr(packer, "_MAX_TABLE_BYTES", 4096)
    values = write(tmp_path, camera((64, 64)), (64, 32))
    check_crops(device, tmp_path, values, random_boxes(np.random.default_rng(0), (64, 64), 99))


def test_scattered_cache_hits_are_gathered(device, tmp_path):
    values = write(tmp_path, camera((200, 16384)), (1, 16384), [LITTLE], (100, 16384))
    boxes = [[(row, row + 1), (4099, 4200)] for row in range(200)]
    with pipeline_for(device, (1, 101), 200, host_cache_bytes=8 * MiB, dtype="u16") as pipeline:
        for _ in range(2):
            pipeline.push(damacy.Sample(tmp_path, box) for box in boxes)
            assert_same_bits(drain(device, pipeline), crops_of(values, boxes))
        assert pipeline.stats().host_cache_hits == 200


def test_small_batches_fill_a_wave_while_the_gpu_is_busy(emulator, tmp_path, monkeypatch):
    values = write(tmp_path, camera((80, 64)), (1, 64))
    boxes = [[(row, row + 1), (0, 64)] for row in range(80)]
    enough_packed, packed, waves = threading.Event(), [], []
    start, add = CudaRun.start, packer.Packer.add

    def add_and_count(self, fetched, *arguments):
        add(self, fetched, *arguments)
        packed.extend(fetched.rows)
        if len(packed) >= 64:  # the last bundle may wait for more batches
            enough_packed.set()

    def start_late(run, *arguments):
        enough_packed.wait(20)
        waves.append(len(run._wave.work.sources))
        start(run, *arguments)

    monkeypatch.setattr(packer.Packer, "add", add_and_count)
    monkeypatch.setattr(packer, "_PATIENCE_S", 60)
    monkeypatch.setattr(CudaRun, "start", start_late)
    with pipeline_for(EMULATED, (1, 64), 2, lookahead_samples=80, dtype="u16") as pipeline:
        pipeline.push(damacy.Sample(tmp_path, box) for box in boxes)
        assert_same_bits(drain(EMULATED, pipeline), crops_of(values, boxes))
    assert sum(waves[:3]) >= 64  # two keep the GPU busy, and the third takes all that comes


def test_next_wave_is_uploaded_while_one_waits_for_a_slot(emulator, tmp_path, monkeypatch):
    values = write(tmp_path, camera((40, 64)), (1, 64))
    boxes = [[(row, row + 1), (0, 64)] for row in range(40)]
    calls, is_planned = [], threading.Semaphore(0)
    plan, upload, decode = CudaRun.__init__, CudaRun._upload, CudaRun._decode

    def decode_once_two_more_are_planned(*arguments):
        for _ in range(3) if not calls.count("decode") else ():
            assert is_planned.acquire(timeout=20)
        calls.append("decode")
        decode(*arguments)

    monkeypatch.setattr(CudaRun, "__init__", lambda *a: plan(*a) or is_planned.release())
    monkeypatch.setattr(CudaRun, "_upload", lambda *a: calls.append("upload") or upload(*a))
    monkeypatch.setattr(CudaRun, "_decode", decode_once_two_more_are_planned)
    take = Slots.take
    monkeypatch.setattr(Slots, "take", lambda *a: calls.append("slot") or take(*a))
    settings = {"lookahead_samples": 40, "dtype": "u16", "max_chunks_per_wave": 1}
    with pipeline_for(EMULATED, (1, 64), 1, **settings) as pipeline:
        pipeline.push(damacy.Sample(tmp_path, box) for box in boxes)
        assert_same_bits(drain(EMULATED, pipeline), crops_of(values, boxes))
    assert calls[:4] == ["upload", "decode", "upload", "slot"]


def test_wave_that_comes_during_the_wait_for_a_slot_is_uploaded(emulator, tmp_path, monkeypatch):
    values = write(tmp_path, camera((40, 64)), (1, 64))
    boxes = [[(row, row + 1), (0, 64)] for row in range(40)]
    samples = [damacy.Sample(tmp_path, box) for box in boxes]
    calls, upload, take = [], CudaRun._upload, Slots.take
    monkeypatch.setattr(budget, "_MAX_BUNDLE", 1)
    monkeypatch.setattr(CudaRun, "_upload", lambda *a: calls.append("upload") or upload(*a))
    monkeypatch.setattr(Slots, "take", lambda *a: calls.append("slot") or take(*a))
    settings = {"lookahead_samples": 40, "dtype": "u16", "max_chunks_per_wave": 1}
    with pipeline_for(EMULATED, (1, 64), 1, **settings) as pipeline:
        one_too_many = pipeline._reader._engine.slots.count + 1
        pipeline.push(samples[:one_too_many])
        eventually(lambda: calls.count("slot") == one_too_many)
        pipeline.push(samples[one_too_many:])
        eventually(lambda: calls.count("upload") == one_too_many + 1)
        assert calls.count("slot") == one_too_many
        assert_same_bits(drain(EMULATED, pipeline), crops_of(values, boxes))


class GivingUp(Tier):
    def read(self, reads, below):
        outcome = Future()
        outcome.set_result({0: TierGaveUp("its peer is frozen")})
        return Transfer([TransferPart(Job(0, outcome, "UCX"), np.arange(1), "", 0)], 1, None)


def test_batch_that_a_tier_gives_up_comes_from_storage(rows, monkeypatch):
    def with_tier(agent, first_block, allocate, most, *_):
        return ChunkStore(agent, first_block, allocate, most, tiers=[GivingUp()])

    monkeypatch.setattr(chunk_store, "ChunkStore", with_tier)
    check_crops(CPU, *rows, [[(row, row + 2), (0, 9)] for row in range(3)], batch=1)
