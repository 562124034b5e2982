"""zarr-python's arrays, groups and stores as sources."""

import asyncio
import gc
import uuid
import weakref

import numpy as np
import pytest
import zarr
from changing import TILES, gives, read
from obstore.store import HTTPStore, LocalStore, S3Store
from pipeline_helpers import CPU, check_crops, pipeline_for, volume
from published import s3_options
from training_data import loader_for
from zarr.storage import FsspecStore, MemoryStore, ObjectStore, WrapperStore, ZipStore

import damacy

VALUES = volume((32, 32)) | 1


def fill(store, values=VALUES, **layout):
    group = zarr.open_group(store, mode="a")
    group.create_array("g/a", data=values, chunks=(8, 8), overwrite=True, **layout)
    return store


def whole(source, **options):
    """Its values, and what read them."""
    with loader_for(damacy.Tiles(source, (32, 32)), 1, **options) as loader:
        (values,) = next(iter(loader)).values()
        return values[0].copy(), set(loader.stats().bytes_by_backend)


def zipped(path):
    fill(ZipStore(path / "a.zip", mode="w")).close()
    return ZipStore(path / "a.zip", mode="r")


class Reversed(zarr.storage.LocalStore):
    """Its files are not what its keys hold."""

    async def set(self, key, value):
        await super().set(key, value.from_bytes(value.to_bytes()[::-1]))

    set_if_not_exists = set

    async def get(self, key, prototype=None, byte_range=None):
        found = await super().get(key, prototype)
        return found and found.from_bytes(found.to_bytes()[::-1])


STORES = {
    "local": (lambda path: fill(zarr.storage.LocalStore(path)), "POSIX"),
    "zip": (zipped, "POSIX"),
    "obstore": (lambda path: fill(ObjectStore(LocalStore(path))), "POSIX"),
    "fsspec": (
        lambda path: fill(FsspecStore.from_url(f"file://{path}", {"auto_mkdir": True})),
        "POSIX",
    ),
    "memory": (lambda path: fill(MemoryStore()), "zarr-python"),
    "memory-shards": (lambda path: fill(MemoryStore(), shards=(16, 32)), "zarr-python"),
    "fsspec-shards": (
        lambda path: fill(FsspecStore.from_url(f"memory://{path.name}"), shards=(16, 32)),
        "zarr-python",
    ),
    "subclass": (lambda path: fill(Reversed(path)), "zarr-python"),
    "zip-being-written": (lambda path: fill(ZipStore(path / "a.zip", mode="w")), "zarr-python"),
}


@pytest.mark.filterwarnings("ignore:Duplicate name")
@pytest.mark.parametrize("kind", STORES)
def test_a_store_a_group_and_an_array_are_sources(kind, tmp_path):
    make, mover = STORES[kind]
    store = make(tmp_path)
    root = zarr.Group.open(store)
    assert np.array_equal(damacy.open(store)["g/a"].read(), VALUES)
    for source in root["g"], root["g/a"], [{"x": root["g/a"]}]:
        found, movers = whole(source)
        assert np.array_equal(found, VALUES) and movers == {mover}


@pytest.mark.parametrize("layout", [{}, {"shards": (16, 16)}], ids=["chunks", "shards"])
def test_absent_chunks_read_as_fill_until_they_are_written(layout):
    array = zarr.create_array({}, shape=(32, 32), chunks=(8, 8), dtype="u2", fill_value=7, **layout)
    with loader_for(damacy.Tiles(array, (32, 32)), 1) as loader:
        assert (next(iter(loader))["image"] == 7).all()
        array[:8] = VALUES[:8]
        assert np.array_equal(whole(array)[0], array[:])
        array[:] = VALUES
        assert np.array_equal(next(iter(loader))["image"][0], VALUES)


def test_an_open_archive_is_not_taken_for_another_at_its_path(tmp_path, monkeypatch):
    for name, values in ("here", VALUES), ("there", VALUES + 2):
        (tmp_path / name).mkdir()
        fill(ZipStore(tmp_path / name / "a.zip", mode="w"), values).close()
    monkeypatch.chdir(tmp_path / "here")
    array = zarr.open_array(ZipStore("a.zip", mode="r"), path="g/a", mode="r")
    monkeypatch.chdir(tmp_path / "there")
    assert np.array_equal(whole(array)[0], VALUES)


def test_any_store_gives_right_crops(device):
    array = damacy.open(fill(MemoryStore(), VALUES * (VALUES[0] > 30000), shards=(16, 16)))["g/a"]
    check_crops(device, array.uri, VALUES * (VALUES[0] > 30000), [[(3, 20), (5, 31)]])


