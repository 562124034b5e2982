"""The CPU inflates a short stream from a copy with zeros behind it. They never count as its own."""

import gzip
import json
import zlib

import numpy as np
import pytest
from format_helpers import v2_document
from pipeline_helpers import CPU, read_whole, store

import damacy

COMPRESS = {"gzip": gzip.compress, "zlib": zlib.compress}


def read(folder, name, stream, size):
    compressor = {"id": name, "level": 1}
    document = v2_document(shape=[size], chunks=[size], dtype="|u1", compressor=compressor)
    store(folder, {".zarray": json.dumps(document).encode(), "0": stream})
    return read_whole(CPU, folder, (size,), dtype="u8").tobytes()


def ending_in_a_zero(name):
    """Runs, whose stream's last byte is the same as a byte of the slack."""
    candidates = (bytes(3000) + bytes([last]) for last in range(256))
    return next(data for data in candidates if COMPRESS[name](data)[-1] == 0)


@pytest.mark.parametrize("name", COMPRESS)
def test_a_cut_stream_is_refused(tmp_path, name):
    data = ending_in_a_zero(name)
    stream = COMPRESS[name](data)
    assert read(tmp_path, name, stream, len(data)) == data
    for cut in range(1, 12):
        with pytest.raises(damacy.DecodeError):
            read(tmp_path, name, stream[:-cut], len(data))


@pytest.mark.parametrize("name", COMPRESS)
@pytest.mark.parametrize("nbytes", [16319, 16320, 16321, 16384, 16385])
def test_streams_around_the_size_of_the_copy_are_read(tmp_path, name, nbytes):
    wrapping = len(COMPRESS[name](b"x", 0)) - 1
    data = np.random.default_rng(0).bytes(nbytes - wrapping)
    stream = COMPRESS[name](data, 0)
    assert len(stream) == nbytes
    assert read(tmp_path, name, stream, len(data)) == data
