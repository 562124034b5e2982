"""Files that change during a run give the old voxels, the new ones, or an error."""

import os
import shutil
import time

import numpy as np
import pytest
import zarr
from changing import (
    CORNER,
    TILE,
    TILES,
    gives,
    keep_times,
    read,
    write_blocks,
    write_in_place,
    write_moved,
)
from format_helpers import LITTLE
from pipeline_helpers import CPU, MiB, pipeline_for, volume, write

import damacy
from damacy.engine.doubts import Doubts
from damacy.plugins.files.status import look_up
from damacy.store.catalog import changes

CACHES = [{"host_cache_bytes": MiB}, {"gpu_cache_bytes": MiB}]


def tiles_pipeline(device=CPU, batch=16, **fields):
    return pipeline_for(device, TILE, batch, dtype="uint16", drop_last=False, **fields)


def tiles_loader(uri, **options):
    fields = {"image": damacy.Field(dtype="uint16")}
    sampler = damacy.Tiles(str(uri), TILE)
    return damacy.Loader(sampler, 16, fields=fields, device="cpu", output="numpy", **options)


def is_all_of(loader, values):
    (crops,) = [np.array(batch["image"]) for batch in loader]
    return np.array_equal(crops, [values[y[0] : y[1], x[0] : x[1]] for y, x in TILES])


def test_shard_with_its_size_and_time_kept_is_not_read_with_the_old_index(device, tmp_path):
    old = write_moved(tmp_path, 0)
    keep_times(tmp_path)
    with tiles_pipeline(device) as pipeline:
        assert gives(device, pipeline, tmp_path, old)
        write_moved(tmp_path, 1)
        keep_times(tmp_path)
        with pytest.raises(damacy.StorageError, match=r"changed while in use .* shard index"):
            read(device, pipeline, tmp_path, TILES[1:])


def test_chunk_with_its_size_and_time_kept_is_not_read_with_the_old_block_table(tmp_path):
    old, size = write_blocks(tmp_path, 0), (tmp_path / "c/0/0").stat().st_size
    keep_times(tmp_path)
    with pipeline_for(CPU, (4, 64), dtype="uint16") as pipeline:
        assert gives(CPU, pipeline, tmp_path, old, CORNER)
        write_blocks(tmp_path, 1)
        keep_times(tmp_path)
        assert (tmp_path / "c/0/0").stat().st_size == size
        with pytest.raises(damacy.StorageError, match=r"changed while in use .* block table"):
            read(CPU, pipeline, tmp_path, CORNER)


def test_folder_that_is_swapped_for_another_is_noticed(tmp_path):
    old = write_moved(tmp_path / "0", 0)
    write_moved(tmp_path / "1", 1)
    keep_times(tmp_path)
    (link := tmp_path / "latest").symlink_to("0")
    with tiles_pipeline() as pipeline:
        assert gives(CPU, pipeline, link, old)
        link.unlink()
        link.symlink_to("1")
        with pytest.raises(damacy.StorageError, match="changed while in use"):
            read(CPU, pipeline, link, TILES[1:])


def test_shard_that_is_swapped_for_a_read_and_put_back_is_read_again(tmp_path, monkeypatch):
    old = write_moved(tmp_path / "0", 0)
    write_moved(tmp_path / "1", 1)
    keep_times(tmp_path)
    shard, aside, settle = tmp_path / "0/c/0/0", tmp_path / "aside", Doubts.settle

    def put_back_and_settle(*arguments):
        if aside.exists():
            aside.replace(shard)
        settle(*arguments)

    monkeypatch.setattr(Doubts, "settle", put_back_and_settle)
    while look_up([str(shard)])[0].version.is_weak:
        time.sleep(0.01)
    with tiles_pipeline() as pipeline:
        assert gives(CPU, pipeline, tmp_path / "0", old, TILES[1:])
        shard.replace(aside)
        (tmp_path / "1/c/0/0").replace(shard)
        assert gives(CPU, pipeline, tmp_path / "0", old, TILES[1:])


def copy_over(path):
    shutil.copy2(path, f"{path}.new")
    os.replace(f"{path}.new", path)


