"""Our snappy decoder beside cramjam's, between pages that may not be touched."""

import ctypes
import mmap

import numpy as np
import pytest
from cramjam import DecompressionError, snappy

from damacy.devices.cpu.threads import compiled

ROOM = 1 << 17


def fenced():
    pages = mmap.mmap(-1, ROOM + 2 * mmap.PAGESIZE)
    start = ctypes.addressof(ctypes.c_char.from_buffer(pages)) + mmap.PAGESIZE
    for fence in start - mmap.PAGESIZE, start + ROOM:
        assert not ctypes.CDLL(None).mprotect(ctypes.c_void_p(fence), mmap.PAGESIZE, 0)
    return pages, start


SOURCE, TARGET = fenced(), fenced()


def ours(stream, size, at_the_end):
    source, target = (
        SOURCE[1] + at_the_end * (ROOM - len(stream)),
        TARGET[1] + at_the_end * (ROOM - size),
    )
    ctypes.memmove(source, stream, len(stream))
    decoded = compiled.decode_snappy(source, len(stream), target, size)
    return None if decoded < 0 else ctypes.string_at(target, decoded)


def theirs(stream, size):
    try:
        if snappy.decompress_raw_len(stream) <= size:
            return bytes(snappy.decompress_raw(stream))
    except DecompressionError:
        pass
    return None


def content(rng):
    """Noise, and patterns of every short period."""
    parts = [
        rng.bytes(rng.integers(1, 20)) * rng.integers(1, 40) for _ in range(rng.integers(1, 9))
    ]
    return b"".join(
        [*parts, rng.bytes(rng.choice([0, 70, 300, 70_000], p=[0.5, 0.3, 0.19, 0.01])), parts[0]]
    )


@pytest.mark.parametrize("at_the_end", [False, True])
def test_sound_and_mutated_streams_give_what_cramjam_gives(at_the_end):
    rng, refused = np.random.default_rng(at_the_end), 0
    for _ in range(300):
        data = content(rng)
        stream = bytes(snappy.compress_raw(data))
        assert ours(stream, len(data), at_the_end) == data
        assert ours(stream, len(data) - 1, at_the_end) is None
        for _ in range(20):
            mutated = bytearray(stream[: len(stream) - rng.choice([0, 0, 0, 1, 2])])
            mutated[rng.integers(min(len(mutated), 200))] = rng.integers(256)
            expected = theirs(bytes(mutated), len(data))
            assert ours(bytes(mutated), len(data), at_the_end) == expected
            refused += expected is None
    assert 1000 < refused < 5500


def test_copy_with_a_four_byte_distance_is_read():
    stream = bytes([7, 2 << 2, 1, 2, 3, 3 << 2 | 3, 3, 0, 0, 0])
    assert ours(stream, 7, True) == bytes([1, 2, 3, 1, 2, 3, 1]) == theirs(stream, 7)
