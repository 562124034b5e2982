"""Archives as tools write them, as they get damaged, and as they change."""

import io
import os
import struct
import subprocess
import zipfile
import zlib

import numpy as np
import pytest
from changing import TILES, gives, keep_times, read, write_blocks, write_in_place, write_moved
from cli_support import call_damacy
from format_helpers import LITTLE
from pipeline_helpers import CPU, MiB, check_crops, crops_of, pipeline_for, volume, write
from published import run_zip

import damacy
from damacy.store.kinds.plain import PlainStore


def files_of(folder):
    paths = sorted(path for path in folder.rglob("*") if path.is_file())
    return {str(path.relative_to(folder)): path.read_bytes() for path in paths}


def archive_of(files, method=zipfile.ZIP_STORED, comment=b""):
    with zipfile.ZipFile(out := io.BytesIO(), "w", method) as archive:
        archive.comment = comment
        for name, content in files.items():
            archive.writestr(zipfile.ZipInfo(name), content, method)
    return out.getvalue()


def saved(path, content):
    path.write_bytes(content)
    return path


@pytest.fixture(scope="module")
def array(tmp_path_factory):
    """Its files, and its values."""
    folder = tmp_path_factory.mktemp("array")
    values = write(folder, volume((32, 32)) % 16, (8, 8), [LITTLE])
    return files_of(folder), values


def under(prefix, files):
    return {prefix + name: content for name, content in files.items()}


@pytest.mark.parametrize(
    ("pack", "name", "paths"),
    [
        (lambda f: archive_of(under("a/b.zarr/", f)), "x.zip", ["", "/a/b.zarr", "/zarr.json"]),
        (lambda f: archive_of(under("c/", f)), "x.ZIP", ["", "/c"]),  # a top named as chunks are
        (lambda f: archive_of(under("./", f)), "download", [""]),
        (lambda f: archive_of(under("t/a/", f) | under("t/b/", f)), "x.bin", ["/a", "/t/b"]),
        (lambda f: archive_of(under("t/", f) | under("__MACOSX/t/", f)), "x.zip", [""]),
        (lambda f: archive_of(under("é %/", f) | under("b/", f)), "x.zip", ["/é %"]),
        (lambda f: archive_of(under("t/", f)).replace(b"t/c/", b"t\\c\\"), "x.zip", [""]),
        (lambda f: b"#!/bin/sh\n" + archive_of(f), "x.zip", [""]),
        (lambda f: archive_of(f, comment=b"PK\5\6" + b"x" * 40) + bytes(100), "x.ozx", [""]),
    ],
    ids=["top", "top-c", "dot", "any-name", "macos", "utf8", "windows", "prefix", "comment"],
)
def test_paths_lead_to_the_array(pack, name, paths, array, tmp_path):
    path = saved(tmp_path / name, pack(array[0]))
    for inner in paths:
        assert np.array_equal(damacy.open(f"{path}{inner}").read(), array[1])
        check_crops(CPU, f"{path}{inner}", array[1], TILES)


def test_a_folder_that_is_named_as_an_archive_is_a_folder(tmp_path):
    values = write(tmp_path / "x.zip/@a/b.json", volume((32, 32)), (8, 8))
    check_crops(CPU, tmp_path / "x.zip/@a/b.json", values, TILES)


@pytest.mark.parametrize("level", ["-0", "-9"])
def test_a_streamed_archive_has_sizes_after_each_member(level, tmp_path):
    values = write(tmp_path / "a", volume((32, 32)) % 16, (8, 8), [LITTLE])
    content = run_zip(tmp_path, "-r", level, "-", "a", stdout=subprocess.PIPE).stdout
    check_crops(CPU, saved(tmp_path / "a.zip", content), values, TILES)


def test_the_last_of_a_name_counts(array, tmp_path):
    path, values = saved(tmp_path / "a.zip", archive_of(array[0])), array[1].copy()
    with zipfile.ZipFile(path, "a") as archive, pytest.warns(UserWarning, match="Duplicate"):
        archive.writestr("c/0/0", bytes(128))
    values[:8, :8] = 0
    check_crops(CPU, path, values, TILES)


def test_data_starts_after_the_local_extra_field(array, tmp_path):
    with zipfile.ZipFile(tmp_path / "a.zip", "w") as archive:
        for number, (name, content) in enumerate(array[0].items()):
            info = zipfile.ZipInfo(name)
            info.extra = struct.pack("<HH", 0xD935, number % 3) + bytes(number % 3)
            archive.writestr(info, content)
            info.extra = b""  # in the directory
    check_crops(CPU, tmp_path / "a.zip", array[1], TILES)


