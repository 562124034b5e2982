"""Kerchunk references: their forms, what they may reach, and files that change under them."""

import base64
import json
import os
import shutil
import sys
import uuid

import numpy as np
import pytest
from changing import TILES, gives, keep_times, read
from pipeline_helpers import CPU, check_crops, pipeline_for, volume
from published import own_reader, references_of, s3_options, weather

import damacy
from damacy.store.kinds import plain
from damacy.store.kinds.references import parquet

VALUES = volume((32, 32)) | 1
ZARRAY = {"zarr_format": 2, "shape": [32, 32], "chunks": [8, 32], "dtype": "<u2", "order": "C"}
ZARRAY |= {"compressor": None, "filters": None, "fill_value": 0}


def references_to(url):
    """Of a file that holds VALUES."""
    return {".zarray": json.dumps(ZARRAY)} | {f"{n}.0": [str(url), 512 * n, 512] for n in range(4)}


def saved(folder, document, name="refs.json"):
    (folder / "data.bin").write_bytes(VALUES.tobytes())
    (folder / name).write_text(json.dumps(document))
    return folder / name


def test_hdf5_with_groups_filters_and_holes(tmp_path):
    import h5py

    values = volume((32, 32), "int32")
    with h5py.File(tmp_path / "a.h5", "w") as file:
        chunks = {"chunks": (10, 12), "compression": "gzip"}
        file.create_dataset("g/shuffled", data=values, shuffle=True, **chunks)
        file.create_dataset("g/big", data=values.astype(">i4"))
        file.create_dataset("holes", values.shape, "i4", fillvalue=7, **chunks)[:10] = values[:10]
        file["scalar"] = 3.5
    group = damacy.open(saved(tmp_path, references_of(tmp_path / "a.h5")))
    with h5py.File(tmp_path / "a.h5") as file:
        for name in "g/shuffled", "g/big", "holes", "scalar":
            assert np.array_equal(group[name].read(), file[name][...]), name


def test_sel_finds_labels_that_netcdf_spells_out(tmp_path):
    import xarray

    data = xarray.Dataset({"t": ("station", [1, 2, 3])}, {"station": ["Oslo", "Ås", "Bergen"]})
    data.to_netcdf(tmp_path / "a.nc", format="NETCDF4_CLASSIC")
    group = damacy.open(saved(tmp_path, references_of(tmp_path / "a.nc")))
    assert group.sel(station=["Ås", "Oslo"])["t"].read().tolist() == [2, 1]


@pytest.mark.parametrize("name", ["refs.json", "refs.parquet"])
def test_virtualizarr_writes_them(name, published, tmp_path):
    virtualizarr = pytest.importorskip("virtualizarr")
    from obspec_utils.registry import ObjectStoreRegistry
    from obstore.store import LocalStore

    source = published("json").with_name("data.nc")
    registry, parser = (
        ObjectStoreRegistry({"file://": LocalStore()}),
        virtualizarr.parsers.HDFParser,
    )
    virtual = virtualizarr.open_virtual_dataset(source.as_uri(), registry, parser())
    virtual.vz.to_kerchunk(str(tmp_path / name), format=name[5:])
    group, theirs = damacy.open(tmp_path / name), own_reader(published("json"))
    for each in "wind", "heat", "y":
        assert np.array_equal(group[each].read(), theirs[each][...])


def test_version_0_with_inline_data_whole_files_and_metadata_as_objects(tmp_path):
    (tmp_path / "one chunk").write_bytes(VALUES[8:16].tobytes())
    document = references_to(tmp_path / "data.bin") | {
        ".zarray": ZARRAY,
        "0.0": "base64:" + base64.b64encode(VALUES[:8].tobytes()).decode(),
        "1.0": [(tmp_path / "one chunk").as_uri()],
        "2.0": "a" * 512,
    }
    values = VALUES.copy()
    values[16:24] = 0x6161
    check_crops(CPU, saved(tmp_path, document), values, TILES)


def test_templates_and_generated_references_are_substituted(tmp_path):
    for number in 2, 3:
        (tmp_path / f"part{number}").write_bytes(VALUES[8 * number :][:8].tobytes())
    refs = dict(list(references_to("{{ u }}/{{f}}").items())[:3])
    rule = {
        "key": "{{i}}.0",
        "url": "{{u}}/part{{i}}",
        "dimensions": {"i": {"start": 2, "stop": 4}},
    }
    templates = {"u": str(tmp_path), "f": "data.bin"}
    document = {"refs": refs, "gen": [rule], "templates": templates, "version": 1}
    check_crops(CPU, saved(tmp_path, document, "index"), VALUES, TILES)


