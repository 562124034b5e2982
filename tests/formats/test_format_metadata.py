import re
import subprocess
import sys
from pathlib import Path

import numcodecs
import numpy as np
import pytest
from format_helpers import (
    BIG,
    CRC32C,
    GZIP,
    LITTLE,
    ZSTD,
    codec,
    sharding,
    transpose,
    v2_document,
    v3_document,
)

import damacy
from damacy.config import MAX_RANK
from damacy.errors import BudgetExceeded, DecodeError, DtypeMismatch, RankMismatch
from damacy.formats import limits, parse_array
from damacy.formats.metadata import Compression

SHUFFLE = {"id": "shuffle", "elementsize": 2}


def v3_chain(*codecs):
    return v3_document(codecs=list(codecs))


def v2_chain(*filters, compressor=None):
    return v2_document(filters=list(filters), compressor=compressor and {"id": compressor})


@pytest.mark.parametrize(
    ("document", "shuffle_bytes", "compression", "crc32c"),
    [
        (v2_chain(), 0, "NONE", False),
        (v2_chain(compressor="lz4"), 0, "LZ4", False),
        (v2_chain(compressor="crc32c"), 0, "NONE", True),
        (v2_chain(SHUFFLE, compressor="zlib"), 2, "ZLIB", False),
        (v2_chain({"id": "shuffle", "elementsize": "2"}), 2, "NONE", False),
        (v2_chain({"id": "shuffle", "elementsize": 1}), 0, "NONE", False),
        (v2_chain(SHUFFLE, {"id": "zstd"}, {"id": "crc32c"}), 2, "ZSTD", True),
        (v2_chain({"id": "bitround", "keepbits": 3}, compressor="blosc"), 0, "BLOSC", False),
        (v2_chain({"id": "quantize", "digits": 1, "dtype": "<f2"}), 0, "NONE", False),
        (v3_chain("bytes", "zstd", "crc32c"), 0, "ZSTD", True),
        (v3_chain(BIG, GZIP), 0, "GZIP", False),
        (v3_chain(LITTLE, codec("blosc", shuffle=-1)), 0, "BLOSC", False),
        (
            v3_chain("bytes", "numcodecs.shuffle", "numcodecs.lz4", "numcodecs.crc32c"),
            2,
            "LZ4",
            True,
        ),
        (v3_chain("numcodecs.bitround", sharding([2, 3], [LITTLE, ZSTD])), 0, "ZSTD", False),
        (v2_chain(SHUFFLE, {"id": "bz2"}, {"id": "crc32c"}), 0, "OTHER", False),
        (v2_chain({"id": "crc32c", "location": "start"}), 0, "OTHER", False),
        (v2_chain({"id": "delta", "dtype": "<u2"}, compressor="zstd"), 0, "OTHER", False),
        (v3_chain(LITTLE, CRC32C, ZSTD), 0, "OTHER", False),
        (v3_chain(LITTLE, ZSTD, ZSTD), 0, "OTHER", False),
    ],
)
def test_native_chain_is_recognised(document, shuffle_bytes, compression, crc32c):
    encoding = parse_array(document).encoding
    found = (encoding.shuffle_bytes, encoding.compression.name, encoding.crc32c)
    assert found == (shuffle_bytes, compression, crc32c)


def test_encoding_describes_itself_and_names_its_blosc_compressor():
    encoding = parse_array(
        v3_chain(transpose(1, 0), BIG, codec("blosc", cname="zstd"), CRC32C)
    ).encoding
    assert encoding.description == "transpose + big-endian + blosc(zstd) + crc32c"
    assert encoding.blosc_compressor == "zstd"
    assert parse_array(v2_document()).encoding.description == "raw"


@pytest.mark.parametrize(
    ("orders", "axis_order"),
    [(["F"], (2, 1, 0)), (["C"], (0, 1, 2)), ([[1, 2, 0], [0, 2, 1]], (1, 0, 2))],
)
def test_transposes_compose(orders, axis_order):
    codecs = [*(codec("transpose", order=order) for order in orders), LITTLE]
    metadata = parse_array(v3_document([2, 3, 4], shape=[2, 3, 4], codecs=codecs))
    assert metadata.encoding.axis_order == axis_order


def test_shard_under_a_transpose_is_described_in_the_arrays_axes():
    codecs = [transpose(1, 2, 0), sharding([3, 2, 1])]
    metadata = parse_array(v3_document([2, 6, 8], shape=[2, 6, 8], codecs=codecs))
    assert (metadata.file_shape, metadata.chunk_shape) == ((2, 6, 8), (1, 3, 2))
    assert metadata.encoding.axis_order == (1, 2, 0)


