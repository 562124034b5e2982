"""LZ4 blocks for tests: from liblz4, made by hand, and mutated."""

import ctypes

import numcodecs
import numpy as np
from decoder_helpers import KINDS, make_data, mutated

from damacy.formats.codec_library import codec_library

_C_TYPES = ctypes.c_char_p, ctypes.c_char_p, ctypes.c_int, ctypes.c_int


def compress(data, acceleration=1):
    return numcodecs.LZ4(acceleration).encode(data)[4:]  # after its size


def reference(source, size):
    """What liblz4 makes of it in a target of this size, or None."""
    decompress = ctypes.CFUNCTYPE(ctypes.c_int, *_C_TYPES)(codec_library().lz4_decompress)
    target = ctypes.create_string_buffer(size)
    nbytes = decompress(source, target, len(source), size)
    return None if nbytes < 0 else target.raw[:nbytes]


def _length_bytes(length):
    return b"" if length < 15 else b"\xff" * ((length - 15) // 255) + bytes([(length - 15) % 255])


def sequence(literals, offset=None, match_length=4):
    """With no offset, a block's last one."""
    token = min(len(literals), 15) << 4 | min(match_length - 4, 15)
    start = bytes([token]) + _length_bytes(len(literals)) + literals
    if offset is None:
        return start
    return start + offset.to_bytes(2, "little") + _length_bytes(match_length - 4)


def random_block(random, sequences):
    """Valid, with lengths at the edges of the format's and the decoder's cases. With its size."""
    edges = [0, 1, 14, 15, 16, 269, 270, 271, 760, 766, 2048, 4094, 4095, 4096, 4350, 9000]
    rarity = random.choice([0, 0.02, 0.5])

    def length():
        return int(random.choice(edges) if random.random() < rarity else random.integers(3) // 2)

    parts, size = [sequence(b"x", 1)], 5
    for _ in range(sequences):
        count = length()
        literals = random.bytes(count) if random.random() < 0.7 else b"\xff" * count
        size += count
        offset = int(random.integers(min(size, random.choice([1, 3, 40, 65535])))) + 1
        match_length = 4 + length()
        parts.append(sequence(literals, offset, match_length))
        size += match_length
    last = 8 + length()
    return b"".join(parts) + sequence(random.bytes(last)), size + last


def mutations(count, seed):
    """Yields each source with its target's size."""
    random = np.random.default_rng(seed)
    sound = [random_block(random, sequences) for sequences in (1, 5, 20, 20, 60)]
    for number in range(40):
        data = make_data(KINDS[number % len(KINDS)], int(random.integers(1, 6000)), number)
        sound.append((compress(data), len(data)))
    others = [source for source, _ in sound]
    for _ in range(count):
        source, size = sound[random.integers(len(sound))]
        yield mutated(source, others, random), size
