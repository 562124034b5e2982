"""Whatever is stored, only typed errors come out."""

import copy
import json
import math
import random

import numpy as np
import pytest
from format_helpers import (
    BIG,
    CRC32C,
    GZIP,
    LITTLE,
    ZSTD,
    codec,
    decode,
    random_values,
    read_file,
    sharding,
    transpose,
    v2_document,
    v3_document,
    write_with_tensorstore,
    write_with_zarr,
)

from damacy.errors import DamacyError, DecodeError
from damacy.formats import parse_array, parse_document

ROUNDS = 1500
FILTERS = [
    {"id": "fixedscaleoffset", "offset": 1, "scale": 2, "dtype": "<f4", "astype": "<i2"},
    {"id": "delta", "dtype": "<i2"},
    {"id": "shuffle", "elementsize": 2},
    {"id": "crc32", "location": "end"},
]
DOCUMENTS = [
    v2_document(dtype=">f4", order="F", filters=FILTERS, compressor={"id": "lzma", "format": 1}),
    v3_document(codecs=[codec("numcodecs.astype", encode_dtype="u2"), transpose(1, 0), BIG, GZIP]),
    v3_document(
        data_type="float32",
        fill_value="0x7fc00001",
        codecs=[
            transpose(1, 0),
            sharding([3, 2], [sharding([1, 2], [BIG, codec("blosc", cname="lz4")])]),
        ],
    ),
]
ODD_VALUES = [
    *(None, True, False, 0, 1, -1, 2, 3, 2**31, 2**62, 2**64, 10**400, 0.5, 1e300, math.nan),
    *("", "F", "<f8", "|O", "bool", "bfloat16", "0x", "\ud800", "x" * 999),
    *("bytes", "zstd", "packbits", "quantize", "jenkins_lookup3", "numcodecs.packbits"),
    *([], {}, [[]], [0], [1, 1], [None, None], [2**40, 2**40], ["bytes"], {"name": []}, {"id": {}}),
]


def slots(value):
    if isinstance(value, dict | list):
        for key in list(value) if isinstance(value, dict) else range(len(value)):
            yield value, key
            yield from slots(value[key])


def mutate_document(rng, document):
    document = copy.deepcopy(document)
    for _ in range(rng.randint(1, 2)):
        places = list(slots(document))
        (parent, key), (other_parent, other_key) = rng.choices(places, k=2)
        if rng.random() < 0.15:
            del parent[key]
        else:
            value = rng.choice(ODD_VALUES) if rng.random() < 0.8 else other_parent[other_key]
            parent[key] = copy.deepcopy(value)
    return document


def mutate_bytes(rng, data):
    data = bytearray(data)
    # Headers and indexes lie at the ends.
    at = rng.choice([rng.randrange(len(data)), rng.randrange(24), -rng.randrange(24)]) % len(data)
    match rng.randrange(5):
        case 0:
            del data[at:]
        case 1:
            data[at:at] = rng.randbytes(rng.randint(1, 8))
        case 2:
            word = rng.choice([0, 1, 2**31 - 1, 2**31, 2**32 - 1])
            data[at : at + 4] = word.to_bytes(4, "little")
        case _:
            data[at] ^= 1 << rng.randrange(8)
    return bytes(data)


@pytest.mark.parametrize("document", DOCUMENTS)
def test_mutated_metadata_gives_only_typed_errors(document):
    rng = random.Random(0)
    n_refused = 0
    for _ in range(ROUNDS):
        try:
            metadata = parse_array(mutate_document(rng, document))
        except DamacyError as error:
            assert len(str(error)) < 500
            n_refused += 1
            continue
        assert sorted(metadata.encoding.axis_order) == list(range(len(metadata.shape)))
        assert not np.any(np.mod(metadata.file_shape, metadata.chunk_shape))
        if math.prod(metadata.chunk_shape) < 2**16:
            with pytest.raises(DecodeError):
                decode(metadata, b"")
    assert ROUNDS / 2 < n_refused < ROUNDS