def test_nested_shard_is_one_chunk():
    metadata = parse_array(v3_chain(sharding([2, 6], [sharding([1, 3])])))
    assert (metadata.chunk_shape, metadata.shard_index.n_chunks) == ((2, 6), 2)
    assert metadata.encoding.compression is Compression.OTHER


def test_wrapped_shard_is_one_chunk():
    metadata = parse_array(v3_chain(sharding([2, 3]), CRC32C))
    assert (metadata.chunk_shape, metadata.shard_index) == ((4, 6), None)
    assert metadata.encoding.compression is Compression.OTHER


@pytest.mark.parametrize(
    ("document", "key"),
    [
        (v2_document(), "1.2"),
        (v2_document(dimension_separator=None), "1.2"),
        (v2_document(dimension_separator="/"), "1/2"),
        (v3_document(chunk_key_encoding="default"), "c/1/2"),
        (v3_document(chunk_key_encoding=codec("default", separator=".")), "c.1.2"),
        (v3_document(chunk_key_encoding={"name": "v2"}), "1.2"),
    ],
)
def test_chunk_keys_follow_the_key_encoding(document, key):
    assert parse_array(document).key_encoding.key((1, 2)) == key


def test_loosely_written_shapes_are_accepted():
    assert parse_array(v2_document(shape=[0, 12], chunks=[0, 6])).chunk_shape == (1, 6)
    assert parse_array(v3_document(shape=[0, 12.0])).shape == (0, 12)
    assert parse_array(v2_document(shape=8, chunks=4)).shape == (8,)


def test_what_need_not_be_understood_is_skipped():
    optional = {"name": "example.note", "must_understand": False}
    document = v3_chain(optional, LITTLE, optional, ZSTD | {"must_understand": False})
    metadata = parse_array(document | {"note": optional, "storage_transformers": []})
    assert metadata.encoding.compression is Compression.ZSTD
    for field in "storage_transformers", "extensions":
        assert parse_array(v3_document(**{field: [optional, optional]})).shape == (8, 12)
        with pytest.raises(DecodeError, match=field):
            parse_array(v3_document(**{field: [optional, {"name": "example.index"}]}))
    assert parse_array(v2_document(_nczarr_array={"storage": "chunked"})).dtype == np.uint16


@pytest.mark.parametrize(
    ("document", "named"),
    [
        ({}, "zarr_format"),
        ({"zarr_format": 1}, "zarr_format"),
        ({"zarr_format": 2}, "group"),
        ({"zarr_format": 3, "node_type": "group"}, "group"),
        (v2_document(shape=[8, -1]), "shape"),
        (v2_document(shape=[8, True]), "shape"),
        (v2_document(chunks=[4]), "chunks"),
        (v2_document(chunks=[4, 0]), "chunks"),
        (v2_document(order="K"), "order"),
        (v2_document(dtype=2), "dtype"),
        (v2_document(dimension_separator="-"), "dimension_separator"),
        (v2_document(compressor={"level": 1}), "compressor"),
        (v2_chain(compressor="squeeze"), "squeeze"),
        (v2_chain(compressor="imagecodecs_squeeze"), "pip install imagecodecs-numcodecs"),
        (v2_chain({"id": "shuffle", "elementsize": 7}), "elementsize"),
        (v2_chain({"id": "delta", "dtype": "U3"}), "delta"),
        (v2_chain({"id": "astype", "encode_dtype": "u2", "decode_dtype": "O"}), "astype"),
        (v2_chain({"id": "fixedscaleoffset", "dtype": "u2", "offset": 0, "scale": 0}), "scale"),
        (v3_document(note={"name": "example"}), "note"),
        (v3_document(storage_transformers=[{"name": "manifest"}]), "manifest"),
        (v3_document(chunk_grid=codec("rectilinear", chunk_shapes=[[8], [12]])), "rectilinear"),
        (v3_document(chunk_key_encoding={"name": "hashed", "must_understand": False}), "hashed"),
        (v3_chain(LITTLE, "squeeze"), "squeeze"),
        (v3_chain(), "bytes"),
        (v3_chain(ZSTD, LITTLE), "zstd"),
        (v3_chain(LITTLE, transpose(1, 0)), "transpose"),
        (v3_chain(transpose(0, 0), LITTLE), "permutation"),
        (v3_chain(codec("bytes", endian="middle")), "middle"),
        (v3_chain(sharding([3, 3])), "does not divide"),
        (v3_chain(sharding([2, 3], index_codecs=[LITTLE, ZSTD])), "fixed size"),
        (v3_chain(sharding([2, 3], index_location="middle")), "index_location"),
    ],
)
def test_refusal_names_its_cause(document, named):
    with pytest.raises(DecodeError, match=named):
        parse_array(document)


@pytest.mark.parametrize("dtype", ["<U3", "|S4", "|O", "<c8", "<M8[ns]", "<f16", [["x", "<f4"]]])
def test_other_v2_types_are_named(dtype):
    with pytest.raises(DtypeMismatch, match=re.escape(repr(dtype))):
        parse_array(v2_document(dtype=dtype, fill_value="", filters=[{"id": "vlen-utf8"}]))


