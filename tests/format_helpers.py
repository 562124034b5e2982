"""Arrays in memory, written by the oracles and read back through damacy.formats alone."""

import json
import warnings

import ml_dtypes
import numpy as np
import tensorstore
import zarr
from zarr.core.buffer.cpu import Buffer

from damacy.formats import parse_array, parse_document

NUMPY_TYPES = [
    "bool",
    *(f"{sign}int{bits}" for sign in ("", "u") for bits in (8, 16, 32, 64)),
    *(f"float{bits}" for bits in (16, 32, 64)),
]
BFLOAT16 = np.dtype(ml_dtypes.bfloat16)


def codec(name, **configuration):
    return {"name": name, "configuration": configuration}


LITTLE = codec("bytes", endian="little")
BIG = codec("bytes", endian="big")
CRC32C = {"name": "crc32c"}
ZSTD = codec("zstd", level=1, checksum=False)
GZIP = codec("gzip", level=1)


def transpose(*order):
    return codec("transpose", order=list(order))


def sharding(chunk_shape, codecs=(LITTLE,), index_codecs=(LITTLE, CRC32C), index_location="end"):
    return codec(
        "sharding_indexed",
        chunk_shape=list(chunk_shape),
        codecs=list(codecs),
        index_codecs=list(index_codecs),
        index_location=index_location,
    )


def v2_document(**fields):
    return {
        "zarr_format": 2,
        "shape": [8, 12],
        "chunks": [4, 6],
        "dtype": "<u2",
        "fill_value": 0,
        "order": "C",
        "filters": None,
        "compressor": None,
    } | fields


def v3_document(chunk_shape=(4, 6), **fields):
    return {
        "zarr_format": 3,
        "node_type": "array",
        "shape": [8, 12],
        "data_type": "uint16",
        "fill_value": 0,
        "chunk_grid": codec("regular", chunk_shape=list(chunk_shape)),
        "chunk_key_encoding": codec("default", separator="/"),
        "codecs": [LITTLE],
    } | fields


def random_values(rng, shape, dtype):
    """Compressible, but with every byte of the type in use."""
    dtype = np.dtype(dtype)
    if dtype.kind == "b":
        palette = np.array([False, True])
    elif dtype.kind in "iu":
        palette = np.frombuffer(rng.bytes(8 * dtype.itemsize), dtype)
    else:
        palette = (100 * rng.standard_normal(8)).astype(dtype)
    return np.asarray(palette[rng.integers(len(palette), size=shape)])


def metadata_key(document):
    return ".zarray" if document["zarr_format"] == 2 else "zarr.json"


def write_with_zarr(document, values, box=..., read_back=True):
    """The files of an array that holds `values` in `box`, and what the writer reads from them."""
    buffers = {metadata_key(document): Buffer.from_bytes(json.dumps(document).encode())}
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # about chains that are unusual on purpose
        array = zarr.open_array(
            zarr.storage.MemoryStore(buffers), mode="r+", zarr_format=document["zarr_format"]
        )
        array[box] = values[box]
        expected = np.asarray(array[...]) if read_back else None
    return {key: buffer.to_bytes() for key, buffer in buffers.items()}, expected


def write_with_tensorstore(document, values, box=...):
    driver = "zarr" if document["zarr_format"] == 2 else "zarr3"
    spec = {"driver": driver, "kvstore": "memory://", "metadata": document}
    array = tensorstore.open(spec, create=True).result()
    array[box] = values[box]
    files = {key.decode(): array.kvstore[key] for key in array.kvstore.list().result()}
    return files, array.read().result()


def decode(metadata, stored):
    """One chunk, in the array's axis order and native byte order."""
    encoding = metadata.encoding
    chunk = np.empty([metadata.chunk_shape[axis] for axis in encoding.axis_order], metadata.dtype)
    out = chunk.reshape(-1).view(np.uint8)
    out[:] = 0xA5
    encoding.decode(np.frombuffer(stored, np.uint8), out)
    if encoding.big_endian:
        out.view(f"u{chunk.itemsize}").byteswap(inplace=True)
    return chunk.transpose(np.argsort(encoding.axis_order))


def read_file(metadata, stored):
    index = metadata.shard_index
    if index is None:
        return decode(metadata, stored)
    entries = index.parse(
        stored[: index.nbytes] if index.at_start else stored[-index.nbytes :], len(stored)
    )
    shard = np.full(metadata.file_shape, metadata.fill_value)
    boxes = _boxes(metadata.file_shape, metadata.chunk_shape)
    for (_, box), (offset, nbytes) in zip(boxes, entries, strict=True):
        if offset >= 0:
            shard[box] = decode(metadata, stored[offset : offset + nbytes])
    return shard


def read_array(files):
    metadata = parse_array(parse_document(files.get("zarr.json") or files[".zarray"]))
    padded = np.full(
        [sum(pair) for pair in zip(metadata.shape, metadata.file_shape, strict=True)],
        metadata.fill_value,
    )
    for position, box in _boxes(metadata.shape, metadata.file_shape):
        if stored := files.get(metadata.key_encoding.key(position)):
            padded[box] = read_file(metadata, stored)
    return padded[(*map(slice, metadata.shape), ...)]


def assert_same_bits(actual, expected):
    expected = expected.astype(expected.dtype.newbyteorder("="))
    assert (actual.shape, actual.dtype) == (expected.shape, expected.dtype)
    assert actual.tobytes() == expected.tobytes()


def _boxes(shape, part):
    grid = [-(-whole // length) for whole, length in zip(shape, part, strict=True)]
    for position in np.ndindex(*grid):
        yield (
            position,
            tuple(slice(i * n, (i + 1) * n) for i, n in zip(position, part, strict=True)),
        )
