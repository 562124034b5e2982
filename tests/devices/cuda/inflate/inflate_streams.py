"""Deflate streams for tests: by zlib and libdeflate, and by hand for what no library writes."""

import gzip
import struct
import zlib

import deflate
import numpy as np
from decoder_helpers import KINDS, make_data, mutated

END = 256
HEADER_ORDER = (16, 17, 18, 0, 8, 7, 9, 6, 10, 5, 11, 4, 12, 3, 13, 2, 14, 1, 15)
FIXED_LENGTHS = [8] * 144 + [9] * 112 + [7] * 24 + [8] * 8, [5] * 32
STRATEGIES = zlib.Z_DEFAULT_STRATEGY, zlib.Z_FILTERED, zlib.Z_HUFFMAN_ONLY, zlib.Z_RLE, zlib.Z_FIXED
FLUSHES = zlib.Z_PARTIAL_FLUSH, zlib.Z_SYNC_FLUSH, zlib.Z_FULL_FLUSH, zlib.Z_BLOCK
# (least value, extra bits) of each symbol, from RFC 1951, 3.2.5.
_LENGTH_BITS = [0] * 4 + [bits for bits in range(6) for _ in range(4)]
_DISTANCE_BITS = [0] * 2 + [bits for bits in range(14) for _ in range(2)]
LENGTHS = [(3 + sum(1 << b for b in _LENGTH_BITS[:i]), _LENGTH_BITS[i]) for i in range(28)]
LENGTHS.append((258, 0))
DISTANCES = [(1 + sum(1 << b for b in _DISTANCE_BITS[:i]), _DISTANCE_BITS[i]) for i in range(30)]


def reference(source, size, is_gzip=True):
    """What zlib makes of it, or None if that fails or exceeds `size`."""
    decoded = b""
    while True:
        stream = zlib.decompressobj(31 if is_gzip else 15)
        try:
            decoded += stream.decompress(source, size + 1)
        except zlib.error:
            return None
        if not stream.eof or len(decoded) > size:
            return None
        source = stream.unused_data
        if not (is_gzip and source.startswith(b"\x1f\x8b")):
            return decoded


def gzip_header(extra=None, name=None, comment=None, has_crc=False):
    flags = 2 * has_crc + sum(4 << i for i, x in enumerate([extra, name, comment]) if x is not None)
    header = bytes([0x1F, 0x8B, 8, flags, 1, 2, 3, 4, 0, 3])
    if extra is not None:
        header += struct.pack("<H", len(extra)) + extra
    header += b"".join(text + b"\0" for text in (name, comment) if text is not None)
    return header + struct.pack("<H", zlib.crc32(header) & 0xFFFF) * has_crc


def wrapped(blocks, data, is_gzip=True, **fields):
    if is_gzip:
        return gzip_header(**fields) + blocks + struct.pack("<2I", zlib.crc32(data), len(data))
    return b"\x78\x9c" + blocks + struct.pack(">I", zlib.adler32(data))


def deflated(data, level=6, memory=8, strategy=0, flush_every=None, flush=zlib.Z_SYNC_FLUSH):
    """The bare blocks. zlib ends one after 2 ** (memory + 6) symbols."""
    writer, step = (
        zlib.compressobj(level, wbits=-15, memLevel=memory, strategy=strategy),
        flush_every,
    )
    if not step:
        return writer.compress(data) + writer.flush()
    parts = (data[at : at + step] for at in range(0, len(data), step))
    return b"".join(writer.compress(part) + writer.flush(flush) for part in parts) + writer.flush()


def canonical(lengths):
    """(bits as they are written, their number) for each symbol that has a code."""
    codes, padded = {}, 0
    for length, symbol in sorted((n, symbol) for symbol, n in enumerate(lengths) if n):
        codes[symbol] = int(f"{padded % 2**15:015b}"[:length][::-1], 2), length
        padded += 1 << 15 - length
    return codes


class BlockWriter:
    """A symbol is a number, or for a match (length symbol, extra, distance symbol, extra)."""

    def __init__(self, bits=()):
        self._bits = [*bits]

    def copy(self):
        return BlockWriter(self._bits)

    def put(self, value, count):
        self._bits += [value >> bit & 1 for bit in range(count)]
        return self

    def finish(self):
        return np.packbits(np.array(self._bits, np.uint8), bitorder="little").tobytes()

    def stored(self, data, final=False):
        self.put(final, 3).put(0, -len(self._bits) % 8)
        content = struct.pack("<2H", len(data), len(data) ^ 0xFFFF) + data
        self._bits += np.unpackbits(np.frombuffer(content, np.uint8), bitorder="little").tolist()
        return self

    def fixed(self, symbols, final=False):
        return self.put(final + 2, 3)._symbols(symbols, *FIXED_LENGTHS)

    def dynamic(self, symbols, literals, distances, final=False, runs=None, header=None):
        """`runs` are (symbol, extra) of the header's code, whose lengths `header` gives."""
        header = header or [4] * 13 + [5] * 6
        self.put(final + 4, 3).put(len(literals) - 257, 5).put(len(distances) - 1, 5).put(15, 4)
        for symbol in HEADER_ORDER:
            self.put(header[symbol], 3)
        codes = canonical(header)
        for symbol, extra in runs or [(length, 0) for length in literals + distances]:
            self.put(*codes[symbol]).put(extra, {16: 2, 17: 3, 18: 7}.get(symbol, 0))
        return self._symbols(symbols, literals, distances)

    def _symbols(self, symbols, literals, distances):
        literals, distances = canonical(literals), canonical(distances)
        for symbol in symbols:
            if isinstance(symbol, int):
                self.put(*literals[symbol])
                continue
            length, more, distance, farther = symbol
            self.put(*literals[257 + length]).put(more, LENGTHS[length][1])
            self.put(*distances[distance]).put(farther, [*_DISTANCE_BITS, 0, 0][distance])
        return self


