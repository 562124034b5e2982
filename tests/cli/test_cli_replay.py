"""The record of a failed batch, and `damacy replay`."""

import json
import pickle
import random
import shlex
from pathlib import Path

import numpy as np
import pytest
from cli_support import call_damacy, error_of
from format_helpers import CRC32C, LITTLE, ZSTD
from pipeline_helpers import CPU, EMULATED, MiB, blosc, crops_of, pipeline_for, volume, write

import damacy
from damacy.cli.replay import command, reference, rerun
from damacy.diagnostics.replay import record as recording
from damacy.diagnostics.replay.reading import parse_record
from damacy.dtype import NUMPY_DTYPES, Dtype

VERSION_1 = Path(__file__).with_name("record-v1.json")
BOXES = [[(3, 19), (8, 40)], [(16, 32), (0, 32)]]
SECRET = "s3cr3tV4lue"


def failure(uri, boxes=BOXES, device=CPU, **fields):
    shape = [stop - start for start, stop in boxes[0]]
    with pipeline_for(device, shape, len(boxes), **fields) as pipeline:
        pipeline.push(damacy.Sample(uri, box) for box in boxes)
        with pytest.raises(damacy.DamacyError) as raised:
            pipeline.pop()
    return raised.value


def file_of(error):
    return Path(shlex.split(str(error).rpartition("\n")[2])[-1])


def spoil(path):
    """Gives what it held."""
    content = path.read_bytes()
    path.write_bytes(content[:12] + b"\xff" * (len(content) - 12))
    return content


def row(finished, label):
    return next(line[10:] for line in finished.stdout.splitlines() if line.startswith(label))


def replay_document(tmp_path, document, *arguments):
    (tmp_path / "edited.json").write_text(json.dumps(document))
    return call_damacy("replay", tmp_path / "edited.json", *arguments)


@pytest.fixture
def repaired(tmp_path):
    """The record of a batch whose damaged chunk has since been restored."""
    write(tmp_path / "array", volume(), (16, 16), (LITTLE, blosc("lz4")))
    content = spoil(chunk := tmp_path / "array/c/1/1")
    path = file_of(failure(tmp_path / "array", replay_dir=tmp_path / "records"))
    chunk.write_bytes(content)
    return path


def test_record_is_of_the_failing_batch_and_written_once(tmp_path, monkeypatch):
    write(tmp_path / "array", volume(), (16, 16), shards=(32, 48), codecs=(LITTLE, ZSTD, CRC32C))
    shard = bytearray((tmp_path / "array/c/0/0").read_bytes())
    start, nbytes = np.frombuffer(shard[-100:-4], "<u8").reshape(6, 2)[5].tolist()
    shard[start + 9] ^= 1
    (tmp_path / "array/c/0/0").write_bytes(shard)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("DAMACY_REPLAY_DIR", "my records")
    good, bad = np.s_[:8, :8], np.s_[20:28, 36:44]
    with pipeline_for(CPU, (8, 8)) as pipeline:
        pipeline.push(damacy.Sample("array", box) for box in [good, good, bad, bad])
        for _ in range(2):
            pipeline.pop().release()
        for _ in range(2):
            with pytest.raises(damacy.DecodeError) as raised:
                pipeline.pop()
    (path,) = (tmp_path / "my records").iterdir()
    record = raised.value.record
    assert file_of(raised.value) == path
    assert record == json.loads(path.read_text()) == pickle.loads(pickle.dumps(raised.value)).record
    assert path.stat().st_size < 2000
    assert (record["batch"]["number"], record["crops"][0]["box"]) == (2, [[20, 28], [36, 44]])
    assert record["arrays"] == [str(tmp_path / "array")]
    assert [(c["key"], c["range"]) for c in record["chunks"]] == [
        ("c/0/0", [start, start + nbytes])
    ]

    monkeypatch.chdir("/")
    finished = call_damacy("replay", path)
    assert finished.returncode == 1
    assert f"chunk (1, 2) of shard {tmp_path}/array/c/0/0 (bytes {start} to" in finished.stdout
    assert list(path.parent.iterdir()) == [path]