@pytest.mark.parametrize("encoding", ["utf-8", "utf-16"])
def test_mutated_metadata_text_gives_only_typed_errors(encoding):
    rng = random.Random(0)
    text = json.dumps(DOCUMENTS[-1]).encode(encoding)
    n_refused = 0
    for _ in range(ROUNDS):
        try:
            parse_array(parse_document(mutate_bytes(rng, text)))
        except DamacyError:
            n_refused += 1
    assert ROUNDS / 2 < n_refused < ROUNDS


@pytest.mark.parametrize("location", ["start", "end"])
def test_mutated_shard_index_is_refused_or_stays_within_its_file(location):
    shard = sharding([2, 3], index_codecs=[LITTLE], index_location=location)
    index = parse_array(v3_document(codecs=[shard])).shard_index
    start, stop = (64, 1000) if index.at_start else (0, 936)
    stored = np.array([[64, 100], [-1, -1], [836, 100], [200, 1]], "<i8").tobytes()
    rng = random.Random(0)
    n_refused = 0
    for _ in range(ROUNDS):
        try:
            entries = index.parse(mutate_bytes(rng, stored), 1000).tolist()
        except DecodeError:
            n_refused += 1
            continue
        for offset, nbytes in entries:
            assert offset == nbytes == -1 or start <= offset < offset + nbytes <= stop
    assert ROUNDS / 2 < n_refused < ROUNDS


def blosc(cname, shuffle):
    return codec("blosc", cname=cname, shuffle=shuffle, clevel=5, typesize=4, blocksize=256)


# Each chain, and whether a checksum guards all that it stores.
CHAINS = {
    "zstd": ([LITTLE, ZSTD], False),
    "zstd twice": ([LITTLE, ZSTD, ZSTD], False),
    "zstd, crc32c": ([LITTLE, ZSTD, CRC32C], True),
    "gzip": ([LITTLE, GZIP], True),
    "lz4": ([LITTLE, codec("numcodecs.lz4")], False),
    "bz2": ([LITTLE, codec("numcodecs.bz2")], True),
    "lzma": ([LITTLE, codec("numcodecs.lzma", preset=0)], True),
    "zlib, fletcher32": ([LITTLE, codec("numcodecs.zlib"), codec("numcodecs.fletcher32")], True),
    "blosc lz4": ([LITTLE, blosc("lz4", "shuffle")], False),
    "blosc zstd": ([LITTLE, blosc("zstd", "bitshuffle")], False),
    "blosc blosclz": ([LITTLE, blosc("blosclz", "shuffle")], False),
    "blosc snappy": ([LITTLE, blosc("snappy", "shuffle")], False),
    "nested shards": (
        [sharding([16, 32], [sharding([8, 16], [LITTLE, ZSTD], [LITTLE])], [LITTLE])],
        False,
    ),
    "wrapped shard": ([sharding([16, 16]), GZIP], True),
    "pcodec": ([codec("numcodecs.pcodec")], False),
    "zfpy": ([codec("numcodecs.zfpy")], False),
}


@pytest.mark.parametrize("name", CHAINS)
def test_mutated_chunk_gives_only_typed_errors(name):
    if name in ("pcodec", "zfpy"):
        pytest.importorskip(name)
    codecs, is_guarded = CHAINS[name]
    document = v3_document([32, 32], shape=[32, 32], data_type="float32", codecs=codecs)
    write = write_with_tensorstore if "snappy" in name else write_with_zarr
    files, expected = write(document, random_values(np.random.default_rng(0), (32, 32), "float32"))
    metadata = parse_array(document)
    rng = random.Random(0)
    n_refused = 0
    for _ in range(ROUNDS // 3):
        try:
            values = read_file(metadata, mutate_bytes(rng, files["c/0/0"]))
        except DecodeError:
            n_refused += 1
            continue
        assert not is_guarded or np.array_equal(values, expected)
    assert n_refused > ROUNDS / 20
