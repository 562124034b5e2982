"""Small OME-Zarr hierarchies, and stores that cannot list them."""

import contextlib
import json
from urllib.parse import unquote

import numpy as np
import zarr
from loopback_http import FaultProxy, RangeServer

import damacy


def write_group(path, zarr_format=2, **ome):
    attributes = {"ome": ome} if ome and zarr_format == 3 else ome
    return zarr.create_group(path, zarr_format=zarr_format, attributes=attributes)


def write_image(path, zarr_format=2, axes="yx", levels=("0",), **ome):
    pyramid = {"axes": [{"name": n} for n in axes], "datasets": [{"path": p} for p in levels]}
    group = write_group(path, zarr_format, multiscales=[pyramid], **ome)
    for level in levels:
        group.create_array(level, data=np.ones((2,) * len(axes), "u1"))


def rewrite(path, **fields):
    path.write_text(json.dumps(json.loads(path.read_text()) | fields))


def paths_of(members, group):
    return [member.uri.removeprefix(f"{group.uri}/") for member in members]


@contextlib.contextmanager
def opener(store, folder, denied=()):
    """Gives a function that opens a path in `folder`.

    The store "s3" is a bucket that may not be listed, and so denies absent keys, and `denied` too.
    """
    if store == "files":
        yield lambda path="": damacy.open(folder / path)
        return

    def refusal(request):
        path = folder.parent / unquote(request.path).lstrip("/")
        if store == "s3" and not path.is_file():
            return "403"
        return "403" if any(path == folder / key for key in denied) else None

    with RangeServer(folder.parent) as files, FaultProxy(files.server_port, None) as server:
        server.choose = refusal
        if store == "web":
            yield lambda path="": damacy.open(f"{server.url}/{folder.name}/{path}")
        else:
            options = {"endpoint_url": server.url, "anonymous": True, "region": "us-east-1"}
            yield lambda path="": damacy.open(f"s3://{folder.name}/{path}", storage_options=options)