@pytest.mark.parametrize("kind", ["obstore", "s3fs", "http", "provider"])
def test_a_store_in_a_bucket_brings_its_settings(kind, s3_server):
    prefix, options = uuid.uuid4().hex, s3_options(s3_server)
    settings = {"prefix": prefix, "client_options": {"allow_http": True}}
    store = fill(ObjectStore(S3Store("public", **settings, **options)))
    if kind == "s3fs":
        pytest.importorskip("s3fs")
        keys = {"key": s3_server.access_key, "secret": s3_server.secret_key}
        keys["client_kwargs"] = {"endpoint_url": s3_server.endpoint, "region_name": "us-east-1"}
        store = FsspecStore.from_url(f"s3://public/{prefix}", keys)
    elif kind == "http":
        url = f"{s3_server.endpoint}/public/{prefix}"
        store = ObjectStore(HTTPStore(url, client_options={"allow_http": True}), read_only=True)
    array = zarr.open_array(store, path="g/a", mode="r")
    if kind == "provider":
        array = zarr.open_array(ObjectStore(s3_server.store("public")), path=f"{prefix}/g/a")
    for source in array, damacy.open(array):
        found, movers = whole(source, storage_options={"retries": 1})
        assert np.array_equal(found, VALUES)
        assert movers == {"zarr-python"} if kind == "provider" else movers <= {"OBJ", "obstore"}


class Watched(WrapperStore):
    supports_listing = False

    def __init__(self, store):
        super().__init__(store)
        self.reads, self.active, self.most_active, self.error = [], 0, 0, None

    async def get(self, key, prototype, byte_range=None):
        if "/c/" in key and self.error:
            raise self.error
        self.reads.append(key)
        self.active += 1
        self.most_active = max(self.most_active, self.active)
        await asyncio.sleep(0.002)
        self.active -= 1
        return await self._store.get(key, prototype, byte_range)

    getsize = zarr.abc.store.Store.getsize


def test_chunks_are_read_concurrently_and_once():
    store = Watched(fill(MemoryStore()))
    assert np.array_equal(damacy.open(store)["g/a"].read(), VALUES)  # with no listing
    chunks = [key for key in store.reads if "/c/" in key]
    assert len(chunks) == len(set(chunks)) == 16 <= store.most_active


def test_the_chunks_of_one_shard_are_read_concurrently():
    values = volume((2048, 1024))
    store = Watched(MemoryStore())
    layout = {"chunks": (8, 1024), "shards": values.shape, "compressors": None}
    array = damacy.open(zarr.create_array(store, name="b", data=values, **layout))
    store.most_active = 0
    check_crops(CPU, array.uri, values, [[(y, y + 8), (0, 1024)] for y in (0, 1000, 2000)])
    assert store.most_active == 3


def test_its_error_is_typed_and_never_fill():
    array = damacy.open(store := Watched(fill(MemoryStore())))["g/a"]
    store.error = ConnectionError("the line is down")
    with pytest.raises(damacy.StorageError, match="ConnectionError: the line is down"):
        array.read()


def test_a_rewritten_shard_is_not_read_by_its_old_index():
    layout, first, second = {"shards": (32, 32), "compressors": None}, VALUES.copy(), VALUES + 2
    first[:8, :8] = second[24:, 24:] = 0  # so the shard keeps its size
    array = damacy.open(store := fill(MemoryStore(), first, **layout))["g/a"]
    with pipeline_for(CPU, (8, 8), dtype="uint16") as pipeline:
        assert gives(CPU, pipeline, array.uri, first, TILES[5:6])
        fill(store, second, **layout)
        with pytest.raises(damacy.StorageError, match="changed while in use"):
            read(CPU, pipeline, array.uri, TILES[5:6])


def test_a_store_lives_as_long_as_what_was_opened_in_it():
    array = damacy.open(store := fill(MemoryStore()))["g/a"]
    uri, store = array.uri, weakref.ref(store)
    gc.collect()
    assert np.array_equal(array.read(), VALUES)
    del array
    gc.collect()
    assert store() is None
    with pytest.raises(damacy.NotFound, match="gone or in another process"):
        damacy.open(uri)


def test_a_state_fits_the_store_of_the_next_run():
    with loader_for(damacy.Tiles(zarr.open(fill(MemoryStore()))["g/a"], (8, 8))) as loader:
        next(iter(loader))
        state = loader.state_dict()
    with loader_for(damacy.Tiles(zarr.open(fill(MemoryStore()))["g/a"], (8, 8))) as loader:
        loader.load_state_dict(state)
        assert np.array_equal(next(iter(loader))["image"][0], VALUES[8:16, :8])