def test_members_cost_no_request_each(array, tmp_path, monkeypatch):
    path, reads, real = saved(tmp_path / "a.zip", archive_of(array[0])), [], PlainStore.read_range
    keep_times(tmp_path)
    monkeypatch.setattr(PlainStore, "read_range", lambda *a: reads.append(a) or real(*a))
    opened = damacy.open(path)
    assert len(reads) == 5  # the end, the directory, all names, one local header, the metadata
    assert np.array_equal(opened.read(), array[1])
    assert len(reads) == 7  # not the directory again


def test_offsets_past_4_gib(array, tmp_path):
    with open(tmp_path / "a.zip", "wb") as file:
        file.seek(5 << 30)  # a hole, which takes no room
        with zipfile.ZipFile(file, "w") as archive:
            for name, content in array[0].items():
                archive.writestr(name, content)
    check_crops(CPU, tmp_path / "a.zip", array[1], TILES)


def test_only_the_wanted_part_of_a_member_is_read(tmp_path):
    values = write(tmp_path / "a", volume((512, 512)), (512, 512), [LITTLE])
    path = saved(tmp_path / "a.zip", archive_of(files_of(tmp_path / "a")))
    with pipeline_for(CPU, (8, 8), dtype="uint16") as pipeline:
        assert gives(CPU, pipeline, path, values, TILES[:1])
        assert pipeline.stats().bytes_from_storage <= values.nbytes / 16


def test_names_do_not_leave_the_archive(array, tmp_path):
    write(tmp_path / "outside", volume((32, 32)), (8, 8))
    group = {"zarr.json": b'{"zarr_format": 3, "node_type": "group"}'}
    files = group | under("a/", array[0]) | under("../outside/", array[0])
    assert list(damacy.open(saved(tmp_path / "a.zip", archive_of(files)))) == ["a"]
    with pytest.raises(damacy.NotFound):
        damacy.open(saved(tmp_path / "b.zip", archive_of(group)) / "../outside")


@pytest.mark.parametrize("folder", ["a.zarr/", ""])
def test_an_archive_of_a_folder_above_the_working_one(array, tmp_path, folder):
    """`zip -r` keeps the ../ of what it is given, and unzip drops it."""
    path = saved(tmp_path / "a.zip", archive_of(under(f"../../{folder}", array[0])))
    assert np.array_equal(damacy.open(path).read(), array[1])


def with_field(content, name, offset, value):
    """Changes a field of the directory's entry."""
    start = content.rindex(name.encode()) - 46 + offset
    return content[:start] + value + content[start + len(value) :]


def too_many(files):
    content = archive_of(files)
    end = struct.pack("<4sQ4x8xQQQQ", b"PK\6\6", 44, 2**40, 2**40, 2**45, 0)
    return content[:-22] + end + struct.pack("<4s4xQI", b"PK\6\7", 0, 1) + content[-22:]


@pytest.mark.parametrize(
    ("pack", "error", "words"),
    [
        (lambda f: archive_of(f)[:-200], damacy.DecodeError, "cut short"),
        (lambda f: b"", damacy.DecodeError, "cut short, or is no zip"),
        (lambda f: archive_of(f)[100:], damacy.DecodeError, "bytes are missing"),
        (lambda f: archive_of(f, zipfile.ZIP_BZIP2), damacy.DecodeError, "bzip2; pack it again"),
        (lambda f: archive_of({"readme": b""}), damacy.NotFound, "holds no zarr.json"),
        (too_many, damacy.BudgetExceeded, "limits are 20000000"),
    ],
    ids=["cut", "empty", "headless", "bzip2", "no-zarr", "too-many"],
)
def test_a_refusal_names_its_cause(pack, error, words, array, tmp_path):
    with pytest.raises(error, match=words):
        damacy.open(saved(tmp_path / "a.zip", pack(array[0])))


def test_an_encrypted_archive_is_named(tmp_path):
    write(tmp_path / "a", volume((32, 32)), (8, 8))
    run_zip(tmp_path, "-r", "-P", "password", "a.zip", "a")
    with pytest.raises(damacy.DecodeError, match="is encrypted"):
        damacy.open(tmp_path / "a.zip")


def test_a_member_does_not_inflate_past_its_declared_size(array, tmp_path):
    content = archive_of(array[0] | {"c/0/0": bytes(64 * MiB)}, zipfile.ZIP_DEFLATED)
    content = with_field(content, "c/0/0", 24, struct.pack("<I", 128))
    content = with_field(content, "c/0/0", 16, struct.pack("<I", zlib.crc32(bytes(128))))
    with pytest.raises(damacy.StorageError, match="not inflate to the 128 bytes that it declares"):
        damacy.open(saved(tmp_path / "a.zip", content)).read()


