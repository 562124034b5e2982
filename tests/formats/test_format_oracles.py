"""What zarr-python and TensorStore write is read back to the bit."""

import json

import numcodecs
import numpy as np
import pytest
from format_helpers import (
    BFLOAT16,
    BIG,
    LITTLE,
    ZSTD,
    assert_same_bits,
    codec,
    random_values,
    read_array,
    transpose,
    v2_document,
    v3_document,
    write_with_tensorstore,
    write_with_zarr,
)
from random_arrays import random_v2_array, random_v3_array

WRITERS = pytest.mark.parametrize("write", [write_with_zarr, write_with_tensorstore])


@WRITERS
@pytest.mark.parametrize("seed", range(60))
def test_random_v3_array_is_read_to_the_bit(write, seed):
    files, expected = random_v3_array(np.random.default_rng(seed), write)
    assert_same_bits(read_array(files), expected)


@WRITERS
@pytest.mark.parametrize("seed", range(40))
def test_random_v2_array_is_read_to_the_bit(write, seed):
    files, expected = random_v2_array(np.random.default_rng(seed), write)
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
def test_array_of_rank_0_is_read(write, document):
    files, _ = write(document, np.array(513, np.uint16))
    assert_same_bits(read_array(files), np.array(513, np.uint16))


@pytest.mark.parametrize(
    "document", [v2_document(dtype="bfloat16"), v3_document(data_type="bfloat16")]
)
def test_bfloat16_is_read_to_the_bit(document):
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
def test_numcodecs_byte_codec_reads_as_in_zarr_python(config):
    check_against_zarr(v2_document(compressor=config), "uint16")
    check_against_zarr(v2_document(filters=[config], compressor={"id": "zstd"}), "uint16")
    check_against_zarr(v3_document(codecs=[LITTLE, in_v3(config)]), "uint16")


@pytest.mark.parametrize(("dtype", "config"), FILTERS, ids=str)
@pytest.mark.parametrize("order", "CF")
def test_numcodecs_filter_in_v2_reads_as_in_zarr_python(dtype, config, order):
    document = v2_document(
        dtype=np.dtype(dtype).str, order=order, filters=[config], compressor={"id": "zlib"}
    )
    check_against_zarr(document, dtype)


@pytest.mark.parametrize(("dtype", "config"), FILTERS[:-1], ids=str)
def test_numcodecs_filter_in_v3_reads_as_in_zarr_python(dtype, config):
    document = v3_document(data_type=dtype, codecs=[transpose(1, 0), in_v3(config), LITTLE, ZSTD])
    check_against_zarr(document, dtype)


def test_filter_on_big_endian_v2_array_reads_as_in_zarr_python():
    filters = [{"id": "delta", "dtype": ">i4"}, {"id": "base64"}]
    check_against_zarr(v2_document(dtype=">i4", filters=filters), "int32")


def test_byte_order_is_undone_before_a_v3_filter():
    values = np.arange(24, dtype=np.int32).reshape(4, 6) ** 3
    document = v3_document(shape=[4, 6], data_type="int32", codecs=[codec("numcodecs.delta"), BIG])
    stored = numcodecs.Delta("i4").encode(values).astype(">i4").tobytes()
    files = {"zarr.json": json.dumps(document).encode(), "c/0/0": stored}
    assert_same_bits(read_array(files), values)


@pytest.mark.parametrize("config", [{"id": "pcodec"}, {"id": "zfpy", "tolerance": 0.01}], ids=str)
def test_optional_compressor_reads_as_in_zarr_python(config):
    pytest.importorskip(config["id"])
    check_against_zarr(v2_document(dtype="<f4", compressor=config), "float32")
    check_against_zarr(v3_document(data_type="float64", codecs=[in_v3(config)]), "float64")