def code_lengths(size, lengths):
    return [lengths.get(symbol, 0) for symbol in range(size)]


def _random_code(random, size, needed):
    """A complete code, often with the longest lengths that there are."""
    symbols = {*needed, *random.choice(size, random.integers(2, size), replace=False).tolist()}
    lengths, is_deep = [1, 1], random.random() < 0.5
    while len(lengths) < len(symbols):
        at = -1 if is_deep and lengths[-1] < 15 else random.integers(len(lengths))
        if lengths[at] < 15:
            lengths += [lengths.pop(at) + 1] * 2
    return code_lengths(size, dict(zip(random.permutation([*symbols]), lengths, strict=True)))


def random_blocks(random, nbytes):
    """Blocks of all types with random codes, in which rare symbols come as often as any."""
    writer, written = BlockWriter(), 0
    while written < nbytes:
        kind = random.choice(["stored", "fixed", "dynamic", "dynamic"])
        count = int(random.integers(random.choice([2, 30, 600])))
        if kind == "stored":
            writer.stored(random.bytes(count))
            written += count
            continue
        lengths = _random_code(random, 286, [END, 0]), _random_code(random, 30, [0])
        literals, distances = FIXED_LENGTHS if kind == "fixed" else lengths
        usable, symbols = np.setdiff1d(np.flatnonzero(literals[:286]), [END]), []
        for symbol in random.choice(usable, count).tolist():
            if symbol < END:
                symbols.append(symbol)
                written += 1
            elif written:
                near = [i for i in range(30) if distances[i] and DISTANCES[i][0] <= written]
                distance, (length, bits) = int(random.choice(near)), LENGTHS[symbol - 257]
                least, far_bits = DISTANCES[distance]
                farther = min(int(random.integers(1 << far_bits)), written - least)
                symbols.append((symbol - 257, int(random.integers(1 << bits)), distance, farther))
                written += length + symbols[-1][1]
        if kind == "fixed":
            writer.fixed([*symbols, END])
        else:
            writer.dynamic([*symbols, END], literals, distances)
    return writer.fixed([END], final=True).finish()


def sound_blocks(count, most_bytes, seed):
    """(bare blocks, their data), by every writer and with every setting."""
    random = np.random.default_rng(seed)
    for number in range(count):
        size = int(random.integers(most_bytes) >> random.choice([0, 0, 3, 8]))
        data, way = make_data(KINDS[number % len(KINDS)], size, seed + number), random.random()
        if way < 0.2:
            blocks = random_blocks(random, size)
            data = zlib.decompress(blocks, -15)
        elif way < 0.35:
            blocks = bytes(deflate.deflate_compress(data, int(random.integers(1, 13))))
        else:
            settings = random.integers(10), random.integers(1, 10), random.choice(STRATEGIES)
            flush_every = size // random.integers(1, 12) * (way < 0.55)
            blocks = deflated(data, *settings, flush_every, random.choice(FLUSHES))
        yield blocks, data


def _randomly_wrapped(blocks, data, is_gzip, random):
    fields = {"extra": random.bytes(5), "name": b"chunk", "comment": b"", "has_crc": True}
    chosen = {key: value for key, value in fields.items() if random.random() < 0.15}
    source = wrapped(blocks, data, is_gzip, **chosen)
    if is_gzip and random.random() < 0.1:
        return gzip.compress(data[:99], mtime=0) + source, data[:99] + data
    return source, data


def sound_streams(count, most_bytes, seed, is_gzip):
    random = np.random.default_rng(seed)
    cases = sound_blocks(count, most_bytes, seed)
    return [_randomly_wrapped(*case, is_gzip, random) for case in cases]


def mutations(count, seed, is_gzip):
    """(source, size of the target).

    A checksum would refuse nearly all, right or wrong. So most are damaged only in their blocks,
    and if zlib still decodes those, they get the trailer that fits.
    """
    random = np.random.default_rng(seed)
    seeds = list(sound_blocks(count // 40 + 20, 9000, seed))
    others = [blocks for blocks, _ in seeds]
    for _ in range(count):
        blocks, data = seeds[random.integers(len(seeds))]
        is_in_blocks = random.random() < 0.8
        if is_in_blocks:
            blocks, stream = mutated(blocks, others, random), zlib.decompressobj(-15)
            try:
                data = stream.decompress(blocks, 40000)
                blocks = blocks[: len(blocks) - len(stream.unused_data)]
            except zlib.error:
                pass
        source, data = _randomly_wrapped(blocks, data, is_gzip, random)
        if not is_in_blocks:
            source = mutated(source, others, random)
        yield source, max(0, len(data) + int(random.choice([0, 0, 0, 0, 0, -1, 500])))
