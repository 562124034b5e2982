"""The host stage gives the same voxels as the devices, works ahead, and keeps to its memory."""

import gzip
import itertools
import threading
from unittest.mock import Mock

import numcodecs
import numpy as np
import pytest
from format_helpers import (
    BIG,
    CRC32C,
    GZIP,
    LITTLE,
    ZSTD,
    assert_same_bits,
    codec,
    transpose,
    v2_document,
    write_with_zarr,
)
from pipeline_helpers import (
    CPU,
    EMULATED,
    MiB,
    blosc,
    camera,
    check_crops,
    crops_of,
    drain,
    pipeline_for,
    random_boxes,
    read_whole,
    store,
    volume,
    write,
)

import damacy
from damacy.devices.cpu import threads
from damacy.devices.cuda.decoders import decoder_types
from damacy.devices.cuda.host_share import faster_on_host
from damacy.engine import host_stage, planner
from damacy.engine.reader import Reader
from damacy.formats.codecs.streams import Bz2
from damacy.plan.decoding import Decoding, Load, host_decoding
from damacy.plan.request import BatchRequest
from damacy.plan.tables import Codec, Crops

CHAINS = {
    "raw": [LITTLE],
    "raw-crc32c": [LITTLE, CRC32C],
    "zstd": [LITTLE, ZSTD],
    "gzip-crc32c": [LITTLE, GZIP, CRC32C],
    "transposed-big-endian": [transpose(2, 0, 1), BIG, ZSTD],
    "blosc-lz4": [LITTLE, blosc("lz4", blocksize=8192)],
    "blosc-zlib-bitshuffle": [LITTLE, blosc("zlib", "bitshuffle", typesize=4, blocksize=4100)],
    "blosclz": [LITTLE, blosc("blosclz", clevel=9)],
    "blosc-stored": [LITTLE, blosc(clevel=0)],
    "snappy": [LITTLE, blosc("snappy")],
    "in-python": [LITTLE, GZIP, ZSTD],
}


