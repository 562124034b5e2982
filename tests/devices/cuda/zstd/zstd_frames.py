"""Frames by libzstd, frames that it never writes, and damaged ones."""

import ctypes
import functools
from ctypes import byref, c_size_t, c_void_p

import numcodecs.zstd
import numpy as np
from decoder_helpers import KINDS, make_data, mutated

MAGIC = bytes.fromhex("28b52ffd")
_PARAMETERS = {"level": 100, "window_log": 101, "content_size": 200, "checksum": 201}
_FLUSH, _END = 1, 2


class _Buffer(ctypes.Structure):
    _fields_ = (("address", c_void_p), ("size", c_size_t), ("position", c_size_t))


@functools.cache
def _libzstd():
    library = ctypes.CDLL(numcodecs.zstd.__file__)
    library.ZSTD_createCCtx.restype = c_void_p
    library.ZSTD_decompress.restype = library.ZSTD_compressStream2.restype = ctypes.c_ssize_t
    library.ZSTD_findFrameCompressedSize.restype = ctypes.c_ssize_t
    return library


def compress(data, flush_every=None, **parameters):
    library = _libzstd()
    state = c_void_p(library.ZSTD_createCCtx())
    for name, value in parameters.items():
        library.ZSTD_CCtx_setParameter(state, _PARAMETERS[name], int(value))
    library.ZSTD_CCtx_setPledgedSrcSize(state, c_size_t(len(data)))
    step = flush_every or len(data) + 1
    frame = np.empty(len(data) * 101 // 100 + 8 * (len(data) // step) + 512, "u1")
    out = _Buffer(frame.ctypes.data, len(frame))
    taken = _Buffer(np.frombuffer(data, "u1").ctypes.data)
    for stop in [*range(step, len(data), step), len(data)]:
        taken.size, action = stop, _END if stop == len(data) else _FLUSH
        assert library.ZSTD_compressStream2(state, byref(out), byref(taken), action) == 0
    library.ZSTD_freeCCtx(state)
    return frame[: out.position].tobytes()


def reference(source, size):
    """What libzstd decodes into `size` bytes, or None if it refuses."""
    target = ctypes.create_string_buffer(size)
    actual = _libzstd().ZSTD_decompress(target, c_size_t(size), source, c_size_t(len(source)))
    return None if actual < 0 else target.raw[:actual]


def first_frame(content):
    """Empty if the content does not start with one."""
    return content[
        : max(0, _libzstd().ZSTD_findFrameCompressedSize(content, c_size_t(len(content))))
    ]


def skippable(content, number=0):
    return (
        (0x184D2A50 + number).to_bytes(4, "little") + len(content).to_bytes(4, "little") + content
    )


def frame_of(*blocks):
    """Each block is (type, size, content). The frame states no content size."""
    parts = [MAGIC, b"\x00\x70"]
    for number, (kind, size, content) in enumerate(blocks, 1):
        parts += [(size << 3 | kind << 1 | (number == len(blocks))).to_bytes(3, "little"), content]
    return b"".join(parts)


def raw_block(content):
    return 0, len(content), content


def uniform_block(count, codes, fields=(), literals=b"\0", modes=0x54):
    """`count` sequences with the same codes, in RLE_Mode. A field is (value, width)."""
    bits = int("1" + "".join(f"{value:0{width}b}" for value, width in fields), 2)
    if count < 0x7F00:
        header = (0x8000 + count).to_bytes(2, "big")
    else:
        header = b"\xff" + (count - 0x7F00).to_bytes(2, "little")
    stream = bits.to_bytes((bits.bit_length() + 7) // 8, "little")
    content = literals + header + bytes([modes, *codes]) + stream
    return 2, len(content), content


def four_stream_block(count):
    """`count` zeros, as literals of one bit each."""
    share = -(-count // 4)
    streams = bytes([1 << share] * 3 + [1 << max(count - 3 * share, 0)])
    coded = b"\x80\x10" + b"\1\0" * 3 + streams  # the tree, and the jump table
    content = (len(coded) << 14 | count << 4 | 0b0110).to_bytes(3, "little") + coded + b"\0"
    return 2, len(content), content


def unusual_frames():
    """By name. A uniform block's codes are those of literals length, offset and match length."""
    random = np.random.default_rng(0)
    start = raw_block(random.bytes(1500))
    offset_1400 = uniform_block(1, (0, 10, 0), [(1403 - 1024, 10)])
    slots = [(int(bit), 1) for bit in random.integers(2, size=700)]
    rle_literals = (700 << 4 | 0b0101).to_bytes(2, "little") + b"x"
    raw_literals = (70000 << 4 | 0b1100).to_bytes(3, "little") + random.bytes(70000)
    far = [(1, 1 << 17, bytes([i])) for i in range(40)]
    widest = [(12345, 22), (7, 15), (99, 16)]
    return {
        "densest": frame_of(start, *[uniform_block(43690, (0, 0, 0))] * 2),
        "falling offset": frame_of(
            start, offset_1400, uniform_block(1399, (0, 1, 0), [(1, 1)] * 1399)
        ),
        "rotating offsets": frame_of(
            start, offset_1400, uniform_block(700, (1, 1, 2), slots, rle_literals)
        ),
        "repeated RLE tables": frame_of(
            start, uniform_block(9, (0, 0, 5)), raw_block(b"-"), uniform_block(9, (), modes=0xFC)
        ),
        "wide fields": frame_of(
            start,
            *far,
            uniform_block(1, (35, 22, 51), widest, raw_literals),
        ),
        "empty blocks": frame_of(*[raw_block(b"")] * 50, start, (1, 0, b"x"), raw_block(b"")),
    }


def sound_streams(count, most_bytes, seed):
    """(source, data) with random kinds, sizes and framing."""
    random = np.random.default_rng(seed)
    for number in range(count):
        source = data = b""
        for _ in range(1 if number % 5 else 3):
            nbytes = int(most_bytes ** random.uniform(0.4, 1))
            part = make_data(random.choice(KINDS), nbytes, number)
            source += compress(
                part,
                flush_every=random.choice([None, None, nbytes // 3 + 1, nbytes // 12 + 1]),
                level=random.choice([-5, 1, 3, 3, 7, 13, 19]),
                window_log=random.choice([0, 0, 0, 10, 14]),
                content_size=random.random() < 0.7,
                checksum=random.random() < 0.15,
            )
            source += skippable(b"note", number % 16) * (random.random() < 0.1)
            data += part
        yield source, data


def mutations(count, seed, most_bytes=9000):
    """(source, size of the target), from streams of all framings."""
    sound = sound_streams(count // 40 + 20, most_bytes, seed)
    seeds = [(source, len(data)) for source, data in sound]
    for source in unusual_frames().values():
        if data := reference(source, 20000):
            seeds.append((source, len(data)))
    return _mutated(seeds, count, seed)


def large_mutations(count, seed):
    """As `mutations`, from streams of 1 to 2 MiB whose blocks differ in kind and size."""
    random, seeds = np.random.default_rng(seed), []
    for number in range(count // 40 + 2):
        kinds = random.choice(KINDS, 4)
        data = b"".join(make_data(kind, random.integers(2**18, 2**19), number) for kind in kinds)
        source = compress(
            data,
            flush_every=random.choice([None, random.integers(5000, 100000)]),
            level=random.choice([-5, 1, 3, 7]),
            content_size=random.random() < 0.7,
            checksum=random.random() < 0.15,
        )
        seeds.append((source, len(data)))
    return _mutated(seeds, count, seed)


def _mutated(seeds, count, seed):
    random, sources = np.random.default_rng(seed), [source for source, _ in seeds]
    for _ in range(count):
        source, size = seeds[random.integers(len(seeds))]
        changed = mutated(source, sources, random)
        yield changed, max(0, size + int(random.choice([0, 0, 0, 0, 0, -1, 500])))
