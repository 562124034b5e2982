"""One thread's share of a segment: it takes chunks, decodes each and copies out its crops."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from damacy.codec_library import CodecLibrary
from damacy.compiled import (
    Ints,
    as_int,
    call_c,
    compiled,
    copy_bytes,
    fetch_and_increment,
    inlined,
    pointer,
)
from damacy.cpu.convert import convert, itemsize_of
from damacy.cpu.decode import decode_chunk
from damacy.plan.tables import Placement, Source, Space, Work

_RUN = 1024  # voxels cast at a time
_RUN_BYTES = 8 * _RUN


class Addresses(NamedTuple):
    staged: int
    host_decoded: int
    slot: int
    cursor: int  # of the next chunk to take, shared by the threads


@inlined
def _locate(blocks: Ints, source: Source, offset: int) -> int:
    block = offset // source.block_bytes
    return as_int(blocks[source.block_base + block] + offset - block * source.block_bytes)


@compiled
def _gather(
    out: int, blocks: Ints, source: Source, space: int, offset: int, stride: int, count: int
) -> None:
    """Voxels that lie apart or in the other byte order, made contiguous and native."""
    size = source.itemsize
    flip = size - 1 if source.big_endian else 0
    for i in range(count):
        voxel = pointer(space + _locate(blocks, source, offset + i * stride), np.uint8)
        for byte in range(size):
            pointer(out, np.uint8)[i * size + byte] = voxel[byte ^ flip]


@compiled
def _place(work: Work, source: Source, part: Placement, space: int, slot: int, spare: int) -> None:
    gathered, cast = spare + _RUN_BYTES, spare + 2 * _RUN_BYTES
    blocks, axes = work.blocks, work.axes
    row = axes[part.first_axis]
    out_size = itemsize_of(part.dtype)
    is_fill = source.space == Space.FILL
    readable = row.source_stride == source.itemsize and not source.big_endian
    writable = row.target_stride == out_size
    if is_fill:
        pointer(gathered, np.int64)[0] = source.fill
        convert(cast, part.dtype, gathered, source.dtype, 1, spare)
        for byte in range(out_size, min(row.extent, _RUN) * out_size):
            pointer(cast, np.uint8)[byte] = pointer(cast, np.uint8)[byte - out_size]

    for number in range(part.size // row.extent):
        offset, target, rest = part.source, slot + part.target, number
        for i in range(part.first_axis + 1, part.first_axis + part.n_axes):
            rest, index = divmod(rest, axes[i].extent)
            offset += index * axes[i].source_stride
            target += index * axes[i].target_stride
        for done in range(0, row.extent, _RUN):
            count = min(_RUN, row.extent - done)
            at, to = offset + done * row.source_stride, target + done * row.target_stride
            if not is_fill:
                voxels = space + _locate(blocks, source, at)
                if not readable:
                    _gather(gathered, blocks, source, space, at, row.source_stride, count)
                    voxels = gathered
                elif voxels & (source.itemsize - 1):  # compiled loops assume aligned voxels
                    copy_bytes(gathered, voxels, count * source.itemsize)
                    voxels = gathered
                convert(to if writable else cast, part.dtype, voxels, source.dtype, count, spare)
            if not writable:
                for i in range(count):
                    copy_bytes(to + i * row.target_stride, cast + i * out_size, out_size)
            elif is_fill:
                copy_bytes(to, cast, count * out_size)


@compiled
def assemble_chunks(
    work: Work, stop: int, addresses: Addresses, scratch: int, library: CodecLibrary
) -> tuple[int, int]:
    """Returns a damaged chunk and its Fault, or (-1, 0)."""
    spare = np.empty(3 * _RUN, np.int64)
    zstd = call_c(library.zstd_create, (0,)) if library.zstd_create else 0
    fault = 0
    row = fetch_and_increment(addresses.cursor)
    while row < stop:
        source = work.sources[row]
        space = addresses.staged if source.space == Space.STAGED else addresses.host_decoded
        if source.space == Space.DECODED:
            space = scratch - source.decoded_start
            fault = decode_chunk(work, source, addresses.staged, scratch, library, zstd)
            if fault:
                break
        for i in range(source.first_placement, source.first_placement + source.n_placements):
            _place(
                work, source, work.placements[i], space, addresses.slot, as_int(spare.ctypes.data)
            )
        row = fetch_and_increment(addresses.cursor)
    if zstd:
        call_c(library.zstd_free, (zstd,))
    return (row if fault else -1), fault