@pytest.mark.parametrize("url", ["{{ 1 + 1 }}", "{{u.__class__}}", "{{f(c='x')}}", "{{f}}"])
def test_templates_are_never_evaluated(url, tmp_path):
    document = {"version": 1, "templates": {"u": "a", "f": "{{c}}"}, "refs": references_to(url)}
    with pytest.raises(damacy.DecodeError, match="never evaluated"):
        damacy.open(saved(tmp_path, document)).read()


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_json_may_be_cut_into_pieces_anywhere(encoding, tmp_path, monkeypatch):
    monkeypatch.setattr(plain, "_PIECE_BYTES", 97)
    refs = references_to(tmp_path / "data.bin") | {".zattrs": {"é": ['"],' * 9000]}}
    refs |= {f"other/{n}": ["x", n, 1] for n in range(999)}
    path = saved(tmp_path, {})
    text = json.dumps({"version": 1, "refs": refs}, indent=1, ensure_ascii=False)
    path.write_text(text.replace("/", "\\/"), encoding, newline="\r\n")
    array = damacy.open(path)
    assert array.attrs == refs[".zattrs"]
    assert np.array_equal(array.read(), VALUES)


def test_a_relative_path_is_found_beside_it_or_here(tmp_path, monkeypatch):
    path = saved(tmp_path, references_to("data.bin"))
    (tmp_path / "here").mkdir()
    monkeypatch.chdir(tmp_path / "here")
    check_crops(CPU, path, VALUES, TILES)
    shutil.copy(tmp_path / "data.bin", "data.bin")
    with pytest.raises(damacy.InvalidArgument, match=r"both .* exist"):
        damacy.open(path).read()
    os.remove(tmp_path / "data.bin")
    check_crops(CPU, path, VALUES, TILES)


ENDLESS = {"key": "{{i}}", "url": "u", "dimensions": {"i": {"stop": 10**12}}}


@pytest.mark.parametrize(
    ("change", "error", "words"),
    [
        ({"0.0": ["absent", 0, 512]}, damacy.StorageError, "absent, which does not exist"),
        ({"0.0": ["data.bin", 2000, 512]}, damacy.StorageError, "2000 to 2512 .* has 2048"),
        ({"0.0": ["data.bin", -1, 512]}, damacy.DecodeError, "must be inline data"),
        ({"0.0": ["data.bin", 0]}, damacy.DecodeError, "must be inline data"),
        ({"0.0": "base64:?"}, damacy.DecodeError, "must be inline data"),
        ({"0.0": ["store:///etc/passwd", 0, 512]}, damacy.InvalidArgument, "not allowed"),
        ({"0.0": ["abfs://c@127.0.0.1/k", 0, 512]}, damacy.InvalidArgument, "not allowed"),
        ({"version": 2}, damacy.DecodeError, "version is 2"),
        ({"gen": [ENDLESS]}, damacy.BudgetExceeded, "limit of 20000000"),
        ({"gen": [3]}, damacy.DecodeError, "malformed"),
    ],
)
def test_a_bad_reference_is_an_error_and_never_fill(change, error, words, tmp_path):
    with pytest.raises(error, match=words):
        damacy.open(saved(tmp_path, references_to("data.bin") | change)).read()


def test_too_large_a_file_is_refused_unread(tmp_path):
    os.truncate(saved(tmp_path, {}), 5 << 30)
    with pytest.raises(damacy.BudgetExceeded, match="Parquet"):
        damacy.open(tmp_path / "refs.json")


@pytest.mark.parametrize("scheme", ["s3", "http"])
def test_a_document_from_a_server_keeps_to_its_bucket_or_server(scheme, s3_server, tmp_path):
    prefix, bucket, options = uuid.uuid4().hex, s3_server.store("public"), s3_options(s3_server)
    roots = {"s3": f"s3://public/{prefix}", "http": f"{s3_server.endpoint}/public/{prefix}"}
    own, other = roots.pop(scheme), roots.popitem()[1]
    bucket.put(f"{prefix}/data.bin", VALUES.tobytes())
    saved(tmp_path, {})
    os.symlink(tmp_path / "data.bin", (tmp_path / "allowed").mkdir() or tmp_path / "allowed/link")

    def read_through(url, allowed=None):
        bucket.put(f"{prefix}/refs.json", json.dumps(references_to(url)).encode())
        given = options | {"allowed_targets": allowed}
        return damacy.open(f"{own}/refs.json", storage_options=given).read()

    for url in f"{own}/data.bin", "data.bin":
        assert np.array_equal(read_through(url), VALUES)
    for url, place in (f"{other}/data.bin", other), (f"file://{tmp_path}/data.bin", tmp_path):
        with pytest.raises(damacy.InvalidArgument, match="allowed_targets"):
            read_through(url)
        assert np.array_equal(read_through(url, [place]), VALUES)
    for url, place in [
        (f"{other}/data.bin", other[:-1]),
        (f"{other}/x/../data.bin", f"{other}/x"),
        (f"{own}/../{prefix}/data.bin", tmp_path),
        (f"{tmp_path}/allowed/../data.bin", tmp_path / "allowed"),
        (f"{tmp_path}/allowed/link", tmp_path / "allowed"),
    ]:
        with pytest.raises(damacy.InvalidArgument, match="not allowed"):
            read_through(url, [place])


