"""The two other ways to decode zstd accept no stream that zarr-python's libzstd refuses."""

import ctypes
from ctypes import CFUNCTYPE, c_char_p, c_size_t, c_ssize_t, c_void_p

import pytest
from format_helpers import LITTLE, ZSTD, decode, v3_document
from zstd_frames import mutations, reference

from damacy.errors import DecodeError
from damacy.formats import parse_array
from damacy.formats.codec_library import codec_library


def by_the_cpu_device(source, size):
    """Its libzstd is another copy, of another version."""
    library, target = codec_library(), ctypes.create_string_buffer(size)
    decompress = CFUNCTYPE(c_ssize_t, c_void_p, c_void_p, c_size_t, c_char_p, c_size_t)
    state = CFUNCTYPE(c_void_p)(library.zstd_create)()
    actual = decompress(library.zstd_decompress)(state, target, size, source, len(source))
    CFUNCTYPE(c_size_t, c_void_p)(library.zstd_free)(state)
    return target.raw if actual == size else None


def by_the_host_codec(source, size):
    document = v3_document((size,), shape=[size], data_type="uint8", codecs=[LITTLE, ZSTD])
    try:
        return decode(parse_array(document), source).tobytes()
    except DecodeError:
        return None


@pytest.mark.parametrize("decoder", [by_the_cpu_device, by_the_host_codec])
def test_mutated_frames_are_refused_or_decoded_as_by_libzstd(decoder):
    accepted = refused = 0
    for source, size in mutations(3000, seed=2):
        if size and (decoded := decoder(source, size)) is not None:
            assert decoded == reference(source, size), source.hex()
            accepted += 1
        else:
            refused += 1
    assert accepted > 500 and refused > 500
