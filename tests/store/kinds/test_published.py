"""Each form of a data set gives what its own reader gives, with all that works on plain Zarr."""

import json
import shutil
import uuid

import numpy as np
import pytest
from cli_support import call_damacy
from pipeline_helpers import CPU, MiB, check_crops, pipeline_for, random_boxes
from published import (
    FORMS,
    KINDS,
    SHAPE,
    lists_chunks,
    own_reader,
    plain,
    publish,
    s3_options,
    upload,
    weather,
)
from training_data import loader_for

import damacy

BOXES = random_boxes(np.random.default_rng(0), SHAPE, 12, (3, 21, 17))


@pytest.mark.parametrize("form", FORMS)
def test_crops_equal_those_of_its_own_reader(device, form, published):
    path = published(form)
    theirs = own_reader(path)
    assert np.array_equal(theirs["wind"][...], weather().wind)
    for name in "wind", "heat":
        check_crops(device, f"{path}/{name}", theirs[name][...], BOXES)


@pytest.mark.parametrize("form", FORMS)
def test_crops_from_s3_equal_those_of_its_own_reader(
    real_device, form, published, s3_server, tmp_path
):
    prefix, path = uuid.uuid4().hex, published(form)
    theirs, options = own_reader(path), s3_options(s3_server)
    if form in ("json", "parquet"):
        path = publish(form, tmp_path, weather(), f"s3://public/{prefix}")
    uri = f"{upload(s3_server, path.parent, prefix)}/{path.name}"
    assert set(damacy.open(uri, storage_options=options)) == set(theirs)
    for name in "wind", "heat":
        check_crops(real_device, f"{uri}/{name}", theirs[name][...], BOXES, storage_options=options)


@pytest.mark.parametrize("form", ["zarr-zip", "json", "icechunk"])
def test_the_disk_cache_serves_a_later_job(form, s3_server, tmp_path):
    if form == "icechunk" and not lists_chunks():
        pytest.skip("Icechunk 1 reads chunks itself")
    path = publish(form, tmp_path / "data", weather(), ".")
    uri = f"{upload(s3_server, path.parent, uuid.uuid4().hex)}/{path.name}/wind"
    options = {"storage_options": s3_options(s3_server), "disk_cache": tmp_path / "cache"}
    for from_disk in 0, weather().wind.nbytes:
        with loader_for(damacy.Tiles(uri, SHAPE), 1, **options) as loader:
            (batch,) = loader
            assert np.array_equal(batch["image"][0], weather().wind)
            assert loader.stats().bytes_from_disk == from_disk


@pytest.mark.parametrize("form", ["zarr-zip-shards", "zip-deflated", "json", "parquet", "icechunk"])
def test_a_web_server_needs_no_listings(form, published, s3_server, tmp_path):
    if form == "icechunk" and not lists_chunks():
        pytest.skip("Icechunk 1 has no client for web servers")
    prefix, path = f"{uuid.uuid4().hex}/a b", published(form)
    url = f"{s3_server.endpoint}/public/{prefix.replace(' ', '%20')}"
    if form in ("json", "parquet"):
        path = publish(form, tmp_path, weather(), url)
    upload(s3_server, path.parent, prefix)
    group = damacy.open(f"{url}/{path.name}")
    assert set(group) == {"wind", "heat", "time", "y"}
    assert np.array_equal(group["wind"].read(), weather().wind)


def batches_of(source, **options):
    crops = damacy.RandomCrops(source, {"time": 2, "y": 9, "x": 30}, 12, seed=1)
    fields = {"heat": damacy.Field(dtype="float32", decode_cf=True), "wind": damacy.Field()}
    return loader_for(crops, fields=fields, **options)


def values_of(batches):
    return [{name: value.tolist() for name, value in batch.items()} for batch in batches]


@pytest.fixture(scope="module")
def plain_batches(tmp_path_factory):
    with batches_of(plain(tmp_path_factory.mktemp("plain"), weather())) as loader:
        return values_of(loader)


@pytest.mark.parametrize("form", KINDS)
def test_batches_equal_those_of_the_plain_copy_and_resume(form, published, plain_batches):
    with batches_of(published(form)) as loader:
        first = values_of([next(iter(loader))])
        state = json.loads(json.dumps(loader.state_dict()))
    with batches_of(damacy.open(published(form))) as loader:
        loader.load_state_dict(state)
        assert first + values_of(loader) == plain_batches


