"""Seeded arrays over the options of both Zarr versions, as (files, values)."""

import numpy as np
from format_helpers import (
    BFLOAT16,
    BIG,
    CRC32C,
    GZIP,
    LITTLE,
    NUMPY_TYPES,
    ZSTD,
    assert_same_bits,
    codec,
    random_values,
    sharding,
    transpose,
    v2_document,
    v3_document,
    write_with_tensorstore,
    write_with_zarr,
)

BLOSC_COMPRESSORS = ["blosclz", "lz4", "lz4hc", "zlib", "zstd"]


def pick(rng, options):
    return options[rng.integers(len(options))]


def random_layout(rng, write):
    dtypes = NUMPY_TYPES if write is write_with_zarr else [*NUMPY_TYPES, BFLOAT16]
    dtype = np.dtype(pick(rng, dtypes))
    rank = rng.integers(1, 5)
    file_shape = [pick(rng, [1, 2, 4, 6] if rank < 3 else [1, 2, 4]) for _ in range(rank)]
    shape = [int(rng.integers(1, 2 * length + 1)) for length in file_shape]
    values = random_values(rng, shape, dtype)
    box = tuple(slice(int(rng.integers(length // 2 + 1)), length) for length in shape)
    fill = random_values(rng, (), dtype)
    return values, box, file_shape, float(fill) if dtype == BFLOAT16 else fill.item()


def random_chain(rng, shape, depth, unrestricted):
    """zarr-python cannot write every valid chain, and TensorStore wraps no shard."""
    codecs = []
    is_shard = depth < 2 and rng.random() < 0.5
    for _ in range(rng.integers(3) if unrestricted else rng.integers(2) * (not is_shard)):
        order = rng.permutation(len(shape)).tolist()
        codecs.append(transpose(*order))
        shape = [shape[axis] for axis in order]
    if is_shard:
        inner = [
            pick(rng, [n for n in range(1, length + 1) if length % n == 0]) for length in shape
        ]
        index_codecs = [LITTLE, CRC32C][: rng.integers(1, 3)]
        if unrestricted and rng.random() < 0.5:
            index_codecs[:1] = [transpose(*rng.permutation(len(shape) + 1).tolist()), BIG]
        inner_codecs = random_chain(rng, inner, depth + 1, unrestricted)
        codecs.append(sharding(inner, inner_codecs, index_codecs, pick(rng, ["start", "end"])))
        if unrestricted:
            return codecs
    else:
        codecs.append(pick(rng, [LITTLE, BIG]))
    blosc = codec(
        "blosc",
        cname=pick(rng, BLOSC_COMPRESSORS),
        shuffle=pick(rng, ["noshuffle", "shuffle", "bitshuffle"]),
        clevel=1,
        typesize=pick(rng, [1, 2, 4]),
        blocksize=0,
    )
    return codecs + [pick(rng, [ZSTD, GZIP, blosc, CRC32C]) for _ in range(rng.integers(3))]


def random_v3_array(rng, write):
    values, box, file_shape, fill = random_layout(rng, write)
    document = v3_document(
        file_shape,
        shape=list(values.shape),
        data_type=values.dtype.name,
        fill_value=fill,
        chunk_key_encoding=codec(pick(rng, ["default", "v2"]), separator=pick(rng, "/.")),
        codecs=random_chain(rng, file_shape, 0, unrestricted=write is write_with_tensorstore),
    )
    files, expected = write(document, values, box)
    assert_same_bits(expected[box], values[box])
    return files, expected


def random_v2_array(rng, write):
    values, box, file_shape, fill = random_layout(rng, write)
    blosc = {
        "id": "blosc",
        "cname": pick(rng, BLOSC_COMPRESSORS),
        "shuffle": pick(rng, [-1, 0, 1, 2]),
    }
    others = [{"id": name, "level": 1} for name in ("zstd", "zlib", "gzip", "bz2")]
    dtype = values.dtype
    document = v2_document(
        shape=list(values.shape),
        chunks=file_shape,
        dtype="bfloat16" if dtype == BFLOAT16 else dtype.newbyteorder(pick(rng, "<>")).str,
        fill_value=fill,
        order=pick(rng, "CF") if values.ndim > 1 else "C",  # as TensorStore insists
        dimension_separator=pick(rng, "/."),
        compressor=pick(rng, [None, blosc, blosc, *others]),
    )
    files, expected = write(document, values, box)
    return files, expected