def test_a_member_is_compared_with_its_checksum(array, tmp_path):
    chunk = array[0]["c/1/2"]
    content = archive_of(array[0]).replace(chunk, b"\xff" + chunk[1:])
    finished = call_damacy("verify", saved(tmp_path / "a.zip", content))
    assert finished.returncode == 1
    assert "c/1/2 does not match its checksum" in finished.stdout
    with pytest.raises(damacy.DecodeError, match=r"c/1/2 is damaged: .* checksum in its archive"):
        damacy.open(tmp_path / "a.zip").read()


@pytest.mark.parametrize("method", [zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED])
def test_mutations_give_a_typed_error_or_right_values(method, tmp_path):
    values = write(tmp_path / "a", volume((8, 16)) % 16 + 1, (8, 8), [LITTLE])
    sound, rng = archive_of(files_of(tmp_path / "a"), method), np.random.default_rng(method)
    outcomes = set()
    for number in range(int(os.environ.get("DAMACY_TEST_MUTATIONS", 30))):
        content = bytearray(sound)
        content[rng.integers(len(content))] ^= 1 << rng.integers(8)
        path = saved(tmp_path / f"{number}.zip", content[: None if number % 10 else -number - 1])
        try:
            found = damacy.open(path).read()
        except damacy.DamacyError as error:
            assert "internal error" not in str(error)
            outcomes.add("error")
            continue
        assert np.array_equal(found, values), number
        outcomes.add("right")
    assert outcomes == {"error", "right"}


@pytest.mark.parametrize("method", [zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED])
@pytest.mark.parametrize("same_times", [False, True])
@pytest.mark.parametrize("layout", ["reordered", "moved", "blocks"])
def test_a_rewritten_archive_gives_old_or_new_voxels_or_an_error(
    layout, same_times, method, tmp_path
):
    """Each version has the same size, and its members or their parts in other places."""
    versions, boxes = [], TILES if layout != "blocks" else [[(0, 8), (0, 8)], [(300, 308), (0, 8)]]
    for version in 0, 1:
        folder = tmp_path / str(version)
        if layout == "reordered":
            values = write_in_place(folder, version, shards=None)
        else:
            values = (write_moved if layout == "moved" else write_blocks)(folder, version)
        files = dict(sorted(files_of(folder).items(), reverse=bool(version)))
        versions.append((archive_of(files, method), crops_of(values, boxes)))

    path = tmp_path / "a.zip"
    for cache in 0, MiB:
        os.utime(saved(path, versions[0][0]), (1, 1))
        with pipeline_for(CPU, (8, 8), dtype="uint16", host_cache_bytes=cache) as pipeline:
            assert np.array_equal(read(CPU, pipeline, path, boxes[:1]), versions[0][1][:1])
            os.utime(saved(path, versions[1][0]), (1, 1) if same_times else (2, 2))
            try:
                found = read(CPU, pipeline, path, boxes)
            except damacy.StorageError as error:
                assert "changed while in use" in str(error)
                continue
            for row, crop in enumerate(found):
                assert any(np.array_equal(crop, crops[row]) for _, crops in versions)


def test_a_loader_goes_on_with_the_new_archive(tmp_path):
    from training_data import loader_for

    path = tmp_path / "a.zip"

    def rewrite(version):
        values = write_in_place(tmp_path / str(version), version, shards=None)
        os.utime(saved(path, archive_of(files_of(tmp_path / str(version)))), (version, version))
        return values

    values = rewrite(1)
    with loader_for(damacy.Tiles(path, (32, 32)), 1) as loader:
        assert np.array_equal(next(iter(loader))["image"][0], values)
        os.chmod(path, 0o600)  # which is no change
        assert np.array_equal(next(iter(loader))["image"][0], values)
        values = rewrite(2)
        with pytest.raises(damacy.StorageError, match="changed while in use"):
            list(loader)
        assert np.array_equal(next(iter(loader))["image"][0], values)


def test_a_deflated_shard_is_not_read_by_its_old_index_once_the_directory_is_new(tmp_path):
    path = tmp_path / "a.zip"

    def rewrite(version):
        values = write_moved(tmp_path / str(version), version)
        files = files_of(tmp_path / str(version))
        content = archive_of(under("a/", files) | under("b/", files), zipfile.ZIP_DEFLATED)
        os.utime(saved(path, content.ljust(20000, b"\0")), (1, 1))
        return values

    values = rewrite(0)
    with pipeline_for(CPU, (8, 8), dtype="uint16") as pipeline:
        assert gives(CPU, pipeline, path / "a", values, TILES[5:6])
        values = rewrite(1)
        assert gives(CPU, pipeline, path / "b", values, TILES[5:6])
        with pytest.raises(damacy.StorageError, match="changed while in use"):
            read(CPU, pipeline, path / "a", TILES[5:6])
