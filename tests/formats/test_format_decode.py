"""Chunks as unusual writers leave them, and damaged ones."""

import bz2
import gzip
import lzma
import struct
import sys
import tracemalloc
from concurrent.futures import ThreadPoolExecutor

import numcodecs
import numpy as np
import pytest
from format_helpers import assert_same_bits, decode, read_array, v2_document, write_with_tensorstore

from damacy.errors import DecodeError
from damacy.formats import parse_array

DATA = np.random.default_rng(0).integers(4, size=4096, dtype=np.uint8).tobytes()
COMPRESSORS = ["zstd", "lz4", "blosc", "gzip", "zlib", "bz2", "lzma"]
CHECKSUMS = ["crc32c", "crc32", "adler32", "fletcher32", "jenkins_lookup3"]
ZSTD_MAGIC = struct.pack("<I", 0xFD2FB528)
SKIPPABLE_FRAME = struct.pack("<II", 0x184D2A53, 3) + b"abc"


def array_of(*names, nbytes=4096):
    filters = [{"id": name} for name in names]
    return parse_array(v2_document(shape=[nbytes], chunks=[nbytes], dtype="|u1", filters=filters))


def encode(name, data):
    return bytes(numcodecs.get_codec({"id": name}).encode(data))


def zstd_without_size(data):
    """As a streaming writer leaves it: the same blocks, under a header with a window alone."""
    frame = encode("zstd", data)
    assert frame[4] & 0x3F == 0x20
    return ZSTD_MAGIC + b"\x00\x50" + frame[5 + (1, 2, 4, 8)[frame[4] >> 6] :]


ZSTD_FRAMINGS = {
    "no size": zstd_without_size,
    "two frames": lambda data: encode("zstd", data[:100]) + encode("zstd", data[100:]),
    "mixed frames": lambda data: encode("zstd", data[:100]) + zstd_without_size(data[100:]),
    "skippable first": lambda data: SKIPPABLE_FRAME + encode("zstd", data),
    "skippable last": lambda data: encode("zstd", data) + SKIPPABLE_FRAME,
    "checksum": lambda data: SKIPPABLE_FRAME + numcodecs.Zstd(checksum=True).encode(data),
}


@pytest.mark.parametrize("framing", ZSTD_FRAMINGS)
def test_each_zstd_framing_is_decoded(framing):
    frame = ZSTD_FRAMINGS[framing]
    assert decode(array_of("zstd"), frame(DATA)).tobytes() == DATA
    assert decode(array_of("lz4", "zstd"), frame(encode("lz4", DATA))).tobytes() == DATA
    for wrong in (frame(DATA[:-1]), frame(DATA + b"x"), frame(DATA)[:-1]):
        with pytest.raises(DecodeError, match="zstd"):
            decode(array_of("zstd"), wrong)


@pytest.mark.parametrize(("name", "module"), [("gzip", gzip), ("bz2", bz2), ("lzma", lzma)])
def test_concatenated_streams_are_decoded_up_to_the_chunks_size(name, module):
    stored = b"".join(map(module.compress, (DATA[:10], b"", DATA[10:])))
    assert decode(array_of(name), stored).tobytes() == DATA
    with pytest.raises(DecodeError, match="more than"):
        decode(array_of(name), stored + module.compress(b"x"))


def test_stream_longer_than_one_feed_is_decoded():
    data = np.random.default_rng(0).bytes(5 * 2**20)
    stored = bz2.compress(data[:-100], 1) + bz2.compress(data[-100:], 1)
    assert decode(array_of("bz2", nbytes=len(data)), stored).tobytes() == data


