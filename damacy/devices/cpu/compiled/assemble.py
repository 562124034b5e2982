"""One thread's share of a segment: it takes chunks, decodes each and copies out its crops.

Rows are often short. So their addresses are listed first, and the choice of a loop is made once for
many of them.
"""

import cython
import numpy as np
from cython import address as ref
from cython import bint, cast, cfunc, declare, nogil, pointer, void
from cython.cimports.damacy.agent.arrays import (
    Ints,
    bytes_at,
    call_c,
    copy_bytes,
    fetch_and_add,
    i64,
    ints_at,
    round_up,
)
from cython.cimports.damacy.devices.cpu.device import SegmentAddresses
from cython.cimports.damacy.devices.cpu.vectors import has_avx2
from cython.cimports.damacy.formats.codec_library import CodecLibrary
from cython.cimports.damacy.plan.tables import Adjust, Axis, Placement, Source, Space, Stream

if not cython.compiled:
    from .convert import convert, itemsize_of, scale
    from .decode import Work, decode_chunk
    from .rows import Rows, cast_rows, casts_directly, copy_rows, pack, spread


_RUN = declare(i64, 1024)  # voxels cast at a time
_RUN_BYTES = declare(i64, 8 * _RUN)
_ROWS = declare(i64, 256)  # listed at a time
_MAX_AXES = declare(i64, 32)


@cfunc
@nogil
def _block_at(table: pointer[i64], block_bytes: i64, offset: i64) -> tuple[i64, i64]:
    """Where the block of a chunk's byte starts, and what to add to its offsets to find them."""
    block = offset // block_bytes
    start = block * block_bytes
    return start, table[block] - start


@cfunc
@nogil
def _gather(
    out: i64, rows: Rows, stride: i64, source: pointer[Source], table: pointer[i64], space: i64
) -> void:
    """Voxels that lie apart or in the other byte order, made contiguous and native.

    The rows' sources are offsets in the chunk.
    """
    size, block_bytes = source.itemsize, source.block_bytes
    flip: i64 = size - 1 if source.big_endian else 0
    start: i64 = -block_bytes
    shift: i64 = 0
    for row in range(rows.number):
        offset = rows.sources[row]
        for _ in range(rows.length):
            if not start <= offset < start + block_bytes:
                start, shift = _block_at(table, block_bytes, offset)
            voxel = bytes_at(space + shift + offset)
            for byte in range(size):
                bytes_at(out)[byte] = voxel[byte ^ flip]
            out += size
            offset += stride


@cfunc
@nogil
def _adjust(
    out: i64,
    part: pointer[Placement],
    axes: pointer[Axis],
    voxels: i64,
    dtype: i64,
    count: i64,
    spare: i64,
) -> void:
    if part.adjust == Adjust.CAST:
        convert(out, part.dtype, voxels, dtype, count, spare)
    else:
        scale(out, part, axes, voxels, dtype, count, spare)


@cfunc
@nogil
def _repeat_constant(
    out: i64,
    count: i64,
    part: pointer[Placement],
    axes: pointer[Axis],
    source: pointer[Source],
    spare: i64,
) -> void:
    """Padding, or the fill value of an absent chunk."""
    if part.adjust == Adjust.CONSTANT:
        ints_at(out)[0] = part.substitute
    else:
        ints_at(spare + 8)[0] = source.fill
        _adjust(out, part, axes, spare + 8, source.dtype, 1, spare)
    done = itemsize_of(part.dtype)
    nbytes = count * done
    while done < nbytes:
        copy_bytes(out + done, out, min(done, nbytes - done))
        done *= 2


