"""Arrays from many writers read as their manifest says."""

import hashlib
import importlib.util
import itertools
import json
import sys
import warnings

import numpy as np
import pytest
import tensorstore
import zarr
from pipeline_helpers import CPU, MiB, crops_of, drain, pipeline_for, random_boxes, read_whole

import damacy

OPTIONAL_CODECS = ["pcodec", "zfpy"]
PARTS = 8


def canonical(values):
    values = np.array(values, values.dtype.newbyteorder("<"), order="C")
    if values.dtype.kind not in "biu":
        values[values != values] = np.nan
    return values.tobytes()


def reference(path, entry):
    if "tensorstore" in entry["readers"]:  # the quicker one, and it reads more of them
        driver = "zarr3" if entry["zarr_format"] == 3 else "zarr"
        spec = {"driver": driver, "kvstore": {"driver": "file", "path": str(path)}}
        return tensorstore.open(spec).result().read().result()
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        return zarr.open_array(path, mode="r", zarr_format=entry["zarr_format"])[...]


def kind(entry):
    return entry["dtype"], entry["shape"]


def lacks_package(entry):
    return any(n in entry["codecs"] and not importlib.util.find_spec(n) for n in OPTIONAL_CODECS)


def faults_in(device, corpus, entries, rng):
    """Of arrays of one kind, which share pipelines: each takes longer than the reading."""
    dtype, shape = kind(entries[0])
    paths = [corpus / entry["path"] for entry in entries]

    def read(boxes, **fields):
        extent = [stop - start for start, stop in boxes[0]]
        # Each I/O thread adds to the time that closing takes.
        fields |= {"dtype": dtype, "max_gpu_memory_bytes": 128 * MiB, "n_io_threads": 1}
        with pipeline_for(device, extent, len(boxes), **fields) as pipeline:
            pipeline.push(damacy.Sample(path, box) for path in paths for box in boxes)
            return np.split(drain(device, pipeline), len(paths))

    boxes = random_boxes(rng, shape, 3)
    wholes, crops = read([[(0, length) for length in shape]]), read(boxes, gpu_deflate=True)
    for path, entry, whole, cropped in zip(paths, entries, wholes, crops, strict=True):
        if hashlib.sha256(canonical(whole)).hexdigest() != entry["sha256"]:
            yield f"{entry['path']}: the hash differs"
        if canonical(cropped) != canonical(crops_of(reference(path, entry), boxes)):
            yield f"{entry['path']}: the crops {boxes} differ"


@pytest.fixture(scope="module")
def manifest(corpus):
    entries = json.loads((corpus / "manifest.json").read_text())
    assert len(entries) >= 325
    return entries


@pytest.mark.parametrize("part", range(PARTS))
def test_each_array_reads_as_its_manifest_says(device, corpus, manifest, part):
    readable = sorted(itertools.filterfalse(lacks_package, manifest), key=kind)
    groups = [list(entries) for _, entries in itertools.groupby(readable, kind)][part::PARTS]
    rng = np.random.default_rng(part)
    assert groups
    assert [fault for each in groups for fault in faults_in(device, corpus, each, rng)] == []


@pytest.mark.parametrize("package", OPTIONAL_CODECS)
def test_missing_package_is_named(corpus, manifest, monkeypatch, package):
    monkeypatch.setitem(sys.modules, package, None)
    entries = [each for each in manifest if package in each["codecs"]]
    assert {each["zarr_format"] for each in entries} == {2, 3}
    for each in entries:
        with pytest.raises(damacy.DecodeError, match=f"pip install {package}"):
            read_whole(CPU, corpus / each["path"], each["shape"])