def test_no_file_without_a_folder_and_no_other_error_with_a_bad_one(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    error = failure("absent")
    assert (error.record["error"]["type"], error.record["chunks"]) == ("NotFound", [])
    assert not list(tmp_path.iterdir())
    Path("file").touch()
    error = failure("absent", replay_dir="file/records")
    assert isinstance(error, damacy.NotFound)
    assert "record could not be written" in str(error)


def test_error_that_ends_the_engine_has_the_batch_in_flight(tmp_path, monkeypatch):
    from damacy.devices.cpu.device import CpuDevice

    def fail(self, wave):
        raise MemoryError

    write(tmp_path, volume(), (16, 16))
    monkeypatch.setattr(CpuDevice, "plan_run", fail)
    record = failure(tmp_path).record
    assert record["error"]["type"] == "OutOfMemory"
    assert [list(map(tuple, crop["box"])) for crop in record["crops"]] == BOXES


@pytest.mark.parametrize(
    "uri",
    [
        f"http://user:{SECRET}@127.0.0.1:1/a.zarr",
        f"http://user:a/b@{SECRET}@127.0.0.1:1/a.zarr",
        f"http://{SECRET}@127.0.0.1:1/a.zarr",
        f"http://127.0.0.1:1/a.zarr?X-Amz-Signature={SECRET}&x=1",
        f"http://127.0.0.1:1/a.zarr#token={SECRET}",
        f"s3://key:{SECRET}@bucket/a.zarr",
        f"s3://bucket/a.zarr?X-Amz-Signature={SECRET}",
        f"az://container/a.zarr?sv=1&sig={SECRET}",
        f"abfss://container:{SECRET}@account/a.zarr",
        f"simplecache::s3://key:{SECRET}@bucket/a.zarr",
        Path(f"http://user:{SECRET}@127.0.0.1:1/a.zarr?sig={SECRET}//x"),
    ],
)
def test_record_holds_no_secret(tmp_path, uri):
    options = {
        "endpoint_url": "http://127.0.0.1:1",
        "access_key_id": f"id{SECRET}",
        "secret_access_key": SECRET,
        "az://container": {"sas_token": SECRET, "account_url": "http://127.0.0.1:1/name"},
        "http://127.0.0.1:1": {"headers": {"Authorization": SECRET}, "retries": 0},
    }
    text = file_of(failure(uri, storage_options=options, replay_dir=tmp_path)).read_text()
    assert SECRET not in text
    assert "a.zarr" in json.loads(text)["arrays"][0]
    # Also where no option gives it away as a secret.
    public = {"endpoint_url": "http://127.0.0.1:1", "account_url": "http://127.0.0.1:1/name"}
    error = failure(uri, storage_options=public | {"anonymous": True})
    assert SECRET not in json.dumps(error.record)


def test_record_of_a_large_batch_keeps_what_the_error_names(tmp_path, monkeypatch):
    monkeypatch.setattr(recording, "MAX_CROPS", 3)
    monkeypatch.setattr(recording, "MAX_CHUNKS", 2)
    for name in "a", "ab":
        write(tmp_path / name, volume(), (16, 16))
    spoil(tmp_path / "ab/c/1/2")
    samples = [damacy.Sample(tmp_path / name, np.s_[:32, :48]) for name in ["a"] * 9 + ["ab"]]
    with pipeline_for(CPU, (32, 48), 10, replay_dir=tmp_path) as pipeline:
        pipeline.push(samples)
        with pytest.raises(damacy.DecodeError) as raised:
            pipeline.pop()
    record = raised.value.record
    assert (len(record["crops"]), record["chunks"][-1]["key"]) == (3, "c/1/2")
    finished = call_damacy("replay", file_of(raised.value))
    assert "keeps of 10 crops" in row(finished, "Batch")
    assert row(finished, "Chunks") == "11 sound, 0 absent, 1 bad"


def test_damaged_batch_never_reaches_the_gpu(tmp_path, emulator, monkeypatch):
    write(tmp_path / "array", volume(), (16, 16), (LITTLE, blosc("lz4")))
    spoil(tmp_path / "array/c/1/1")
    path = file_of(failure(tmp_path / "array", device=EMULATED, replay_dir=tmp_path))
    monkeypatch.setattr(emulator, "enqueue", lambda *work: pytest.fail("the GPU was given work"))
    finished = call_damacy("replay", path, "--device", "0")
    assert finished.returncode == 1
    assert row(finished, "Record").startswith("DecodeError on GPU 0")
    assert row(finished, "Chunks") == "5 sound, 0 absent, 1 bad"
    assert f"chunk {tmp_path}/array/c/1/1 (bytes 0 to" in finished.stdout
    assert row(finished, "GPU").startswith("not run")


def test_chunk_that_changes_after_its_check_never_reaches_the_gpu(repaired, emulator, monkeypatch):
    def compare_then_spoil(*arguments):
        yield from compare(*arguments)
        (repaired.parents[1] / "array/c/0/0").write_bytes(b"damage")

    compare = rerun.Rerun.compare
    monkeypatch.setattr(rerun.Rerun, "compare", compare_then_spoil)
    finished = call_damacy("replay", repaired)
    assert finished.returncode == 1
    assert row(finished, "GPU").endswith("array/c/0/0 has changed since its check")


def test_sound_batch_is_compared_on_each_device(repaired, device):
    finished = call_damacy("replay", repaired, "--device", device.setting)
    assert finished.returncode == 0, finished.stdout
    assert row(finished, "CPU") == "every voxel equals what zarr-python reads"
    assert row(finished, "GPU").startswith("not run" if device is CPU else "every voxel equals")


@pytest.mark.parametrize("label", ["CPU", "GPU"])
def test_wrong_voxel_is_traced_to_its_chunk(repaired, emulator, monkeypatch, label):
    def read_wrongly(self, device):
        batch = read(self, device)
        if (device == "cpu") == (label == "CPU"):
            batch.view(np.float32).reshape(2, 16, 32)[0, 14, 30] = -1
        return batch

    read = rerun.Rerun.read
    monkeypatch.setattr(rerun.Rerun, "read", read_wrongly)
    finished = call_damacy("replay", repaired)
    assert finished.returncode == 1
    assert f"-1.0 in place of {float(volume()[17, 38])}, at (17, 38)" in row(finished, label)
    assert row(finished, label).endswith("array/c/1/2")


def write_fields(folder):
    image = write(folder / "image", volume((2, 24, 24), "float64"), (1, 8, 8), shards=(2, 24, 24))
    return image, write(folder / "label", volume((24, 24), "uint8"), (24, 12))


def loader_of_fields(folder, **settings):
    source = {name: str(folder / name) for name in ("image", "label")}
    around = range(-4, 26, 2)
    fields = {
        "image": damacy.Field(dtype="bf16", mean=3, std=7, offsets={2: around}, pad=-1),
        "label": damacy.Field(offsets={1: around}, pad="reflect"),
    }
    crops = damacy.RandomCrops([source], (2, 10, 10), 3, seed=1, flip=[1])
    settings |= {"device": "cpu", "output": "numpy", "max_gpu_memory_bytes": 32 * MiB}
    return damacy.Loader(crops, 2, fields=fields, **settings)


def test_loader_batch_is_replayed_with_its_fields(tmp_path, device):
    write_fields(tmp_path)
    with loader_of_fields(tmp_path) as loader:
        first = {name: each.copy() for name, each in next(iter(loader)).items()}
    contents = {path: spoil(path) for path in tmp_path.glob("label/c/0/*")}
    with loader_of_fields(tmp_path, replay_dir=tmp_path) as loader:
        loader.set_epoch(0)
        with pytest.raises(damacy.DecodeError) as raised:
            list(loader)
    for path, content in contents.items():
        path.write_bytes(content)
    finished = call_damacy("replay", file_of(raised.value), "--device", device.setting)
    assert finished.returncode == 0, finished.stdout
    assert row(finished, "Batch").startswith("epoch 0, position 0")
    assert row(finished, "CPU") == "every voxel equals what zarr-python reads"
    again = rerun.Rerun(parse_record(raised.value.record), None, {}).read(device.setting)
    for name, start in raised.value.record["batch"]["fields"].items():
        assert again[start:][: first[name].nbytes].tobytes() == first[name].tobytes()


@pytest.mark.parametrize(
    ("attributes", "clip", "version"),
    [
        ({"missing_value": 3}, None, 1),
        ({"missing_value": [3, -4]}, None, 2),
        ({"_Unsigned": "true"}, None, 2),
        ({"missing_value": [3, -4]}, (None, 2.5), 3),
    ],
    ids=str,
)
def test_cf_decoding_is_replayed(tmp_path, device, attributes, clip, version):
    values = np.arange(-8, 8, dtype="i2")
    write(tmp_path / "a", values, (16,), (LITTLE, CRC32C), attributes=attributes)
    content = spoil(chunk := tmp_path / "a/c/0")
    options = {"fields": {"image": damacy.Field(decode_cf=True, clip=clip)}, "output": "numpy"}
    loader = damacy.Loader(damacy.Tiles(tmp_path / "a", (16,)), 1, device="cpu", **options)
    with loader, pytest.raises(damacy.DecodeError) as raised:
        list(loader)
    chunk.write_bytes(content)
    assert raised.value.record["version"] == version
    finished = replay_document(tmp_path, raised.value.record, "--device", device.setting)
    assert finished.returncode == 0, finished.stdout
    expected = values.view("u2") if "_Unsigned" in attributes else values
    expected = np.where(np.isin(values, attributes.get("missing_value", [])), np.nan, expected)
    batch = rerun.Rerun(parse_record(raised.value.record), None, {}).read("cpu")
    np.testing.assert_array_equal(np.frombuffer(batch, "f4"), expected.clip(*clip or ()))


def test_skipped_samples_leave_no_file(tmp_path):
    write(tmp_path / "array", volume(), (16, 16))
    spoil(tmp_path / "array/c/0/0")
    crops = damacy.RandomCrops([str(tmp_path / "array")], (8, 8), 16)
    settings = {"device": "cpu", "output": "numpy", "replay_dir": tmp_path / "records"}
    with damacy.Loader(crops, 8, on_error="skip", **settings) as loader:
        assert any(batch.skipped for batch in loader)
    assert not (tmp_path / "records").exists()


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_record_of_version_1_still_opens(tmp_path, monkeypatch, encoding):
    """Never change the stored file: users keep theirs."""
    monkeypatch.chdir(tmp_path)
    image, label = write_fields(Path("data"))
    Path("saved.json").write_text(VERSION_1.read_text(), encoding, newline="\r\n")
    finished = call_damacy("replay", "saved.json", "--device", "cpu")
    assert finished.returncode == 0, finished.stdout
    assert row(finished, "CPU") == "every voxel equals what zarr-python reads"
    batch = rerun.Rerun(parse_record(json.loads(VERSION_1.read_text())), None, {}).read("cpu")
    scaled = (image[0, 2:4, 4:9:2] * 0.5 - 1).astype(np.float32)
    expected = np.column_stack([scaled[::-1], [-1, -1]])
    assert (batch[:32].view(np.float32).reshape(2, 4) == expected).all()
    assert (batch[256:264].reshape(2, 4) == crops_of(label, [[(2, 4), (10, 14)]])).all()


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"", "it is not JSON"),
        (b"\x89PNG\xff", "it is not JSON"),
        (b"[" * 100_000, "it is not JSON"),
        (b'{"zarr_format": 3}', 'it has no "format"'),
        (b'{"format": "damacy-replay", "version": 4}', "version 4, and this damacy reads 1 to 3"),
    ],
    ids=lambda each: str(each)[:20],
)
def test_other_files_are_refused(tmp_path, content, message):
    (tmp_path / "file").write_bytes(content)
    assert message in error_of(call_damacy("replay", tmp_path / "file"))


