"""One thread's share of a segment: it takes chunks, decodes each and copies out its crops.

Rows are often short. So their addresses are listed first, and the choice of a loop is made once for
many of them.
"""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from damacy.agent.compiled import (
    as_int,
    call_c,
    compiled,
    copy_bytes,
    fetch_and_add,
    inlined,
    lean,
    pointer,
)
from damacy.codec_library import CodecLibrary
from damacy.cpu.convert import convert, itemsize_of, scale
from damacy.cpu.decode import decode_chunk
from damacy.cpu.rows import Rows, cast_rows, casts_directly, copy_rows, pack, spread
from damacy.plan.tables import Adjust, Axes, Placement, Source, Space, Work

_RUN = 1024  # voxels cast at a time
_RUN_BYTES = 8 * _RUN
_ROWS = 256  # listed at a time
_MAX_AXES = 32


class Addresses(NamedTuple):
    staged: int
    host_decoded: int
    slot: int
    cursor: int  # of the next chunk to take, shared by the threads


@inlined
def _block_at(table: int, block_bytes: int, offset: int) -> tuple[int, int]:
    """Where the block of a chunk's byte starts, and what to add to its offsets to find them."""
    block = offset // block_bytes
    start = block * block_bytes
    return start, as_int(pointer(table, np.int64)[block]) - start


@lean
def _gather(out: int, rows: Rows, stride: int, source: Source, table: int, space: int) -> None:
    """Voxels that lie apart or in the other byte order, made contiguous and native.

    The rows' sources are offsets in the chunk.
    """
    size, block_bytes = source.itemsize, source.block_bytes
    flip = size - 1 if source.big_endian else 0
    start, shift = -block_bytes, 0
    for row in range(rows.number):
        offset = pointer(rows.sources, np.int64)[row]
        for _ in range(rows.length):
            if not start <= offset < start + block_bytes:
                start, shift = _block_at(table, block_bytes, offset)
            voxel = pointer(space + shift + offset, np.uint8)
            for byte in range(size):
                pointer(out, np.uint8)[byte] = voxel[byte ^ flip]
            out += size
            offset += stride


@lean
def _adjust(
    out: int, part: Placement, axes: Axes, voxels: int, dtype: int, count: int, spare: int
) -> None:
    if part.adjust == Adjust.CAST:
        convert(out, part.dtype, voxels, dtype, count, spare)
    else:
        scale(out, part, axes, voxels, dtype, count, spare)


@lean
def _repeat_constant(
    out: int, count: int, part: Placement, axes: Axes, source: Source, spare: int
) -> None:
    """Padding, or the fill value of an absent chunk."""
    if part.adjust == Adjust.CONSTANT:
        pointer(out, np.int64)[0] = part.substitute
    else:
        pointer(spare + 8, np.int64)[0] = source.fill
        _adjust(out, part, axes, spare + 8, source.dtype, 1, spare)
    done = itemsize_of(part.dtype)
    nbytes = count * done
    while done < nbytes:
        copy_bytes(out + done, out, min(done, nbytes - done))
        done *= 2


@lean
def _place(work: Work, source: Source, part: Placement, space: int, slot: int, spare: int) -> None:
    packed, cast, listed = spare + _RUN_BYTES, spare + 2 * _RUN_BYTES, spare + 3 * _RUN_BYTES
    sources, targets = pointer(listed, np.int64), pointer(listed + 8 * _ROWS, np.int64)
    index = pointer(listed + 16 * _ROWS, np.int64)  # on each axis
    axes, first_axis, n_axes = work.axes, part.first_axis, part.n_axes - part.n_more_missing
    table = as_int(work.blocks.ctypes.data) + 8 * source.block_base
    block_bytes = source.block_bytes
    row, size, out_size = axes[first_axis], source.itemsize, itemsize_of(part.dtype)

    constant = source.space == Space.FILL or part.adjust == Adjust.CONSTANT
    readable = (row.source_stride == size or row.extent == 1) and not source.big_endian
    readable = readable and not constant
    direct = readable and row.target_stride == out_size and part.adjust == Adjust.CAST
    direct = direct and casts_directly(source.dtype, part.dtype)
    longest = row.extent if direct else min(row.extent, _RUN)
    if constant:
        _repeat_constant(cast, longest, part, axes, source, spare)

    start, shift = -block_bytes, 0
    for done in range(0, row.extent, longest):
        length = min(longest, row.extent - done)
        most = _ROWS if direct or constant else min(_ROWS, _RUN // length)
        offset = part.source + done * row.source_stride
        target = (0 if part.absolute else slot) + part.target + done * row.target_stride
        for i in range(n_axes):
            index[i] = 0
        left = part.size // row.extent
        while left:
            rows = Rows(listed, listed + 8 * _ROWS, min(left, most), length)
            left -= rows.number
            for n in range(rows.number):
                if readable and not start <= offset < start + block_bytes:
                    start, shift = _block_at(table, block_bytes, offset)
                sources[n], targets[n] = offset + (space + shift if readable else 0), target
                for i in range(1, n_axes):  # step to the next row, like an odometer
                    axis = axes[first_axis + i]
                    offset, target = offset + axis.source_stride, target + axis.target_stride
                    index[i] += 1
                    if index[i] < axis.extent:
                        break
                    index[i] = 0
                    offset -= axis.extent * axis.source_stride
                    target -= axis.extent * axis.target_stride

            if direct and source.dtype == part.dtype:
                copy_rows(rows, size)
            elif direct:
                cast_rows(rows, source.dtype)
            elif constant:
                spread(rows, row.target_stride, cast, 0, out_size)
            else:
                if readable:
                    pack(packed, rows, size)
                else:
                    _gather(packed, rows, row.source_stride, source, table, space)
                _adjust(cast, part, axes, packed, source.dtype, rows.number * length, spare)
                spread(rows, row.target_stride, cast, length * out_size, out_size)


@compiled
def assemble_chunks(
    work: Work, stop: int, addresses: Addresses, scratch: int, library: CodecLibrary
) -> tuple[int, int]:
    """Returns a damaged chunk and its Fault, or (-1, 0)."""
    spare = np.empty(3 * _RUN + 2 * _ROWS + _MAX_AXES, np.int64)
    zstd = call_c(library.zstd_create, (0,)) if library.zstd_create else 0
    fault = 0
    row = as_int(fetch_and_add(addresses.cursor, 1))
    while row < stop:
        source = work.sources[row]
        space = addresses.staged if source.space == Space.STAGED else addresses.host_decoded
        if source.space == Space.CACHED:
            space = 0
        elif source.space == Space.DECODED:
            space = scratch - source.decoded_start
            fault = decode_chunk(work, source, addresses.staged, scratch, library, zstd)
            if fault:
                break
        for i in range(source.first_placement, source.first_placement + source.n_placements):
            _place(
                work, source, work.placements[i], space, addresses.slot, as_int(spare.ctypes.data)
            )
        row = as_int(fetch_and_add(addresses.cursor, 1))
    if zstd:
        call_c(library.zstd_free, (zstd,))
    return (row if fault else -1), fault