@pytest.fixture
def share(monkeypatch):
    """Makes the planner give the host stage all chunks, or half of those with streams."""

    def force(part):
        codecs = host_decoding().codecs
        codecs["small_stream_bytes"] = 0
        if part == "all":
            codecs["stream_bytes"] = 0
        decoding = Decoding(codecs, lambda codec, load, batches: load.chunks // 2)
        choose = planner.choose_ranges
        monkeypatch.setattr(planner, "choose_ranges", lambda *a: choose(*a[:5], decoding, a[6]))

    return force


def stats_of(device, root, values, boxes, batch, **fields):
    shape = [stop - start for start, stop in boxes[0]]
    with pipeline_for(device, shape, batch, dtype=values.dtype, **fields) as pipeline:
        pipeline.push(damacy.Sample(root, box) for box in boxes)
        assert_same_bits(drain(device, pipeline), crops_of(values, boxes))
        return pipeline.stats()


@pytest.mark.parametrize("name", CHAINS)
def test_each_chain_gives_the_right_crops(device, share, tmp_path, name):
    share("all")
    values = write(tmp_path, camera((30, 130, 150)), (24, 128, 128), CHAINS[name])
    rng = np.random.default_rng(0)
    # The second crops overlap so much that their chunks stay whole, though parts are not read.
    piled = [[(z, z + 5), (0, 120), (3, 128)] for z in (2, 3) * 4]
    for boxes in random_boxes(rng, values.shape, 8, (5, 70, 33)), piled:
        stats = stats_of(device, tmp_path, values, boxes, 8)
        assert stats.chunks_host_decoded == stats.chunks_to_load > 0


@pytest.mark.parametrize("dtype", ["bool", "i1", "f2", "f4", "u8"])
def test_each_size_of_voxel_keeps_its_bits(device, share, tmp_path, dtype):
    share("all")
    values = write(tmp_path, volume((20, 50), dtype), (16, 32), [BIG, GZIP])
    check_crops(device, tmp_path, values, [[(3, 19), (0, 40)], [(0, 16), (0, 40)]])


@pytest.mark.parametrize("seed", range(6))
def test_stepped_repeated_and_flipped_crops_are_packed(safe_device, share, tmp_path, seed):
    share("all")
    rng = np.random.default_rng(seed)
    values = write(tmp_path, camera((24, 40, 40)), (12, 32, 32), [transpose(1, 2, 0), LITTLE, ZSTD])
    taken, step, start = rng.integers(1, 7, 3), rng.integers(0, 4, 3), rng.integers(0, 8, 3)
    flips = rng.choice([-1, 1], 3)
    expected = values[
        np.ix_(*(a + s * np.arange(n) for a, s, n in zip(start, step, taken, strict=True)))
    ]
    strides = np.array(expected.astype(np.uint16).copy(order="C").strides)
    crops = Crops(
        array=np.array([0]),
        start=start[None],
        extent=(taken[None] - 1) * step + 1,
        target=np.array([((taken - 1) * strides)[flips < 0].sum()]),
        stride=(strides * flips)[None],
        dtype=np.array([damacy.Dtype.U16], np.int64),
        taken=taken[None],
        step=step[None],
    )
    config = damacy.Config(
        samples_per_batch=1,
        sample_shape=(1,),
        device=safe_device.setting,
        max_gpu_memory_bytes=8 * MiB,
    )
    reader = Reader(config, expected.nbytes)
    reader.submit(BatchRequest([str(tmp_path)], crops, expected.shape, expected.nbytes))
    slot = reader.take()
    got = slot.copy(slot.address, expected.nbytes, to_host=True).bytes(0, expected.nbytes)
    reader.close()
    flipped = expected[tuple(slice(None, None, flip) for flip in flips)]
    np.testing.assert_array_equal(got.view(np.uint16).reshape(expected.shape), flipped)


@pytest.mark.parametrize("cache", ["host_cache_bytes", "gpu_cache_bytes"])
def test_host_and_device_share_a_batch(device, share, tmp_path, cache):
    share("half")
    values = write(tmp_path, camera((32, 128, 128)), (8, 32, 32), [LITTLE, ZSTD], (16, 64, 64))
    boxes = random_boxes(np.random.default_rng(0), values.shape, 12, (9, 40, 40))
    stats = stats_of(device, tmp_path, values, boxes, 3, **{cache: 200_000})
    assert 0.4 * stats.chunks_to_load < stats.chunks_host_decoded <= stats.chunks_to_load / 2
    assert "by the host stage." in str(stats)


@pytest.mark.usefixtures("emulator")
def test_only_what_the_crops_need_is_uploaded(tmp_path):
    values = write(tmp_path, camera((64, 128, 128)), (64, 128, 128), [LITTLE, GZIP])
    stats = stats_of(
        EMULATED, tmp_path, values, [[(0, 64), (5, 21), (5, 21)]], 1, gpu_deflate=False
    )
    assert stats.host_decode.output_bytes == values.nbytes
    assert stats.input_transfer.input_bytes < 64 * 16 * 16 * 2 + 2048


def write_bz2(root, rows):
    document = v2_document(shape=[rows, 4096], chunks=[1, 4096], compressor={"id": "bz2"})
    files, values = write_with_zarr(document, volume((rows, 4096)))
    return store(root, files), values


def test_all_cores_work_although_a_batch_has_one_chunk(safe_device, tmp_path, monkeypatch):
    cores = 12  # more than there are slots, or waves in flight
    monkeypatch.setattr(threads, "core_share", lambda cpus: cores)
    together, decode = threading.Barrier(cores, timeout=60), Bz2.decode
    monkeypatch.setattr(Bz2, "decode", lambda *a: [together.wait(), decode(*a)][1])
    uri, values = write_bz2(tmp_path, cores)
    boxes = [[(row, row + 1), (0, 9)] for row in range(cores)]
    # Bundles would hold the last batches back.
    monkeypatch.setattr("damacy.engine.bundles._BEFORE_FIRST_PLAN", 64)
    monkeypatch.setattr("damacy.engine.bundles.Bundler.resize", lambda self, size: None)
    stats_of(safe_device, uri, values, boxes, 1, lookahead_samples=cores)


def test_pool_is_used_again_within_its_bound(safe_device, tmp_path, monkeypatch):
    monkeypatch.setattr(host_stage, "memory_share", lambda: 8 * 32 * 1024)
    uri, values = write_bz2(tmp_path, 8)
    boxes = [[(row % 8, row % 8 + 1), (0, 4096)] for row in range(100)]
    with pipeline_for(
        safe_device, (1, 4096), dtype="u16", max_gpu_memory_bytes=400_000
    ) as pipeline:
        pipeline.push(damacy.Sample(uri, box) for box in boxes)
        assert_same_bits(drain(safe_device, pipeline), crops_of(values, boxes))
        assert 0 < pipeline._reader._engine._parts.host_stage._pool.nbytes <= 64 * 1024


def test_pool_that_cannot_be_allocated_is_out_of_memory(tmp_path, monkeypatch):
    uri, _ = write_bz2(tmp_path, 1)
    with pipeline_for(CPU, (1, 9)) as pipeline:
        monkeypatch.setattr("damacy.devices.interface.allocate_host", Mock(side_effect=OSError))
        pipeline.push([damacy.Sample(uri, [(0, 1), (0, 9)])])
        with pytest.raises(damacy.OutOfMemory):
            pipeline.pop()


def test_closing_does_not_wait_for_queued_chunks(tmp_path, monkeypatch):
    monkeypatch.setattr(threads, "core_share", lambda cpus: 1)
    began, closing, decode, calls = threading.Event(), threading.Event(), Bz2.decode, []

    def held_up(*arguments):
        calls.append(began.set())
        assert closing.wait(60)
        return decode(*arguments)

    monkeypatch.setattr(Bz2, "decode", held_up)
    uri, _ = write_bz2(tmp_path, 8)
    with pipeline_for(CPU, (8, 9)) as pipeline:
        stage = pipeline._reader._engine._parts.host_stage
        stop = stage.stop
        monkeypatch.setattr(stage, "stop", lambda: [stop(), closing.set()])
        pipeline.push([damacy.Sample(uri, [(0, 8), (0, 9)])])
        assert began.wait(60)
    assert len(calls) == 1


def test_decoding_threads_run_no_python_once_they_have_their_scratch(tmp_path, monkeypatch):
    monkeypatch.setattr(threads, "core_share", lambda cpus: 1)
    values, frames = write(tmp_path, volume(), (8, 16)), []
    boxes = [[(row % 20, row % 20 + 9), (3, 40)] for row in range(200)]

    def note(frame, event, _):
        if event == "c_call" and "assemble" in threading.current_thread().name:
            frames.append(frame)

    threading.setprofile(note)
    try:
        with pipeline_for(CPU, (9, 37), dtype=values.dtype, max_chunks_per_wave=2) as pipeline:
            pipeline.push(damacy.Sample(tmp_path, box) for box in boxes)
            assert_same_bits(drain(CPU, pipeline), crops_of(values, boxes))
            assert pipeline.stats().waves_emitted > 200
    finally:
        threading.setprofile(None)
    assert 0 < len(frames) < 100


def test_scratch_lends_one_buffer_past_its_bound_and_makes_the_next_wait():
    scratch, addresses = threads._Scratch(1000), []

    def borrow():
        with scratch.borrowed(5000) as address:
            addresses.append(address)

    with scratch.borrowed(5000) as first:
        other = threading.Thread(target=borrow)
        other.start()
        other.join(0.05)
        assert not addresses
    other.join()
    assert addresses == [first]


@pytest.mark.parametrize("part", ["all", "none"])
def test_gzip_members_and_trailing_bytes_are_read(safe_device, share, tmp_path, part):
    if part == "all":
        share(part)
    values = write(tmp_path, volume(), (32, 48), [LITTLE, GZIP])
    members = (gzip.compress(each.tobytes()) for each in (values[:5], values[:0], values[5:]))
    (tmp_path / "c/0/0").write_bytes(b"".join(members) + bytes(7))
    check_crops(safe_device, tmp_path, values, [[(1, 30), (2, 40)]])


@pytest.mark.parametrize(
    ("chain", "offset", "reason"),
    [
        ([LITTLE, CRC32C], 100, "crc32c"),
        ([LITTLE, GZIP], -6, "checksum"),
        ([LITTLE, GZIP], 0, "invalid"),
        ([LITTLE, codec("zstd", level=1, checksum=True)], -1, "checksum"),
        ([LITTLE, blosc("snappy")], 0, "not a Blosc 1 frame"),
    ],
)
def test_damage_is_named_after_the_good_batches(
    safe_device, share, tmp_path, chain, offset, reason
):
    share("all")
    write(tmp_path, volume(), (16, 48), chain)
    content = bytearray((tmp_path / "c/1/0").read_bytes())
    content[offset] ^= 0x10
    (tmp_path / "c/1/0").write_bytes(content)
    with pipeline_for(safe_device, (4, 4)) as pipeline:
        pipeline.push(damacy.Sample(tmp_path, [(y, y + 4), (0, 4)]) for y in (0, 3, 20, 0))
        assert [batch.info.batch_id for batch in pipeline.batches(2)] == [0, 1]
        with pytest.raises(damacy.DecodeError, match=f"c/1/0.*{reason}"):
            pipeline.pop()


def test_irregular_chunks_join_the_regular_ones_of_their_wave(device, tmp_path):
    values = write(tmp_path, camera((64, 64)), (16, 32), [LITTLE, blosc("lz4")])
    for y, x in (0, 1), (2, 0), (3, 1):  # the metadata says lz4, and blocks so small are irregular
        other = numcodecs.Blosc("blosclz", 9) if x else numcodecs.Blosc("zstd", blocksize=128)
        chunk = np.ascontiguousarray(values[16 * y : 16 * y + 16, 32 * x : 32 * x + 32])
        (tmp_path / f"c/{y}/{x}").write_bytes(other.encode(chunk))
    boxes = random_boxes(np.random.default_rng(0), values.shape, 8, (40, 20))
    stats = stats_of(device, tmp_path, values, boxes, 2)
    assert device is CPU or 0 < stats.chunks_host_decoded < stats.chunks_to_load


def test_threads_share_the_copying_of_a_large_chunk(tmp_path, monkeypatch):
    monkeypatch.setattr(threads, "core_share", lambda cpus: 5)
    monkeypatch.setattr(threads, "_BYTES_PER_THREAD", 64)
    values = write(tmp_path, camera((7, 33, 45)), (7, 33, 45), [LITTLE])
    assert_same_bits(read_whole(CPU, tmp_path, values.shape, dtype="u16"), values)
    for count, extent in (1, (3, 20, 9)), (50, (1, 1, 7)):
        check_crops(
            CPU,
            tmp_path,
            values,
            random_boxes(np.random.default_rng(0), values.shape, count, extent),
        )


@pytest.mark.parametrize(("batch", "on_host"), [(1, True), (8, False)])
def test_cpu_keeps_large_chunks_only_if_they_fill_its_cores(tmp_path, monkeypatch, batch, on_host):
    monkeypatch.setattr(threads, "core_share", lambda cpus: 4)
    monkeypatch.setattr("damacy.devices.cpu.device.SMALL_CHUNK_BYTES", 1000)
    values = write(tmp_path, camera((8, 1000)), (1, 1000), [LITTLE, blosc()])
    boxes = [[(row, row + 1), (0, 9)] for row in range(batch)]
    assert bool(stats_of(CPU, tmp_path, values, boxes, batch).chunks_host_decoded) == on_host


def test_cpu_touches_no_more_slots_than_it_needs(tmp_path):
    write(tmp_path, volume(), (32, 48))
    with pipeline_for(CPU, (4, 4)) as pipeline:
        addresses = set()
        for _ in range(12):
            pipeline.push([damacy.Sample(tmp_path, [(0, 4), (0, 4)])])
            with pipeline.pop() as batch:
                addresses.add(batch.info.device_ptr)
        assert len(addresses) < pipeline._reader._engine.slots.count


def host_takes(codec, chunks, decoded, ratio, cores=16):
    stored = int(decoded / ratio)
    load = Load(chunks, chunks, chunks * stored, chunks * decoded, decoded, stored + decoded)
    return faster_on_host(codec, decoder_types()[codec], load, 1, (160 * MiB, 660 * MiB), cores)


def test_choice_follows_the_number_and_size_of_streams():
    assert host_takes(Codec.LZ4, 2, 4 * MiB, 2) == 2  # a thread block would take each for 8 ms
    assert host_takes(Codec.LZ4, 4000, 300_000, 2) == 0
    assert 0 < host_takes(Codec.LZ4, 400, 16 * MiB, 20) < 400  # both work
    for chunks, size in itertools.product((8, 200), (16 * MiB, 50 * MiB)):
        assert host_takes(Codec.ZSTD, chunks, size, 1.5) == 0
    shares = [host_takes(Codec.GZIP, 8, 16 * MiB, 100, cores) for cores in (1, 16, 256)]
    assert shares[0] == 0 < shares[2]
    assert shares == sorted(shares)
