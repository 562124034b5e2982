"""What zarr-python and TensorStore write is read back to the bit."""

import json

import numcodecs
import numpy as np
import pytest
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
    read_array,
    sharding,
    transpose,
    v2_document,
    v3_document,
    write_with_tensorstore,
    write_with_zarr,
)

WRITERS = pytest.mark.parametrize("write", [write_with_zarr, write_with_tensorstore])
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


@WRITERS
@pytest.mark.parametrize("seed", range(60))
def test_random_v3_array(write, seed):
    rng = np.random.default_rng(seed)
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
    assert_same_bits(read_array(files), expected)


@WRITERS
@pytest.mark.parametrize("seed", range(40))
def test_random_v2_array(write, seed):
    rng = np.random.default_rng(seed)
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
    assert_same_bits(read_array(files), expected)


@WRITERS
@pytest.mark.parametrize(
    "document",
    [
        v2_document(shape=[], chunks=[]),
        v3_document([], shape=[], codecs=[BIG, ZSTD]),
        v3_document([], shape=[], chunk_key_encoding={"name": "v2"}),
    ],
)
def test_rank_0(write, document):
    files, _ = write(document, np.array(513, np.uint16))
    assert_same_bits(read_array(files), np.array(513, np.uint16))


@pytest.mark.parametrize(
    "document", [v2_document(dtype="bfloat16"), v3_document(data_type="bfloat16")]
)
def test_bfloat16(document):
    values = random_values(np.random.default_rng(0), (8, 12), BFLOAT16)
    files, _ = write_with_tensorstore(document, values)
    assert_same_bits(read_array(files), values)


BYTE_CODECS = [
    *({"id": name} for name in ("zstd", "lz4", "gzip", "zlib", "blosc", "bz2", "lzma")),
    *({"id": name} for name in ("crc32", "crc32c", "adler32", "fletcher32", "jenkins_lookup3")),
    {"id": "crc32c", "location": "start"},
    {"id": "lzma", "format": 2},
    {"id": "lzma", "format": 3, "filters": [{"id": 3, "dist": 2}, {"id": 33, "preset": 1}]},
    {"id": "shuffle", "elementsize": 4},
    {"id": "shuffle", "elementsize": 24},
]
FILTERS = [
    ("int32", {"id": "delta", "dtype": "<i4"}),
    ("int16", {"id": "delta", "dtype": "<i2", "astype": "<i4"}),
    ("float32", {"id": "bitround", "keepbits": 5}),
    ("float64", {"id": "quantize", "digits": 1, "dtype": "<f8"}),
    ("float64", {"id": "astype", "encode_dtype": "<f4", "decode_dtype": "<f8"}),
    (
        "float32",
        {"id": "fixedscaleoffset", "offset": 3, "scale": 10, "dtype": "<f4", "astype": "<i2"},
    ),
    ("bool", {"id": "packbits"}),
]


def in_v3(config):
    return codec(f"numcodecs.{config['id']}", **{k: v for k, v in config.items() if k != "id"})


def check_against_zarr(document, dtype):
    values = random_values(np.random.default_rng(0), document["shape"], dtype)
    files, expected = write_with_zarr(document, values)
    assert_same_bits(read_array(files), expected)


@pytest.mark.parametrize("config", BYTE_CODECS, ids=str)
def test_numcodecs_byte_codec(config):
    check_against_zarr(v2_document(compressor=config), "uint16")
    check_against_zarr(v2_document(filters=[config], compressor={"id": "zstd"}), "uint16")
    check_against_zarr(v3_document(codecs=[LITTLE, in_v3(config)]), "uint16")


@pytest.mark.parametrize(("dtype", "config"), FILTERS, ids=str)
@pytest.mark.parametrize("order", "CF")
def test_numcodecs_filter_in_v2(dtype, config, order):
    document = v2_document(
        dtype=np.dtype(dtype).str, order=order, filters=[config], compressor={"id": "zlib"}
    )
    check_against_zarr(document, dtype)


@pytest.mark.parametrize(("dtype", "config"), FILTERS[:-1], ids=str)
def test_numcodecs_filter_in_v3(dtype, config):
    document = v3_document(data_type=dtype, codecs=[transpose(1, 0), in_v3(config), LITTLE, ZSTD])
    check_against_zarr(document, dtype)


def test_filter_on_big_endian_v2_array():
    filters = [{"id": "delta", "dtype": ">i4"}, {"id": "base64"}]
    check_against_zarr(v2_document(dtype=">i4", filters=filters), "int32")


def test_byte_order_is_undone_before_a_v3_filter():
    values = np.arange(24, dtype=np.int32).reshape(4, 6) ** 3
    document = v3_document(shape=[4, 6], data_type="int32", codecs=[codec("numcodecs.delta"), BIG])
    stored = numcodecs.Delta("i4").encode(values).astype(">i4").tobytes()
    files = {"zarr.json": json.dumps(document).encode(), "c/0/0": stored}
    assert_same_bits(read_array(files), values)


@pytest.mark.parametrize("config", [{"id": "pcodec"}, {"id": "zfpy", "tolerance": 0.01}], ids=str)
def test_optional_compressor(config):
    pytest.importorskip(config["id"])
    check_against_zarr(v2_document(dtype="<f4", compressor=config), "float32")
    check_against_zarr(v3_document(data_type="float64", codecs=[in_v3(config)]), "float64")
