"""Stores for the training tests, written by zarr-python and xarray."""

import numpy as np
import zarr
from pipeline_helpers import MiB

import damacy

AXES = [
    {"name": name, "type": kind}
    for name, kind in zip("tczyx", ["time", "channel", "space", "space", "space"], strict=True)
]


def save(path, values, chunks=None, dims=None, **options):
    chunks = tuple(chunks or [max(1, length // 2) for length in values.shape])
    zarr.create_array(str(path), data=values, chunks=chunks, dimension_names=dims, **options)
    return str(path)


def numbered(path, shape=(20, 30), first=0, **options):
    """Each voxel tells where it is."""
    values = np.arange(first, first + np.prod(shape), dtype=np.int32).reshape(shape)
    return save(path, values, **options), values


def ome_image(path, values, dims="zyx", *, levels=1, unit=None, channels=(), **placement):
    """Each level halves the last two axes.

    `placement` may have `scale`, `translation`, `shared` transformations, and `centred`, which
    moves the first voxel of a coarser level as its centre does.
    """
    scale, datasets = np.array(placement.get("scale", [1] * values.ndim), float), []
    group = zarr.create_group(str(path), zarr_format=2)
    for level in range(levels):
        group.create_array(str(level), data=values[..., :: 2**level, :: 2**level])
        size = scale * ([1] * (values.ndim - 2) + [2**level] * 2)
        steps = [{"type": "scale", "scale": size.tolist()}]
        if "translation" in placement:
            at = placement["translation"] + (size - scale) / 2 * placement.get("centred", False)
            steps.append({"type": "translation", "translation": at.tolist()})
        datasets.append({"path": str(level), "coordinateTransformations": steps})
    axes = [{"name": name} | ({"unit": unit} if unit else {}) for name in dims]
    shared = {"coordinateTransformations": placement.get("shared", [])}
    group.attrs["multiscales"] = [{"axes": axes, "datasets": datasets, **shared}]
    group.attrs["omero"] = {"channels": [{"label": name} for name in channels]}
    return str(path)


def loader_for(sampler, batch_size=4, device=None, **options):
    setting = device.setting if device else "cpu"
    defaults = {"output": "numpy", "max_gpu_memory_bytes": 32 * MiB, "pop_timeout_s": 60}
    return damacy.Loader(sampler, batch_size, device=setting, **defaults | options)


def places(batches):
    """(index, source, *origin) of each sample."""
    tables = [np.column_stack([b.index, b.source, b.origin]).tolist() for b in batches]
    return [tuple(row) for table in tables for row in table]


def write_plate(path, version="0.5", wells=("A/1", "B/2"), shape=(12, 48, 56)):
    """Bright blobs and their labels. The wells order their channels differently."""
    zarr_format = 3 if version == "0.5" else 2
    rng = np.random.default_rng(0)

    def group(name, **fields):
        attributes = {"ome": {"version": version, **fields}} if zarr_format == 3 else fields
        return zarr.create_group(f"{path}/{name}", zarr_format=zarr_format, attributes=attributes)

    def pyramid(name, values, **fields):
        datasets = [{"path": "0"}, {"path": "1"}]
        holder = group(name, multiscales=[{"axes": AXES, "datasets": datasets}], **fields)
        for level, each in enumerate([values, values[..., ::2, ::2]]):
            holder.create_array(str(level), data=each, chunks=(1, 1, 8, 32, 32))

    group("", plate={"wells": [{"path": well} for well in wells]})
    truth = []
    for number, well in enumerate(wells):
        group(well, well={"images": [{"path": "0"}]})
        label = np.zeros(shape, np.uint32)
        for nucleus, (z, y, x) in enumerate(rng.integers(0, np.subtract(shape, 4), (10, 3))):
            label[z : z + 6, y : y + 10, x : x + 10] = 2**24 + 1 + nucleus  # no float32
        signals = {"DAPI": 200 + 500 * (label > 0), "GFP": 50, "Phase": 900}
        channels = {
            name: (signals[name] + rng.integers(0, 40, shape)).astype(np.uint16)
            for name in np.roll(list(signals), number).tolist()
        }
        omero = {"channels": [{"label": name} for name in channels]}
        pyramid(f"{well}/0", np.stack(list(channels.values()))[None], omero=omero)
        group(f"{well}/0/labels", labels=["nuclei"])
        pyramid(f"{well}/0/labels/nuclei", label[None, None])
        truth.append(channels | {"label": label})
    return truth


def write_weather(path, zarr_format=3, consolidated=True):
    """Waves that travel east, packed by the CF conventions, and a sea with land in it."""
    import xarray

    time, level, y, x = np.ogrid[:12, :3, :20, :24]
    wave = np.sin((x - time) * 2 * np.pi / 12 + y / 3 + level)
    sea = 290 + 3 * wave[:, 0]
    sea[:, 4:8, 5:9] = np.nan
    dims = "time", "level", "latitude", "longitude"
    variables = {
        "temperature": (dims, np.array([225, 255, 280])[level] + 5 * wave),
        "wind": (dims, (10 * wave).astype(np.float32)),
        "sea_temperature": (("time", *dims[2:]), sea),
    }
    times = np.datetime64("2020-01-01", "ns") + np.arange(12) * np.timedelta64(6, "h")
    data = xarray.Dataset(variables, {"level": [250, 500, 850], "time": times})
    data["wind"][3, 1, 2:5] = np.nan
    packed = {"dtype": "int16", "scale_factor": 0.01, "add_offset": 270.0, "_FillValue": -32767}
    encoding = {
        "temperature": packed | {"chunks": (1, 2, 10, 8)},
        "wind": {"_FillValue": np.float32(-9.99e33), "chunks": (2, 3, 20, 24)},
        "sea_temperature": packed | {"chunks": (4, 7, 7)},
    }
    data.to_zarr(path, encoding=encoding, zarr_format=zarr_format, consolidated=consolidated)
    return xarray.open_zarr(path, consolidated=consolidated, chunks=None)