def test_paths_of_no_file_are_refused(tmp_path):
    assert "is a folder" in error_of(call_damacy("replay", tmp_path))
    assert "No such file" in error_of(call_damacy("replay", tmp_path / "absent"))
    assert "more than" in error_of(call_damacy("replay", "/dev/zero"))


def test_edited_record_is_refused_or_stays_within_its_batch():
    def places(node):
        for key in node if isinstance(node, dict) else range(len(node)):
            yield node, key
            if isinstance(node[key], dict | list):
                yield from places(node[key])

    original, rng, accepted = VERSION_1.read_text(), random.Random(0), 0
    values = None, "x", [], {}, 1.5, True, -1, 0, 1, 3, -64, 2**40, 2**62, 2**63, -(2**63)
    for _ in range(600):
        document = json.loads(original)
        node, key = rng.choice(list(places(document)))
        node[key] = rng.choice(values)
        try:
            record = parse_record(document)
        except ValueError:
            continue
        accepted += 1
        crops = record.request().crops
        taken = crops.taken if len(crops.taken) else crops.extent
        spans = (taken - 1) * crops.stride
        assert (crops.target + spans.clip(max=0).sum(1) >= 0).all()
        assert (crops.target + spans.clip(min=0).sum(1) < record.nbytes).all()
        assert ((crops.array >= 0) & (crops.array < len(record.arrays))).all()
    assert 50 < accepted < 400


