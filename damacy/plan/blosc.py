"""The header and block table of a Blosc 1 frame, checked and kept as a layout.

A layout is a run of int32: the fields below, then the start and stop of each block in the frame.
It describes only regular frames. Whatever else a chunk holds goes to c-blosc on the host, which
decodes it or says what is wrong.
"""

from __future__ import annotations

import numpy as np

from damacy.agent.compiled import as_int, byte_at, helper, inlined, pointer, uint32_at
from damacy.plan.tables import Codec, Shuffle

HEADER_BYTES = 16
KIND, CODEC, SHUFFLE, TYPESIZE, BLOCK_BYTES, SPLITS, N_BLOCKS, LAYOUT_FIELDS = range(8)
IRREGULAR, STORED, COMPRESSED = range(3)  # the values of KIND

_BYTE_SHUFFLE, _MEMCPY, _BIT_SHUFFLE, _RESERVED, _NO_SPLIT = 0x1, 0x2, 0x4, 0x8, 0x10
_LZ4_FORMAT, _ZLIB_FORMAT, _ZSTD_FORMAT = 1, 3, 4
_MAX_SPLITS, _MIN_SPLIT_BYTES = 16, 128


@inlined
def max_streams(chunk_bytes: int) -> int:
    """Of a regular frame. Bounding it lets one read fetch any header, and tables be reserved."""
    return chunk_bytes // 2048 + 64


@inlined
def max_header_bytes(chunk_bytes: int) -> int:
    return HEADER_BYTES + 4 * max_streams(chunk_bytes)


@inlined
def field(layout: int, name: int) -> int:
    return as_int(pointer(layout, np.int32)[name])


@inlined
def block_span(layout: int, block: int) -> tuple[int, int]:
    return field(layout, LAYOUT_FIELDS + 2 * block), field(layout, LAYOUT_FIELDS + 2 * block + 1)


@helper
def _find_stops(layout: int, n_blocks: int, frame_bytes: int) -> None:
    """A block ends where the next one in the frame starts; threaded writers store them unsorted."""
    spans = pointer(layout + 4 * LAYOUT_FIELDS, np.int32)
    ordered = True
    for block in range(n_blocks):
        spans[2 * block + 1] = spans[2 * block + 2] if block + 1 < n_blocks else frame_bytes
        ordered &= spans[2 * block] < spans[2 * block + 1]
    if ordered:
        return
    starts = np.empty(n_blocks, np.int64)
    for block in range(n_blocks):
        starts[block] = spans[2 * block]
    order = np.argsort(starts, kind="mergesort")
    for rank in range(n_blocks):
        last = rank + 1 == n_blocks
        spans[2 * order[rank] + 1] = frame_bytes if last else starts[order[rank + 1]]


@helper
def read_layout(header: int, stored_bytes: int, chunk_bytes: int, layout: int) -> int:
    """Parse the first `max_header_bytes` of a chunk. Returns the words of `layout` used."""
    out = pointer(layout, np.int32)
    out[KIND] = IRREGULAR
    if stored_bytes < HEADER_BYTES or byte_at(header) != 2:
        return 1
    flags, typesize = byte_at(header + 2), byte_at(header + 3)
    block_bytes, frame_bytes = uint32_at(header + 8), uint32_at(header + 12)
    if uint32_at(header + 4) != chunk_bytes or frame_bytes > min(stored_bytes, 2**31 - 1):
        return 1
    if flags & _RESERVED or typesize == 0 or not 0 < block_bytes <= chunk_bytes:
        return 1
    if flags & _MEMCPY:
        if frame_bytes == HEADER_BYTES + chunk_bytes:
            out[KIND] = STORED
        return 1

    family = flags >> 5
    if byte_at(header + 1) != 1 or family not in (_LZ4_FORMAT, _ZLIB_FORMAT, _ZSTD_FORMAT):
        return 1
    splits = 1
    if not flags & _NO_SPLIT and typesize <= _MAX_SPLITS:
        splits = typesize if block_bytes // typesize >= _MIN_SPLIT_BYTES else 1
    n_blocks = (chunk_bytes + block_bytes - 1) // block_bytes
    table_stop = HEADER_BYTES + 4 * n_blocks
    if block_bytes % splits or n_blocks * splits > max_streams(chunk_bytes):
        return 1
    if table_stop > frame_bytes:
        return 1

    for block in range(n_blocks):
        start = uint32_at(header + HEADER_BYTES + 4 * block)
        if not table_stop <= start < frame_bytes:
            return 1
        out[LAYOUT_FIELDS + 2 * block] = start
    _find_stops(layout, n_blocks, frame_bytes)
    for block in range(n_blocks):
        start, stop = block_span(layout, block)
        if stop - start <= 4:
            return 1

    out[CODEC] = Codec.DEFLATE.value
    if family != _ZLIB_FORMAT:
        out[CODEC] = Codec.LZ4.value if family == _LZ4_FORMAT else Codec.ZSTD.value
    out[SHUFFLE] = Shuffle.BIT.value if flags & _BIT_SHUFFLE else Shuffle.NONE.value
    if flags & _BYTE_SHUFFLE and typesize > 1:
        out[SHUFFLE] = Shuffle.BYTE.value
    out[KIND], out[TYPESIZE], out[BLOCK_BYTES] = COMPRESSED, typesize, block_bytes
    out[SPLITS], out[N_BLOCKS] = splits, n_blocks
    return LAYOUT_FIELDS + 2 * n_blocks


@inlined
def is_decodable(layout: int, codecs: int, stream_bytes: int) -> bool:
    """Whether a device with these limits takes the frame."""
    if field(layout, KIND) != COMPRESSED:
        return field(layout, KIND) == STORED
    return codecs >> field(layout, CODEC) & 1 != 0 and field(layout, BLOCK_BYTES) <= stream_bytes