@pytest.mark.parametrize("form", KINDS)
def test_a_view_finds_its_coordinates(form, published):
    wind = damacy.open(published(form) / "wind").sel(time=slice(6, 18))
    assert np.array_equal(wind.read(), weather().wind.sel(time=slice(6, 18)))


@pytest.mark.parametrize("form", KINDS)
def test_listed_samples_name_an_array_as_it_was_typed(form, published):
    samples = [damacy.Sample(published(form) / "wind", box) for box in BOXES[:2]]
    with loader_for(samples, 2) as loader:
        expected = weather().wind.values[tuple(slice(*axis) for axis in BOXES[1])]
        assert np.array_equal(next(iter(loader))["image"][1], expected)


@pytest.mark.parametrize("form", KINDS)
@pytest.mark.parametrize("cache", ["host_cache", "gpu_cache"])
def test_a_cache_gives_the_second_pass(form, cache, published):
    whole = damacy.Sample(published(form) / "wind", [(0, length) for length in SHAPE])
    with pipeline_for(CPU, SHAPE, dtype="uint16", **{f"{cache}_bytes": MiB}) as pipeline:
        for _ in range(2):
            pipeline.stats_reset()
            pipeline.push([whole])
            with pipeline.pop() as batch:
                assert np.array_equal(np.from_dlpack(batch)[0], weather().wind)
        stats = pipeline.stats()
    assert (stats.bytes_from_storage, getattr(stats, f"{cache}_hits")) == (0, 12)


@pytest.mark.parametrize(
    ("form", "movers"),
    [
        ("zarr-zip-shards", {"POSIX"}),
        ("zip-deflated", {"POSIX", "inflate"}),
        ("json", {"POSIX"}),
        ("parquet", {"POSIX"}),
        ("icechunk", {"POSIX"}),
    ],
)
def test_stats_say_what_read_the_chunks(form, movers, published):
    if form == "icechunk" and not lists_chunks():
        movers = {"Icechunk 1 (cannot list chunks)"}
    with loader_for(damacy.Tiles(published(form) / "wind", SHAPE), 1) as loader:
        assert len(list(loader)) == 1
        assert loader.stats().bytes_by_backend.keys() == movers


@pytest.mark.parametrize("form", KINDS)
def test_commands_take_it(form, published):
    path = published(form)
    for arguments, expected in [
        (["inspect", path], "wind  6"),
        (["verify", path], "12 chunks: 12 sound"),
        (["demo", path / "heat", "--device=cpu", "--seconds=0.01"], "all equal what zarr-python"),
    ]:
        finished = call_damacy(*arguments)
        assert finished.returncode == 0, finished.stdout + finished.stderr
        assert expected in finished.stdout


@pytest.mark.parametrize("form", KINDS)
def test_doctor_reads_a_chunk_of_it(form, published):
    from damacy.cli.doctor import store
    from damacy.cli.doctor.check import Case, Severity

    checks = list(store.data(Case(str(published(form)), "cpu", False, {}, 60)))
    assert [check.level for check in checks] == [Severity.OK] * 2, checks
    assert "chunks are read by" in checks[1].detail


@pytest.mark.parametrize("form", ["zip-stored-v2", "json", "icechunk"])
def test_a_failed_batch_is_replayed(form, tmp_path):
    path = publish(form, tmp_path / "data", weather())
    good = shutil.copytree(tmp_path / "data", tmp_path / "good")
    with pipeline_for(CPU, SHAPE) as pipeline:
        pipeline.push([damacy.Sample(path / "heat", [(0, length) for length in SHAPE])])
        pipeline.pop().release()
        for file in tmp_path.glob("data/*.[on]*"), tmp_path.glob("data/repo/chunks/*"):
            for each in file:
                each.write_bytes(b"")
        pipeline.push([damacy.Sample(path / "heat", [(0, length) for length in SHAPE])])
        with pytest.raises(damacy.DamacyError) as raised:
            pipeline.pop()
    record = raised.value.record
    assert ("/@" in record["arrays"][0]) == (form == "icechunk")
    (tmp_path / "record.json").write_text(json.dumps(record))
    assert call_damacy("replay", tmp_path / "record.json", "--device=cpu").returncode == 1
    shutil.copytree(good, tmp_path / "data", dirs_exist_ok=True)
    finished = call_damacy("replay", tmp_path / "record.json", "--device=cpu")
    assert finished.returncode == 0, finished.stdout + finished.stderr
    assert "12 sound" in finished.stdout and "Changed" not in finished.stdout