@pytest.mark.parametrize(
    ("number", "change", "overlaps"),
    [
        (0, {"box": [[0, 17], [0, 32]]}, True),
        (1, {"target": 0}, True),
        (1, {"target": 2047, "dtype": "u8"}, True),  # in one byte
        (1, {"box": [[0, 3], [0, 3]], "stride": [8, 8]}, True),  # with itself
        (0, {"box": [[0, 8], [4, 20]]}, False),
        (1, {"box": [[0, 32], [0, 32]]}, False),
    ],
)
def test_edited_record_does_not_blame_damacy(repaired, tmp_path, number, change, overlaps):
    document = json.loads(repaired.read_text())
    document["crops"][number] |= change
    finished = replay_document(tmp_path, document, "--device", "cpu")
    if overlaps:
        assert "its crops overlap in the batch" in error_of(finished)
    else:
        assert finished.returncode == 0, finished.stdout


def test_record_does_not_choose_where_credentials_go(repaired, tmp_path):
    document = json.loads(repaired.read_text())
    document["config"]["storage_options"] = {"s3://b": {"endpoint_url": "http://127.0.0.1:1"}}
    document["error"]["message"] = "\x1b[2J"
    assert "--storage-options" in error_of(replay_document(tmp_path, document))
    finished = replay_document(tmp_path, document, "--storage-options", "{}", "--device", "cpu")
    assert finished.returncode == 0
    assert "\x1b" not in finished.stdout


