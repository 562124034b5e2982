"""Codecs that other packages register, and those that are never run."""

import asyncio
import threading
from dataclasses import dataclass

import numcodecs
import numpy as np
import pytest
from format_helpers import (
    LITTLE,
    ZSTD,
    assert_same_bits,
    codec,
    decode,
    random_values,
    read_array,
    sharding,
    v2_document,
    v3_document,
    write_with_zarr,
)
from zarr.abc.codec import ArrayArrayCodec, ArrayBytesCodec, BytesBytesCodec
from zarr.registry import register_codec

from damacy.errors import DecodeError
from damacy.formats import parse_array

VALUES = random_values(np.random.default_rng(0), (8, 12), "uint16")


class Example:
    is_fixed_size = True

    @classmethod
    def from_dict(cls, data):
        return cls()

    def to_dict(self):
        return {"name": f"example.{type(self).__name__.lower()}"}

    def compute_encoded_size(self, input_byte_length, chunk_spec):
        return input_byte_length


@dataclass(frozen=True)
class Invert(Example, ArrayArrayCodec):
    async def _decode_single(self, chunk, spec):
        inverted = await asyncio.to_thread(np.invert, chunk.as_numpy_array())
        return spec.prototype.nd_buffer.from_numpy_array(inverted)

    _encode_single = _decode_single


@dataclass(frozen=True)
class Text(Example, ArrayBytesCodec):
    """Its claim of a fixed size is wrong, as in many a real codec."""

    async def _encode_single(self, chunk, spec):
        text = " ".join(map(str, chunk.as_numpy_array().flat))
        return spec.prototype.buffer.from_bytes(text.encode())

    async def _decode_single(self, chunk, spec):
        numbers = np.array([int(word) for word in chunk.to_bytes().split()])
        return spec.prototype.nd_buffer.from_numpy_array(numbers.reshape(spec.shape))


@dataclass(frozen=True)
class Reverse(Example, BytesBytesCodec):
    async def _decode_single(self, chunk, spec):
        return spec.prototype.buffer.from_bytes(chunk.to_bytes()[::-1])

    _encode_single = _decode_single


class Mirror(numcodecs.abc.Codec):
    codec_id = "example_mirror"

    def encode(self, buf):
        return numcodecs.compat.ensure_bytes(buf)[::-1]

    def decode(self, buf, out=None):
        return self.encode(buf)


class Objects(Mirror):
    codec_id = "example_objects"

    def decode(self, buf, out=None):
        return np.full(6, None)


class Harmless(numcodecs.Pickle):
    codec_id = "example_harmless"


@pytest.fixture(autouse=True)
def _register(monkeypatch):
    for codec_class in (Invert, Text, Reverse):
        register_codec(codec_class().to_dict()["name"], codec_class)
    for codec_class in (Mirror, Objects, Harmless):
        monkeypatch.setitem(numcodecs.registry.codec_registry, codec_class.codec_id, codec_class)


@pytest.mark.parametrize(
    "codecs",
    [
        [codec("example.invert"), LITTLE, ZSTD],
        [codec("example.text"), ZSTD],
        [LITTLE, ZSTD, codec("example.reverse")],
        [sharding([2, 3], index_codecs=[LITTLE, codec("example.reverse")])],
    ],
)
def test_registered_zarr_codec_decodes_and_leaves_no_thread(codecs):
    # Newer zarr-python believes the wrong size that Text claims.
    files, _ = write_with_zarr(v3_document(codecs=codecs), VALUES, read_back=False)
    threads = set(threading.enumerate())
    assert_same_bits(read_array(files), VALUES)
    assert set(threading.enumerate()) <= threads


def test_zarr_codec_decodes_under_a_running_event_loop():
    async def read():
        return decode(parse_array(v3_document(codecs=["example.text"])), b"7 " * 24)

    assert (asyncio.run(read()) == 7).all()


def test_zarr_codec_that_fails_is_a_typed_error():
    with pytest.raises(DecodeError, match=r"example\.text"):
        decode(parse_array(v3_document(codecs=["example.text"])), b"seven")


def test_scale_offset_is_decoded():
    pytest.importorskip("zarr.codecs.scale_offset")
    codecs = [codec("scale_offset", offset=3, scale=0.1), LITTLE]
    document = v3_document(data_type="float32", codecs=codecs)
    files, expected = write_with_zarr(document, VALUES.astype(np.float32))
    assert_same_bits(read_array(files), expected)


def test_registered_numcodec_decodes_and_its_size_is_checked():
    document = v2_document(filters=[{"id": "example_mirror"}], compressor={"id": "zstd"})
    files, _ = write_with_zarr(document, VALUES)
    assert_same_bits(read_array(files), VALUES)
    metadata = parse_array(v3_document(codecs=[LITTLE, "numcodecs.example_mirror"]))
    assert_same_bits(decode(metadata, VALUES[:4, :6].tobytes()[::-1]), VALUES[:4, :6])
    with pytest.raises(DecodeError, match="47 bytes"):
        decode(metadata, bytes(47))


def test_objects_are_never_taken_for_numbers():
    with pytest.raises(DecodeError, match="Python objects"):
        decode(parse_array(v2_document(compressor={"id": "example_objects"})), bytes(48))


@pytest.mark.parametrize("name", ["pickle", "json2", "msgpack2", "vlen-array", "example_harmless"])
def test_codecs_that_build_objects_are_refused(name):
    prefixed = {"name": f"numcodecs.{name}"}
    for document in (
        v2_document(compressor={"id": name}),
        v2_document(filters=[{"id": name}]),
        v2_document(compressor={"id": "example_mirror", "codecs": [{"id": name}]}),
        v3_document(codecs=[LITTLE, prefixed]),
        v3_document(codecs=[LITTLE, prefixed | {"must_understand": False}]),
        v3_document(codecs=[LITTLE, codec("numcodecs.zlib", id=name)]),
        v3_document(codecs=[sharding([2, 3], [sharding([1, 1], [LITTLE, prefixed])])]),
        v3_document(codecs=[sharding([2, 3], index_codecs=[LITTLE, prefixed])]),
    ):
        with pytest.raises(DecodeError, match=f"{name}' is refused"):
            parse_array(document)
