"""Arrays on disk, and their crops as a pipeline delivers them."""

import ctypes
import math
import os
import subprocess
import sys
import textwrap
import time
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pytest
from cli_support import environment
from format_helpers import (
    LITTLE,
    ZSTD,
    assert_same_bits,
    codec,
    random_values,
    sharding,
    v3_document,
    write_with_tensorstore,
)

import damacy
from damacy.dtype import NUMPY_DTYPES

MiB = 1 << 20


@dataclass(frozen=True)
class Target:
    name: str
    setting: int | str

    def __str__(self):
        return self.name


CPU, EMULATED, GPU = Target("cpu", "cpu"), Target("emulated", 0), Target("gpu", 0)


def eventually(holds):
    deadline = time.monotonic() + 60
    while not holds():
        assert time.monotonic() < deadline
        time.sleep(0.005)


def unavailable(reason):
    (pytest.fail if os.environ.get("CI") == "true" else pytest.skip)(reason)


def blosc(cname="zstd", shuffle="shuffle", typesize=2, blocksize=0, clevel=1):
    settings = {"typesize": typesize, "blocksize": blocksize, "clevel": clevel}
    return codec("blosc", cname=cname, shuffle=shuffle, **settings)


def store(root, files):
    for key, content in files.items():
        path = Path(root, key)
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(content)
    return str(root)


def write(root, values, chunks, codecs=(LITTLE, ZSTD), shards=None, box=..., **fields):
    """A v3 array. Returns what it holds."""
    document = v3_document(
        shards or chunks,
        shape=list(values.shape),
        data_type=values.dtype.name,
        codecs=[sharding(chunks, codecs)] if shards else list(codecs),
        **({"fill_value": False} if values.dtype == bool else {}) | fields,
    )
    files, expected = write_with_tensorstore(document, values, box)
    store(root, files)
    return expected


def volume(shape=(32, 48), dtype="uint16", seed=0):
    return random_values(np.random.default_rng(seed), shape, dtype)


def camera(shape, seed=0):
    """The low byte is noise, so some of blosc's streams are stored raw."""
    return np.random.default_rng(seed).integers(0, 700, shape, np.uint16)


def pipeline_for(device, shape, batch=1, **fields):
    settings = {"max_gpu_memory_bytes": 32 * MiB, "device": device.setting} | fields
    return damacy.Pipeline(damacy.Config(samples_per_batch=batch, sample_shape=shape, **settings))


def to_numpy(device, batch):
    info = batch.info
    dtype = NUMPY_DTYPES[info.dtype]
    nbytes = math.prod(info.shape) * dtype.itemsize
    if device is GPU:
        import torch

        content = torch.from_dlpack(batch).view(-1).view(torch.uint8).cpu().numpy()
    else:
        content = bytearray((ctypes.c_char * nbytes).from_address(info.device_ptr))
    return np.frombuffer(content, dtype).reshape(info.shape)


def drain(device, pipeline):
    batches = []
    for batch in pipeline:
        with batch:
            batches.append(to_numpy(device, batch))
    return np.concatenate(batches)


def read_crops(device, uri, boxes, batch=None, **fields):
    shape = [stop - start for start, stop in boxes[0]]
    with pipeline_for(device, shape, batch or len(boxes), drop_last=False, **fields) as pipeline:
        pipeline.push(damacy.Sample(uri, box) for box in boxes)
        return drain(device, pipeline)


def read_whole(device, uri, shape, **fields):
    return read_crops(device, uri, [[(0, length) for length in shape]], **fields)[0]


def random_boxes(rng, shape, count, extent=None):
    extent = extent or [int(rng.integers(1, length + 1)) for length in shape]
    starts = rng.integers(0, np.subtract(shape, extent) + 1, (count, len(shape))).tolist()
    return [[(a, a + n) for a, n in zip(start, extent, strict=True)] for start in starts]


def crops_of(values, boxes):
    return np.stack([values[tuple(slice(*axis) for axis in box)] for box in boxes])


def check_crops(device, uri, values, boxes, **fields):
    dtype = values.dtype.newbyteorder("=")
    assert_same_bits(read_crops(device, uri, boxes, dtype=dtype, **fields), crops_of(values, boxes))


def run_script(script, *arguments, timeout=200, **variables):
    return subprocess.run(
        [sys.executable, "-c", textwrap.dedent(script), *map(str, arguments)],
        env=environment(**variables),
        capture_output=True,
        text=True,
        timeout=timeout,
    )