@pytest.mark.parametrize("name", ["string", "complex64", "r16", "numpy.datetime64", "structured"])
def test_other_v3_types_are_named(name):
    for data_type in (name, codec(name)):
        with pytest.raises(DtypeMismatch, match=name):
            parse_array(v3_document(data_type=data_type, fill_value=[0.0, 0.0]))


@pytest.mark.parametrize("package", ["pcodec", "zfpy"])
def test_missing_package_is_named(package, monkeypatch):
    monkeypatch.setitem(sys.modules, package, None)
    for document in (v2_chain(compressor=package), v3_chain(f"numcodecs.{package}")):
        with pytest.raises(DecodeError, match=f"pip install {package}"):
            parse_array(document)


def test_stored_text_is_shortened():
    with pytest.raises(DecodeError) as caught:
        parse_array(v2_chain(compressor="x" * 10**5))
    assert len(str(caught.value)) < 300


def nested_shards(depth):
    return [sharding([4, 6], nested_shards(depth - 1))] if depth else [LITTLE]


def shard_of(n_chunks):
    return v3_document([n_chunks], shape=[1], codecs=[sharding([1])])


@pytest.mark.parametrize(
    ("document_of", "limit", "error"),
    [
        (lambda n: v2_document(shape=[1] * n, chunks=[1] * n), MAX_RANK, RankMismatch),
        (lambda n: v2_document(shape=[n], chunks=[8]), 2**62 - 1, DecodeError),
        (lambda n: v2_document(shape=[2**31, n], chunks=[1, 1]), 2**31 - 1, DecodeError),
        (lambda n: v2_document(chunks=[n, 1]), limits.MAX_CHUNK_BYTES // 2, BudgetExceeded),
        (shard_of, limits.MAX_SHARD_INDEX_BYTES // 16, BudgetExceeded),
        (lambda n: v2_chain(*[SHUFFLE] * n), limits.MAX_CHAIN_LENGTH, DecodeError),
        (lambda n: v3_chain(LITTLE, *[CRC32C] * (n - 1)), limits.MAX_CHAIN_LENGTH, DecodeError),
        (lambda n: v3_chain(*nested_shards(n)), limits.MAX_SHARD_NESTING, DecodeError),
        (
            lambda n: v2_document(
                chunks=[n, 1], filters=[{"id": "delta", "dtype": "<u2", "astype": "<u8"}]
            ),
            limits.MAX_INTERMEDIATE_BYTES // 8,
            BudgetExceeded,
        ),
    ],
)
def test_metadata_past_a_limit_is_refused(document_of, limit, error):
    parse_array(document_of(limit))
    with pytest.raises(error):
        parse_array(document_of(limit + 1))


def test_a_shard_may_exceed_the_chunk_limit_unless_it_is_decoded_whole():
    shard = sharding([2**10, 2**10])
    assert parse_array(v3_document([2**20, 2**20], codecs=[shard])).shard_index.n_chunks == 2**20
    with pytest.raises(BudgetExceeded):
        parse_array(v3_document([2**20, 2**20], codecs=[shard, ZSTD]))


def test_usual_arrays_need_no_zarr_import_and_leave_no_trace():
    script = f"""
import multiprocessing, os, sys
import numpy as np
from damacy.formats import parse_array

document = {v3_document([2**11, 2**11], codecs=[LITTLE, "numcodecs.blosc"])!r}
stored = np.frombuffer(sys.stdin.buffer.read(), np.uint8)
before = set(os.listdir("/proc/self/task"))
parse_array(document).encoding.decode(stored, np.empty(2**23, np.uint8))
assert set(os.listdir("/proc/self/task")) <= before
assert multiprocessing.get_start_method(allow_none=True) is None
assert "zarr" not in sys.modules
"""
    result = subprocess.run(
        [sys.executable, "-c", script],
        input=numcodecs.Blosc().encode(bytes(2**23)),
        cwd=Path(damacy.__file__).parents[1],
        capture_output=True,
    )
    assert result.returncode == 0, result.stderr.decode()


@pytest.mark.parametrize(
    ("fields", "meant"),
    [
        ({"filters": [{"id": "shuffle", "elemgntsize": 2}]}, "elementsize"),
        ({"filterz": [{"id": "shuffle", "elementsize": 2}]}, "filters"),
    ],
)
def test_a_misspelt_field_is_not_read_as_its_default(fields, meant):
    document = {"zarr_format": 2, "shape": [4], "chunks": [4], "dtype": "<u2", "order": "C"}
    with pytest.raises(DecodeError, match=f"but no .{meant}"):
        parse_array(document | fields)