@pytest.mark.parametrize(("name", "offset"), [("gzip", -6), ("zlib", -1)])
def test_deflate_tells_a_bad_checksum_from_a_truncated_stream(name, offset):
    stored = bytearray(encode(name, DATA))
    with pytest.raises(DecodeError, match="truncated"):
        decode(array_of(name), bytes(stored[: len(stored) // 2]))
    stored[offset] ^= 1
    with pytest.raises(DecodeError, match="checksum"):
        decode(array_of(name), bytes(stored))


@pytest.mark.parametrize("name", ["blosc", "gzip", "zlib"])
def test_trailing_zeros_are_ignored(name):
    assert decode(array_of(name), encode(name, DATA) + bytes(16)).tobytes() == DATA


def test_blosc_header_overrules_the_metadata():
    for cname, clevel in [("zstd", 1), ("blosclz", 1), ("lz4", 0)]:
        blosc = numcodecs.Blosc(cname, clevel, numcodecs.Blosc.BITSHUFFLE, blocksize=1000)
        stored = blosc.encode(np.frombuffer(DATA, np.uint64))
        assert decode(array_of("blosc"), stored).tobytes() == DATA


def snappy_files(values, **settings):
    compressor = {"id": "blosc", "cname": "snappy", "clevel": 5, "shuffle": 1} | settings
    shape = list(values.shape)
    document = v2_document(shape=shape, chunks=shape, dtype=values.dtype.str, compressor=compressor)
    return write_with_tensorstore(document, values)[0]


@pytest.mark.parametrize("shuffle", [0, 1, 2])
@pytest.mark.parametrize("dtype", ["u1", "u2", "f8"])
@pytest.mark.parametrize(
    ("length", "settings"),
    [(3, {}), (200, {}), (5000, {"clevel": 0}), (5003, {"blocksize": 512}), (300_007, {})],
)
def test_blosc_snappy_is_decoded(shuffle, dtype, length, settings):
    rng = np.random.default_rng(0)
    values = rng.integers(1, 3, length).astype(dtype)
    values[: length // 3] = rng.integers(256, size=length // 3)  # some streams stay raw
    assert_same_bits(read_array(snappy_files(values, shuffle=shuffle, **settings)), values)


def test_blosc_snappy_names_its_package(monkeypatch):
    monkeypatch.setitem(sys.modules, "cramjam", None)
    with pytest.raises(DecodeError, match="pip install cramjam"):
        read_array(snappy_files(np.ones(4096, np.uint16)))


@pytest.mark.parametrize("name", [*COMPRESSORS, *CHECKSUMS, "shuffle", "base64"])
def test_truncated_or_wrongly_sized_stream_is_refused(name):
    stored = encode(name, DATA)
    truncated = [stored[:length] for length in (0, 1, 4, 15, 16, len(stored) // 2, -1)]
    for wrong in (encode(name, DATA[:-4]), encode(name, DATA + b"four"), *truncated):
        with pytest.raises(DecodeError):
            decode(array_of(name), wrong)


@pytest.mark.parametrize("stored", [b"", DATA[:-1], DATA + b"x"], ids=len)
def test_raw_chunk_of_wrong_size_is_refused(stored):
    with pytest.raises(DecodeError, match=f"{len(stored)} bytes .* 4096"):
        decode(array_of(), stored)


@pytest.mark.parametrize("name", CHECKSUMS)
def test_bad_checksum_is_refused(name):
    stored = bytearray(encode(name, DATA))
    stored[100] ^= 1
    with pytest.raises(DecodeError, match=name):
        decode(array_of(name), stored)
    with pytest.raises(DecodeError, match="truncated"):
        decode(array_of("zstd", name), stored[:3])


def assert_refused_in_little_memory(name, bomb):
    for metadata in (array_of(name), array_of("lz4", name)):
        tracemalloc.start()
        try:
            with pytest.raises(DecodeError, match=name):
                decode(metadata, bomb)
            assert tracemalloc.get_traced_memory()[1] < 2**20
        finally:
            tracemalloc.stop()


@pytest.mark.parametrize("name", COMPRESSORS)
def test_bomb_is_refused_in_little_memory(name):
    zeros = bytes(8 * 2**20)
    # lzma's dictionary counts as memory too, and its default one is large.
    bomb = lzma.compress(zeros, preset=0) if name == "lzma" else encode(name, zeros)
    assert_refused_in_little_memory(name, bomb)


def test_zstd_bomb_that_declares_no_size_is_refused_in_little_memory():
    def run_of_zeros(is_last):
        return (2**17 << 3 | 1 << 1 | is_last).to_bytes(3, "little") + b"\0"

    bomb = ZSTD_MAGIC + b"\x00\x50" + run_of_zeros(False) * 2**13 + run_of_zeros(True)
    assert_refused_in_little_memory("zstd", bomb)


@pytest.mark.parametrize("name", ["pcodec", "zfpy"])
def test_optional_compressors_chunk_of_wrong_size_is_refused(name):
    pytest.importorskip(name)
    metadata = parse_array(v2_document(dtype="<f4", compressor={"id": name}))
    values = np.random.default_rng(0).random((5, 6), np.float32)
    stored = encode(name, values[:4])
    assert np.array_equal(decode(metadata, stored), values[:4])
    for wrong in (encode(name, values), encode(name, values[:3]), stored[:-16], stored[:8], b""):
        with pytest.raises(DecodeError, match=name):
            decode(metadata, wrong)


@pytest.mark.parametrize("name", COMPRESSORS)
def test_threads_share_a_decoder(name):
    metadata = array_of("shuffle", name, "crc32c")
    chunks = [DATA[shift:] + DATA[:shift] for shift in range(16)]
    stored = [encode("crc32c", encode(name, encode("shuffle", chunk))) for chunk in chunks]
    with ThreadPoolExecutor(4) as threads:
        decoded = threads.map(lambda data: decode(metadata, data).tobytes(), stored * 4)
        assert list(decoded) == chunks * 4


@pytest.mark.parametrize(
    "out", [np.empty(4095, np.uint8), np.empty(8192, np.uint8)[::2], np.frombuffer(DATA, np.uint8)]
)
def test_unfit_destination_is_never_written(out):
    with pytest.raises(ValueError, match="4096 contiguous"):
        array_of("blosc").encoding.decode(np.frombuffer(encode("blosc", DATA), np.uint8), out)
