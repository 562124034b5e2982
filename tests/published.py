"""One data set in each form that it may be published in, written by the real tools."""

import importlib
import json
import shutil
import subprocess
import warnings
from functools import partial
from pathlib import Path

import numpy as np
import zarr
from pipeline_helpers import unavailable

SHAPE, CHUNKS = (6, 40, 48), (2, 20, 24)


def library(name):
    """A host with a GPU may lack the writers."""
    try:
        return importlib.import_module(name)
    except ImportError:
        unavailable(f"{name} is not installed")


def weather(seed=0):
    """Noise that does not deflate, and values that do."""
    import xarray as xr

    rng = np.random.default_rng(seed)
    wind = rng.integers(1, 2**16, SHAPE, np.uint16)
    wind[:2] = seed + 1
    dims = "time", "y", "x"
    variables = {"wind": (dims, wind), "heat": (dims, rng.normal(280, 9, SHAPE).round(1))}
    return xr.Dataset(variables, {"time": np.arange(6) * 6, "y": np.linspace(-1, 1, 40)})


def _to_zarr(data, store, sharded=False, zarr_format=3):
    chunks = {"chunks": CHUNKS} | ({"shards": (4, 40, 48)} if sharded else {})
    packing = {"dtype": "int16", "scale_factor": 0.1, "add_offset": 280, "_FillValue": -999}
    encoding = {"wind": chunks | {"compressors": None}, "heat": chunks | packing}
    with warnings.catch_warnings(action="ignore"):  # of names that are written twice
        data.to_zarr(store, encoding=encoding, consolidated=False, zarr_format=zarr_format)


def plain(folder, data, **layout):
    _to_zarr(data, folder / "plain.zarr", **layout)
    return folder / "plain.zarr"


def zipped_by_zarr(folder, data, **layout):
    with zarr.storage.ZipStore(folder / "data.zarr.zip", mode="w") as store:
        _to_zarr(data, store, **layout)
    return folder / "data.zarr.zip"


def run_zip(folder, *arguments, **keywords):
    program = shutil.which("zip") or unavailable("the zip command is not installed")
    return subprocess.run([program, "-q", *arguments], cwd=folder, check=True, **keywords)


def zipped_by_zip(folder, data, options=(), **layout):
    _to_zarr(data, folder / "top.zarr", **layout)
    run_zip(folder, "-rm", *options, "data.ozx", "top.zarr")
    return folder / "data.ozx"


def netcdf(path, data):
    library("netCDF4")
    chunks = {"chunksizes": CHUNKS}
    packing = {"dtype": "int16", "scale_factor": 0.1, "add_offset": 280, "_FillValue": -999}
    encoding = {"wind": chunks, "heat": chunks | packing | {"zlib": True, "shuffle": True}}
    data.to_netcdf(path, engine="netcdf4", encoding=encoding)
    return path


def references_of(path, url=None, inline_threshold=100):
    reader = library("kerchunk.hdf").SingleHdf5ToZarr
    with open(path, "rb") as file:
        found = reader(file, url or str(path), inline_threshold=inline_threshold)
        return found.translate()


def json_references(folder, data, url=None):
    references = references_of(netcdf(folder / "data.nc", data), url and f"{url}/data.nc")
    (folder / "refs.json").write_text(json.dumps(references))
    return folder / "refs.json"


def parquet_references(folder, data, url=None):
    from fsspec.implementations.reference import LazyReferenceMapper

    references = references_of(netcdf(folder / "data.nc", data), url and f"{url}/data.nc")["refs"]
    out = LazyReferenceMapper.create(str(folder / "refs.parquet"), record_size=5, engine="pyarrow")
    for key in sorted(references):  # an array's metadata comes before its chunks
        out[key] = references[key]
    out.flush()
    return folder / "refs.parquet"


def icechunk_library():
    icechunk = library("icechunk")
    icechunk.set_logs_filter("error")
    return icechunk


def lists_chunks():
    return hasattr(icechunk_library().IcechunkStore, "array_chunk_iterator")


def repository_at(path, **keywords):
    icechunk = icechunk_library()
    return icechunk.Repository.open_or_create(
        icechunk.local_filesystem_storage(str(path)), **keywords
    )


def icechunk_repository(folder, data, **layout):
    session = repository_at(folder / "repo").writable_session("main")
    _to_zarr(data, session.store, **layout)
    session.commit("first")
    return folder / "repo"


FORMS = {
    "zarr-zip": zipped_by_zarr,
    "zarr-zip-shards": partial(zipped_by_zarr, sharded=True),
    "zip-stored-v2": partial(zipped_by_zip, options=["-0"], zarr_format=2),
    "zip-deflated": zipped_by_zip,
    "zip64-deflated-shards": partial(zipped_by_zip, options=["-fz"], sharded=True),
    "json": json_references,
    "parquet": parquet_references,
    "icechunk": icechunk_repository,
    "icechunk-shards": partial(icechunk_repository, sharded=True),
}
KINDS = "zarr-zip", "zip-deflated", "json", "parquet", "icechunk"


def publish(form, folder, data, url=None):
    """`url` is where the folder will be."""
    Path(folder).mkdir(parents=True, exist_ok=True)
    refers = form in ("json", "parquet")
    return FORMS[form](folder, data, *[url] * refers)


def own_reader(path):
    """The root group, as zarr-python reads it with the store's own library."""
    if path.suffix in (".zip", ".ozx"):
        store = zarr.storage.ZipStore(path, mode="r")
        return zarr.open_group(store, path="top.zarr" * (path.suffix == ".ozx"), mode="r")
    if path.suffix in (".json", ".parquet"):
        import fsspec
        from fsspec.implementations.reference import LazyReferenceMapper

        is_json = path.suffix == ".json"
        source = str(path) if is_json else LazyReferenceMapper(str(path), engine="pyarrow")
        system = fsspec.filesystem("reference", fo=source, skip_instance_cache=True)
        return zarr.open_group({k: _buffer(system.cat_file(k)) for k in _keys(system)}, mode="r")
    return zarr.open_group(repository_at(path).readonly_session("main").store, mode="r")


def _keys(system):
    return [key for key in system.references if key != ".zmetadata" and system.exists(key)]


def _buffer(content):
    return zarr.core.buffer.cpu.Buffer.from_bytes(content)


def upload(server, folder, prefix, bucket="public"):
    writer = server.store(bucket)
    for path in filter(Path.is_file, folder.rglob("*")):
        writer.put(f"{prefix}/{path.relative_to(folder)}", path.read_bytes(), use_multipart=False)
    return f"s3://{bucket}/{prefix}"


def s3_options(server):
    keys = {"access_key_id": server.access_key, "secret_access_key": server.secret_key}
    return {"endpoint_url": server.endpoint, "region": server.region, **keys}
