"""Arrays from many writers read as their manifest says."""

import hashlib
import importlib.util
import json
import warnings

import numpy as np
import tensorstore
import zarr
from pipeline_helpers import EMULATED, MiB, crops_of, random_boxes, read_crops, read_whole

import damacy

OPTIONAL_CODECS = ["pcodec", "zfpy"]


def canonical(values):
    values = np.array(values, values.dtype.newbyteorder("<"), order="C")
    values[values != values] = np.nan
    return values.tobytes()


def reference(path, entry):
    if "zarr-python" in entry["readers"]:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            return zarr.open_array(path, mode="r", zarr_format=entry["zarr_format"])[...]
    driver = "zarr3" if entry["zarr_format"] == 3 else "zarr"
    spec = {"driver": driver, "kvstore": {"driver": "file", "path": str(path)}}
    return tensorstore.open(spec).result().read().result()


def fault_in(device, path, entry, rng):
    dtype = entry["dtype"] if entry["dtype"] == "bfloat16" else np.dtype(entry["dtype"])
    settings = {"dtype": dtype, "max_gpu_memory_bytes": (96 if device is EMULATED else 256) * MiB}
    absent = [n for n in OPTIONAL_CODECS if n in str(entry) and not importlib.util.find_spec(n)]
    try:
        whole = read_whole(device, path, entry["shape"], **settings)
    except damacy.DamacyError as error:
        return None if absent and absent[0] in str(error) else repr(error)
    if hashlib.sha256(canonical(whole)).hexdigest() != entry["sha256"]:
        return "the hash differs"
    boxes = random_boxes(rng, entry["shape"], 3)
    crops = read_crops(device, path, boxes, gpu_deflate=True, **settings)
    if canonical(crops) != canonical(crops_of(reference(path, entry), boxes)):
        return f"the crops {boxes} differ"
    return None


def test_corpus(device, corpus):
    manifest = json.loads((corpus / "manifest.json").read_text())
    rng = np.random.default_rng(0)
    faults = {each["path"]: fault_in(device, corpus / each["path"], each, rng) for each in manifest}
    assert len(faults) >= 325
    assert {path: fault for path, fault in faults.items() if fault} == {}