@pytest.mark.parametrize(
    ("uri", "options", "message"),
    [
        ("abfss://box@account.example.invalid/a", {}, "is not on Azure"),
        ("ABFS://box@x.example.invalid#.core.windows.net/a", {}, "is not on Azure"),
        ("absent", {"region": "example.invalid/"}, "region must be a name"),
        ("absent", {"deadline_s": 10**400}, "deadline_s must be"),
        ("\ud800", {}, "not a record that can be replayed"),
        ("/a" * 100_000, {}, "the length of an array's URI"),
    ],
    ids=range(6),
)
def test_odd_addresses_are_refused_unread(tmp_path, monkeypatch, uri, options, message):
    monkeypatch.setattr(command, "Rerun", lambda *_: pytest.fail("the record was run"))
    document = json.loads(VERSION_1.read_text())
    document["arrays"][0], document["config"]["storage_options"] = uri, options
    assert message in error_of(replay_document(tmp_path, document))


@pytest.mark.parametrize("budget", [None, 2**50 + 32 * MiB, 2**51])
def test_record_of_a_larger_machine_is_replayed(repaired, tmp_path, budget):
    document = json.loads(repaired.read_text())
    sizes = {"host_cache_bytes": 2**50, "gpu_cache_bytes": 2**50, "max_gpu_memory_bytes": budget}
    document["config"] |= sizes
    document["error"]["message"] = "long " * 100_000
    finished = replay_document(tmp_path, document, "--device", "cpu")
    assert row(finished, "CPU") == "every voxel equals what zarr-python reads"
    assert len(finished.stdout) < 5000


@pytest.mark.parametrize("output", [Dtype.BF16, Dtype.F16, Dtype.F32])
def test_reference_rounds_once(output):
    dtype = NUMPY_DTYPES[output]
    half = 2.0 ** -{Dtype.BF16: 8, Dtype.F16: 11, Dtype.F32: 24}[output]
    values = np.array([1 + half + 2.0**-40, 1 + half, -1 - 3 * half + 2.0**-40, 1e300, np.nan])
    with np.errstate(all="ignore"):
        rounded = reference._cast(values, dtype).astype(np.float64)
    np.testing.assert_equal(rounded, [1 + 2 * half, 1, -1 - 2 * half, np.inf, np.nan])