@cfunc
@nogil
def _place(
    work: pointer[Work],
    source: pointer[Source],
    part: pointer[Placement],
    space: i64,
    slot: i64,
    spare: i64,
) -> void:
    packed, converted, listed = spare + _RUN_BYTES, spare + 2 * _RUN_BYTES, spare + 3 * _RUN_BYTES
    sources, targets = ints_at(listed), ints_at(listed + 8 * _ROWS)
    index = ints_at(listed + 16 * _ROWS)  # on each axis
    axes, first_axis, n_axes = work.axes, part.first_axis, part.n_axes - part.n_more_missing
    table = work.blocks + source.block_base
    block_bytes = source.block_bytes
    row, size, out_size = axes[first_axis], source.itemsize, itemsize_of(part.dtype)

    constant: bint = source.space == Space.FILL or part.adjust == Adjust.CONSTANT
    readable: bint = (row.source_stride == size or row.extent == 1) and source.big_endian == 0
    readable = readable and not constant
    direct: bint = readable and row.target_stride == out_size and part.adjust == Adjust.CAST
    direct = direct and casts_directly(source.dtype, part.dtype)
    longest: i64 = row.extent if direct else min(row.extent, _RUN)
    if constant:
        _repeat_constant(converted, longest, part, axes, source, spare)

    start: i64 = -block_bytes
    shift: i64 = 0
    for run in range((row.extent + longest - 1) // longest):
        done = run * longest
        length = min(longest, row.extent - done)
        most: i64 = _ROWS if direct or constant else min(_ROWS, _RUN // length)
        offset: i64 = part.source + done * row.source_stride
        target: i64 = (0 if part.absolute else slot) + part.target + done * row.target_stride
        for i in range(n_axes):
            index[i] = 0
        left = part.size // row.extent
        while left:
            rows = Rows(sources, targets, min(left, most), length)
            left -= rows.number
            for n in range(rows.number):
                if readable and not start <= offset < start + block_bytes:
                    start, shift = _block_at(table, block_bytes, offset)
                sources[n], targets[n] = offset + (space + shift if readable else 0), target
                for i in range(1, n_axes):  # step to the next row, like an odometer
                    axis = ref(axes[first_axis + i])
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
                spread(rows, row.target_stride, converted, 0, out_size)
            else:
                if readable:
                    pack(packed, rows, size)
                else:
                    _gather(packed, rows, row.source_stride, source, table, space)
                _adjust(converted, part, axes, packed, source.dtype, rows.number * length, spare)
                spread(rows, row.target_stride, converted, length * out_size, out_size)


def assemble_chunks(tables, stop: i64, addresses, scratch: i64, codec_library):
    """Returns a damaged chunk and its Fault, or (-1, 0)."""
    sources: Source[::1] = tables.sources
    blocks: Ints = tables.blocks
    placements: Placement[::1] = tables.placements
    axes: Axis[::1] = tables.axes
    streams: Stream[::1] = tables.streams
    work = Work(ref(sources[0]), ref(blocks[0]), ref(placements[0]), ref(axes[0]), ref(streams[0]))
    at: SegmentAddresses = addresses._asdict()
    library: CodecLibrary = codec_library._asdict()
    room: Ints = np.empty(3 * _RUN + 2 * _ROWS + _MAX_AXES + 8, np.int64)
    spare = round_up(cast(i64, ref(room[0])), 64)
    fault: i64 = 0
    with nogil:
        zstd: i64 = call_c(library.zstd_create, 0) if library.zstd_create else 0
        row = fetch_and_add(ints_at(at.cursor), 1)
        while row < stop:
            source = ref(work.sources[row])
            space: i64 = 0 if source.space == Space.STAGED else at.host_decoded
            if source.space == Space.CACHED:
                space = 0
            elif source.space == Space.DECODED:
                space = scratch - source.decoded_start
                fault = decode_chunk(ref(work), source, scratch, ref(library), zstd)
                if fault:
                    break
            for i in range(source.first_placement, source.first_placement + source.n_placements):
                _place(ref(work), source, ref(work.placements[i]), space, at.slot, spare)
            row = fetch_and_add(ints_at(at.cursor), 1)
        if zstd:
            call_c(library.zstd_free, zstd)
    return (row if fault else -1), fault


def decoded_sizes(sources: Source[::1], streams: Stream[::1], first: i64, stop: i64):
    """Of these chunks: the bytes that are decoded, what they give, and the most that one gives."""
    stored: i64 = 0
    decoded: i64 = 0
    largest: i64 = 0
    for row in range(first, stop):
        source = ref(sources[row])
        decoded += source.decoded_bytes
        largest = max(largest, source.decoded_bytes)
        for i in range(source.first_stream, source.first_stream + source.n_streams):
            stored += streams[i].source_bytes
    return stored, decoded, largest


def processor_has_avx2():
    return has_avx2()