@pytest.mark.parametrize("cache", [{}, *CACHES], ids=str)
@pytest.mark.parametrize("touch", [copy_over, lambda path: path.chmod(0o444)])
@pytest.mark.parametrize(
    ("writer", "first", "then"),
    [(write_moved, TILES[1:5], TILES[1:]), (write_blocks, CORNER, CORNER * 3)],
    ids=["shard", "blosc"],
)
def test_another_inode_or_ctime_is_no_alarm(tmp_path, writer, first, then, touch, cache):
    values, shape = writer(tmp_path, 0), [stop - start for start, stop in first[0]]
    with pipeline_for(CPU, shape, 1, dtype="uint16", **cache) as pipeline:
        assert gives(CPU, pipeline, tmp_path, values, first)
        touch(tmp_path / "c/0/0")
        while look_up([f"{tmp_path}/c/0/0"])[0].version.is_weak:  # which no look can settle
            time.sleep(0.01)
        for _ in range(3):
            pipeline.stats_reset()
            assert gives(CPU, pipeline, tmp_path, values, then)
        assert pipeline.stats().metadata_backend_read_jobs == 0  # the doubt is settled


@pytest.mark.parametrize("cache", CACHES, ids=str)
@pytest.mark.parametrize("shards", [(32, 32), (16, 16), None], ids=str)
def test_batch_does_not_mix_cached_chunks_with_newer_ones(device, tmp_path, shards, cache):
    old = write_in_place(tmp_path, 0, shards)
    keep_times(tmp_path)
    with tiles_pipeline(device, **cache) as pipeline:
        assert gives(device, pipeline, tmp_path, old, TILES[:5])
        new = write_in_place(tmp_path, 1, shards)
        keep_times(tmp_path)
        assert gives(device, pipeline, tmp_path, new, TILES * 3)


@pytest.mark.parametrize("shards", [None, (32, 32), (16, 16)], ids=str)
def test_chunks_written_later_are_in_the_next_pass(tmp_path, shards):
    values = np.arange(1, 1025, dtype="uint16").reshape(32, 32)
    part = write(tmp_path, values, TILE, shards=shards, box=np.s_[:8])
    with tiles_loader(tmp_path) as loader:
        assert is_all_of(loader, part)
        assert "12 absent" in str(loader.stats())
        write(tmp_path, values, TILE, shards=shards)
        assert is_all_of(loader, values)
        assert loader.stats().chunks_absent == 12


def test_chunks_written_later_are_found_within_one_endless_pass(tmp_path, monkeypatch):
    monkeypatch.setattr(changes, "_ROUND_S", 0)
    write(tmp_path, np.ones((16, 8), "uint16"), TILE, box=np.s_[:8])
    sample = damacy.Sample(str(tmp_path), [(8, 16), (0, 8)])
    with tiles_pipeline(batch=1) as pipeline:
        pipeline.push(sample for _ in range(500))
        with pipeline.pop() as batch:
            assert not np.from_dlpack(batch).any()
        write(tmp_path / "whole", np.ones((16, 8), "uint16"), TILE)
        (tmp_path / "whole/c/1").rename(tmp_path / "c/1")  # or a batch could find half a file
        assert read(CPU, pipeline, tmp_path, [])[-1].all()


def test_pass_after_a_change_has_failed_a_batch_reads_the_new_files(tmp_path):
    old = write_in_place(tmp_path, 0, (16, 16))
    keep_times(tmp_path)
    with tiles_loader(tmp_path) as loader:
        assert is_all_of(loader, old)
        new = write_in_place(tmp_path, 1, (16, 16))
        with pytest.raises(damacy.StorageError, match="changed while in use"):
            list(loader)
        assert is_all_of(loader, new)


def test_skipping_loses_no_sample_to_a_change(tmp_path):
    old = write_in_place(tmp_path, 0, (16, 16))
    keep_times(tmp_path)
    with tiles_loader(tmp_path, on_error="skip") as loader:
        assert is_all_of(loader, old)
        assert is_all_of(loader, write_in_place(tmp_path, 1, (16, 16)))