@pytest.mark.parametrize("with_references", [False, True])
@pytest.mark.parametrize("was_read", [False, True])
def test_a_rewritten_file_is_not_read_by_old_references(was_read, with_references, tmp_path):
    document = references_to("data.bin") | {"3.0": ["last.bin", 0, 512]}
    path = saved(tmp_path, document)
    (tmp_path / "last.bin").write_bytes(VALUES[24:].tobytes() + bytes(512))
    keep_times(tmp_path)
    with pipeline_for(CPU, (8, 8), dtype="uint16") as pipeline:
        assert gives(CPU, pipeline, path, VALUES, TILES[: 13 if was_read else 1])
        os.chmod(tmp_path / "data.bin", 0o600)  # which is no change
        assert gives(CPU, pipeline, path, VALUES, TILES[:12])
        (tmp_path / "last.bin").write_bytes(bytes(512) + VALUES[24:].tobytes())
        if with_references:
            os.utime(tmp_path / "last.bin", (2, 2))
            path.write_text(json.dumps(document | {"3.0": ["last.bin", 512, 512]}))
        with pytest.raises(damacy.StorageError, match="changed while in use"):
            read(CPU, pipeline, path, TILES[12:])


def test_a_loader_does_not_take_up_a_rewritten_file(tmp_path):
    from training_data import loader_for

    path = saved(tmp_path, references_to("data.bin"))
    keep_times(tmp_path)
    with loader_for(damacy.Tiles(path, (32, 32)), 1) as loader:
        list(loader)
        (tmp_path / "data.bin").write_bytes(VALUES.tobytes()[::-1])
        os.utime(tmp_path / "data.bin", (2, 2))
        for _ in range(3):
            with pytest.raises(damacy.StorageError, match="changed while in use"):
                list(loader)


def test_parquet_is_read_by_part(published, monkeypatch):
    uris, real = [], parquet._read_columns
    monkeypatch.setattr(parquet, "_read_columns", lambda *a: uris.append(a[0]) or real(*a))
    wind = damacy.open(published("parquet"))["wind"]
    assert not uris
    check_crops(CPU, wind.uri, weather().wind.values, [[(5, 6), (30, 40), (0, 48)]])
    assert {uri.rpartition("/")[2] for uri in uris} <= {"refs.0.parq", "refs.2.parq"}
    assert len(uris) == len(set(uris))


def test_parquet_names_its_extra(published, monkeypatch):
    path = published("parquet")
    monkeypatch.setitem(sys.modules, "pyarrow.parquet", None)
    with pytest.raises(damacy.InvalidArgument, match=r"pip install 'damacy\[parquet\]'"):
        damacy.open(path)


@pytest.mark.parametrize("form", ["json", "parquet"])
def test_mutations_give_a_typed_error_or_what_its_own_reader_gives(form, published, tmp_path):
    source, rng, outcomes = published(form), np.random.default_rng(0), set()
    for number in range(int(os.environ.get("DAMACY_TEST_MUTATIONS", 15))):
        path = tmp_path / f"{number}{source.suffix}"
        (shutil.copy if form == "json" else shutil.copytree)(source, path)
        file = path if form == "json" else path / rng.choice([".zmetadata", "heat/refs.1.parq"])
        content = bytearray(file.read_bytes())
        content[rng.integers(len(content))] ^= 1 << rng.integers(8)
        file.write_bytes(content)
        try:
            found = damacy.open(path / "heat").read()
        except damacy.DamacyError as error:
            assert "internal error" not in str(error)
            outcomes.add("error")
            continue
        if not np.array_equal(found, own_reader(source)["heat"][...]):
            assert np.array_equal(found, own_reader(path)["heat"][...]), number
        outcomes.add("right")
    assert outcomes == {"error", "right"}
