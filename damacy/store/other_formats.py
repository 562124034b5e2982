"""Names what a location holds when it is not Zarr, and says what to do."""

from __future__ import annotations

from contextlib import suppress

from damacy.agent import AgentError, Blob
from damacy.store.requests import Requests

_CONVERT = "which damacy does not read; convert it to Zarr"
_REFER = "which damacy reads through references; write them with kerchunk or VirtualiZarr"
_BY_FILE = {
    "attributes.json": f"an N5 container, {_CONVERT}, for one with TensorStore",
    "info": f"a Neuroglancer precomputed volume, {_CONVERT}, for one with TensorStore",
    "manifest.ocdbt": f"an OCDBT database, {_CONVERT}, for one with TensorStore",
    "meta": f"an array of Zarr version 1, {_CONVERT} version 2 or 3",
}
_BY_START = {
    (b"PK\x03\x04",): "it is a zip archive within another store, so take it out",
    (b"\x89HDF\r\n\x1a\n",): f"it is HDF5 or netCDF-4, {_REFER}",
    (b"CDF\x01", b"CDF\x02", b"CDF\x05"): f"it is netCDF, {_REFER}",
    (
        b"II*\0",
        b"MM\0*",
        b"II+\0",
        b"MM\0+",
    ): f"it is TIFF, {_CONVERT}, for one with bioformats2raw",
    (b"GRIB",): f"it is GRIB, {_CONVERT}",
    (b"\x93NUMPY",): f"it is a NumPy array, {_CONVERT}",
}
_START_BYTES = 256
_ICECHUNK_FOLDERS = 16  # more than a repository has


def format_of_folder(requests: Requests, uri: str) -> str | None:
    found = requests.stat([f"{uri}/{name}" for name in _BY_FILE])
    for description, blob in zip(_BY_FILE.values(), found, strict=True):
        if isinstance(blob, Blob):
            return f"it looks like {description}"
    return None


def is_icechunk(requests: Requests, uri: str) -> bool:
    return {"snapshots", "manifests"} <= set(requests.children(uri, _ICECHUNK_FOLDERS))


def format_of_file(requests: Requests, uri: str) -> str | None:
    start = b""
    with suppress(AgentError):
        found = requests.fetch(uri, slice(_START_BYTES))
        start = found[1] if found else b""
    return next((text for marks, text in _BY_START.items() if start.startswith(marks)), None)
