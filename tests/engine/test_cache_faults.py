"""A cache neither keeps a fault, nor adds one."""

import os
import shutil

import numpy as np
import pytest
from format_helpers import CRC32C, LITTLE, ZSTD
from pipeline_helpers import CPU, EMULATED, MiB, blosc, camera, crops_of, drain, pipeline_for, write

import damacy

BLOCKS = [LITTLE, blosc(blocksize=8192)]
FIRST, LAST = [(0, 1), (0, 8), (0, 8)], [(0, 1), (248, 256), (0, 8)]  # in those blosc blocks


def loader_for(samples, batch, **settings):
    settings = {"max_gpu_memory_bytes": 32 * MiB} | settings
    return damacy.Loader(samples, batch, device="cpu", output="numpy", **settings)


def epoch_of(loader):
    return np.concatenate([voxels.copy() for batch in loader for voxels in batch.values()])


def overwrite(path, content):
    """Unnoticed, so that two reads differ as they do after a bad transfer."""
    before = path.stat()
    path.write_bytes(content)
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))


def with_bad_last_block(frame):
    decoded, block = np.frombuffer(frame, "<u4", 2, 4).tolist()
    start = int(np.frombuffer(frame, "<u4", decoded // block, 16)[-1]) + 4
    return frame[:start] + b"\xff" * 8 + frame[start + 8 :]


@pytest.mark.parametrize(
    "codecs",
    [[LITTLE, CRC32C], [LITTLE, ZSTD], [LITTLE, blosc("blosclz")]],
    ids=["crc32c", "zstd", "host"],
)
def test_host_cache_does_not_keep_a_bad_transfer(tmp_path, codecs):
    values = write(tmp_path, camera((1, 256, 256)), (1, 256, 256), codecs)
    sound = (path := tmp_path / "c/0/0/0").read_bytes()
    with loader_for([damacy.Sample(tmp_path, FIRST)], 1, host_cache_bytes=MiB) as loader:
        overwrite(path, b"\xff" * 8 + sound[8:])
        with pytest.raises(damacy.DecodeError):
            epoch_of(loader)
        overwrite(path, sound)
        for _ in range(2):
            np.testing.assert_array_equal(epoch_of(loader), crops_of(values, [FIRST]))
        assert loader.stats().host_cache_hits == 1


def test_host_cache_gives_up_a_copy_that_proves_bad_later(tmp_path):
    values = write(tmp_path, camera((1, 256, 256)), (1, 256, 256), BLOCKS)
    sound = (path := tmp_path / "c/0/0/0").read_bytes()
    samples = [damacy.Sample(tmp_path, FIRST)]
    with loader_for(samples, 1, host_cache_bytes=MiB) as loader:
        overwrite(path, with_bad_last_block(sound))
        epoch_of(loader)
        overwrite(path, sound)
        samples[0] = damacy.Sample(tmp_path, LAST)
        with pytest.raises(damacy.DecodeError):
            epoch_of(loader)
        np.testing.assert_array_equal(epoch_of(loader), crops_of(values, [LAST]))


def test_gpu_cache_does_not_change_which_samples_are_replaced(tmp_path):
    values = write(tmp_path, camera((2, 256, 256)), (1, 256, 256), BLOCKS)
    path = tmp_path / "c/0/0/0"
    path.write_bytes(with_bad_last_block(path.read_bytes()))
    boxes = [LAST if number == 13 else FIRST for number in range(32)]
    samples = [damacy.Sample(tmp_path, box) for box in boxes]
    with loader_for(samples, 4, on_error="skip", gpu_cache_bytes=MiB) as loader:
        assert [int(b.index[each.row]) for b in loader for each in b.skipped] == [13]
        np.testing.assert_array_equal(epoch_of(loader), crops_of(values, [FIRST] * 32))
        del samples[13]
        before = loader.stats().chunks_planned
        epoch_of(loader)
        assert loader.stats().chunks_planned - before == 31  # no batch failed on the way


def test_batch_is_read_however_many_chunks_are_damaged_outside_its_crops(tmp_path):
    values = write(tmp_path, camera((6, 256, 256)), (1, 256, 256), BLOCKS)
    for path in tmp_path.glob("c/*/0/0"):
        path.write_bytes(with_bad_last_block(path.read_bytes()))
    boxes = [[(z, z + 1), *FIRST[1:]] for z in range(6)]
    samples = [damacy.Sample(tmp_path, box) for box in boxes]
    with loader_for(samples, 6, on_error="skip", gpu_cache_bytes=MiB) as loader:
        np.testing.assert_array_equal(epoch_of(loader), crops_of(values, boxes))


def test_search_for_unreadable_samples_reads_each_once(tmp_path):
    write(tmp_path, camera((20, 8, 8)), (1, 8, 8))
    (tmp_path / "c/0/0/0").write_bytes(b"junk")
    crops = damacy.RandomCrops([{"x": tmp_path}], (1, 8, 8), n=256)
    with loader_for(crops, 256, on_error="skip") as loader:
        (replaced,) = [len(batch.skipped) for batch in loader]
        assert replaced > 5
        assert loader.stats().chunks_planned == 3 * 256 + replaced


def test_files_of_evicted_arrays_do_not_pile_up(tmp_path):
    values = write(tmp_path / "0", camera((8, 8)), (8, 8))
    for number in range(1, 8):
        shutil.copytree(tmp_path / "0", tmp_path / str(number))
    with pipeline_for(CPU, (8, 8), 2, dtype="u16", n_array_meta_cache=4) as pipeline:
        for number in range(0, 24, 2):
            uris = [tmp_path / str(each % 8) for each in (number, number + 1)]
            pipeline.push([damacy.Sample(uri, [(0, 8), (0, 8)]) for uri in uris])
            np.testing.assert_array_equal(drain(CPU, pipeline), [values] * 2)
        assert pipeline.stats().array_meta_misses == 24
        assert 4 <= pipeline._reader._engine._parts.catalog._files.count <= 6


@pytest.mark.parametrize(
    ("codecs", "spare"), [(BLOCKS, -MiB // 2), ([LITTLE], -MiB // 2), ([LITTLE], 64)]
)
@pytest.mark.usefixtures("emulator")
def test_gpu_cache_passes_over_a_chunk_too_large_for_a_wave(tmp_path, codecs, spare):
    settings = {"dtype": "u16", "max_gpu_memory_bytes": 5 * MiB, "gpu_cache_bytes": 3 * MiB}
    with pipeline_for(EMULATED, (8,), **settings) as pipeline:
        voxels = (pipeline._reader._engine.device.limits.lone_input_bytes - spare) // 2
        values = write(tmp_path, camera((voxels,)), (voxels,), codecs)
        for _ in range(2):
            pipeline.push([damacy.Sample(tmp_path, [(0, 8)])])
            np.testing.assert_array_equal(drain(EMULATED, pipeline), [values[:8]])
        assert pipeline.stats().gpu_cache_misses == 2
        if spare < 0:  # it took no room
            assert pipeline._reader._engine._parts.gpu_cache.free_bytes == 3 * MiB