def test_removed_file_never_turns_into_fill(tmp_path):
    values = write_in_place(tmp_path, 0, (16, 16))
    with tiles_loader(tmp_path) as loader:
        assert is_all_of(loader, values)
        (tmp_path / "c/1/1").unlink()
        for _ in range(3):
            with pytest.raises(damacy.StorageError, match="c/1/1"):
                list(loader)


@pytest.mark.parametrize(
    ("shape", "chunks", "dtype"),
    [((32, 32), (8, 8), "int16"), ((32, 32), (4, 16), "uint16"), ((24, 32), (8, 8), "uint16")],
)
def test_array_made_anew_is_not_read_with_the_old_metadata(tmp_path, shape, chunks, dtype):
    old = write_in_place(tmp_path / "a", 0, None)
    with tiles_pipeline() as pipeline:
        assert gives(CPU, pipeline, tmp_path / "a", old, TILES[:1])
        shutil.rmtree(tmp_path / "a")
        write(tmp_path / "a", volume(shape, dtype), chunks, [LITTLE])
        with pytest.raises(damacy.StorageError, match="make a new loader or pipeline"):
            read(CPU, pipeline, tmp_path / "a", TILES[1:2])


def write_packed(folder, zarr_format, scale):
    values = (np.arange(16) / scale).astype("i2")
    options = {"zarr_format": zarr_format, "attributes": {"scale_factor": scale}, "fill_value": -1}
    return zarr.create_array(folder, data=values, chunks=(4,), overwrite=True, **options)


def decoding_loader(source):
    sampler, fields = damacy.Tiles(source, (4,)), {"image": damacy.Field(decode_cf=True)}
    return damacy.Loader(sampler, 1, fields=fields, device="cpu", output="numpy")


def decoded(loader):
    return [value for batch in loader for value in batch["image"].flat]


@pytest.mark.parametrize("zarr_format", [2, 3])
def test_array_packed_anew_is_not_decoded_with_the_old_packing(tmp_path, zarr_format):
    array = write_packed(tmp_path, zarr_format, 0.5)
    opened = damacy.open(tmp_path)
    array.attrs["units"] = "K"
    keep_times(tmp_path)
    with decoding_loader(opened) as running, decoding_loader(opened) as unused:
        assert decoded(running) == list(range(16))
        write_packed(tmp_path, zarr_format, 0.125)
        with pytest.raises(damacy.StorageError, match="changed while in use"):
            decoded(running)
        for loader in running, unused:
            with pytest.raises(damacy.StorageError, match="another scale_factor"):
                decoded(loader)


def test_late_failure_of_the_last_pass_does_not_keep_the_next_from_new_files(tmp_path, monkeypatch):
    kind, look_again = changes.Changes, changes.Changes.look_again
    array = write_packed(tmp_path, 3, 0.5)
    with decoding_loader(tmp_path) as loader:
        assert decoded(loader) == list(range(16))
        array[:] = 0
        with pytest.raises(damacy.StorageError, match="changed while in use"):
            decoded(loader)
        # As when a batch that the failed pass had read ahead ends only now.
        monkeypatch.setattr(kind, "look_again", lambda it: look_again(it) or it.note_change())
        assert decoded(loader) == [0] * 16


def test_array_made_anew_with_its_axes_exchanged_is_not_read(tmp_path):
    values = write(tmp_path, volume((32, 32)), TILE, dimension_names=["y", "x"])
    with tiles_pipeline() as pipeline:
        assert gives(CPU, pipeline, tmp_path, values, TILES[:1])
        write(tmp_path, values.T, TILE, dimension_names=["x", "y"])
        with pytest.raises(damacy.StorageError, match="order of axes"):
            read(CPU, pipeline, tmp_path, TILES[1:2])


def test_array_may_grow_and_gain_attributes(tmp_path):
    values = volume((64, 32))
    write(tmp_path, values[:32], TILE)
    with tiles_pipeline() as pipeline:
        assert gives(CPU, pipeline, tmp_path, values, TILES[:1])
        write(tmp_path, values, TILE, attributes={"note": "appended"})
        assert gives(CPU, pipeline, tmp_path, values, TILES[1:])
