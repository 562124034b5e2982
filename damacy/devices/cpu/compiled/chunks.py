"""One thread's part of a job: it takes chunks in turn, decodes each and copies out its crops."""

import cython
import numpy as np
from cython import address as ref
from cython import bint, cast, cfunc, gil, nogil, pointer, void
from cython.cimports.damacy.agent.arrays import (
    Ints,
    Ints2,
    call_c,
    copy_bytes,
    fetch_and_add,
    i64,
    ints_at,
    round_up,
    u32,
    uint32_at,
)
from cython.cimports.damacy.devices.cpu.threads import JobAddresses
from cython.cimports.damacy.devices.cpu.vectors import has_avx2
from cython.cimports.damacy.dtype import Dtype
from cython.cimports.damacy.plan.tables import (
    ALIGN,
    Adjust,
    Axis,
    Fault,
    Placement,
    Shuffle,
    Source,
    Space,
    Stream,
)

if not cython.compiled:
    from .assemble import PLACING_WORDS, place
    from .decode import Codecs, Work, close_codecs, decode_chunk, open_codecs


@cfunc
def _view_work(tables) -> Work:
    sources: Source[::1] = tables.sources
    blocks: Ints = tables.blocks
    placements: Placement[::1] = tables.placements
    axes: Axis[::1] = tables.axes
    streams: Stream[::1] = tables.streams
    return Work(ref(sources[0]), ref(blocks[0]), ref(placements[0]), ref(axes[0]), ref(streams[0]))


@cfunc
@nogil
def _is_wanted_as_it_is(work: pointer[Work], source: pointer[Source]) -> bint:
    """Whether its one placement is a plain copy of all of it. It is then decoded in that place."""
    part = ref(work.placements[source.first_placement])
    axis = ref(work.axes[part.first_axis])
    return (
        source.n_placements == 1
        and part.adjust == Adjust.CAST
        and part.dtype == source.dtype != Dtype.BOOL
        and not source.big_endian
        and part.n_axes == 1
        and axis.source_stride == axis.target_stride == source.itemsize
        and part.size * source.itemsize == source.nbytes
    )


@cfunc
@nogil
def _decoded_room(work: pointer[Work], source: pointer[Source]) -> i64:
    """The scratch for its decoded bytes. A shuffled block lies behind them."""
    if source.space not in (Space.DECODED, Space.ENCODED) or _is_wanted_as_it_is(work, source):
        return 0
    return round_up(source.decoded_bytes, ALIGN)


@cfunc
@nogil
def _copy_blocks(work: pointer[Work], source: pointer[Source], out: i64) -> void:
    for block in range(source.first_block, source.stop_block):
        offset, start = work.blocks[source.block_base + block], block * source.block_bytes
        if offset >= 0:
            copy_bytes(out + start, offset, min(source.block_bytes, source.nbytes - start))


@cfunc
@nogil
def _place_share(
    work: pointer[Work],
    source: pointer[Source],
    space: i64,
    slot: i64,
    spare: i64,
    share: i64,
    shares: i64,
) -> void:
    """Threads share a chunk by its placements, or where those are few, by parts of each."""
    for i in range(source.n_placements):
        part = ref(work.placements[source.first_placement + i])
        if source.n_placements < 4 * shares:
            place(work, source, part, space, slot, spare, share, shares)
        elif i % shares == share:
            place(work, source, part, space, slot, spare, 0, 1)


def run_chunks(tables, addresses, scratch: i64, codec_library, crc32c_spans: Ints2, decode):
    """Returns a damaged chunk and its Fault, or (-1, 0).

    `crc32c_spans` has no rows, or for each chunk the address and length of what its checksum
    follows. `decode(chunk, address)` is for those that are ENCODED, and says whether it succeeded.
    """
    work = _view_work(tables)
    at: JobAddresses = addresses._asdict()
    codecs = Codecs(codec_library._asdict(), 0, 0)
    room: Ints = np.empty(PLACING_WORDS + 8, np.int64)
    spare = round_up(cast(i64, ref(room[0])), 64)
    row: i64 = 0
    fault: i64 = 0
    if not open_codecs(ref(codecs)):
        close_codecs(ref(codecs))
        raise MemoryError
    with nogil:
        while not fault and not fetch_and_add(ints_at(at.stopped), 0):
            number = fetch_and_add(ints_at(at.cursor), 1)
            row, share = at.first + number // at.shares, number % at.shares
            if row >= at.stop:
                break
            source = ref(work.sources[row])
            is_whole = _is_wanted_as_it_is(ref(work), source)
            is_encoded: bint = source.space in (Space.DECODED, Space.ENCODED)
            if share and is_encoded:
                continue
            if len(crc32c_spans) and crc32c_spans[row, 1]:
                start, nbytes = crc32c_spans[row, 0], crc32c_spans[row, 1]
                computed = cast(u32, call_c(codecs.library.crc32c_extend, 0, start, nbytes))
                if computed != uint32_at(start + nbytes):
                    fault = Fault.CRC32C
                    break

            part = ref(work.placements[source.first_placement])
            out = (0 if part.absolute else at.slot) + part.target if is_whole else scratch
            if source.space == Space.DECODED:
                block = scratch + _decoded_room(ref(work), source)
                fault = decode_chunk(ref(work), source, ref(codecs), out, is_whole, block)
            elif source.space == Space.ENCODED:
                with gil:
                    fault = 0 if decode(row, out) else Fault.STREAM
            elif is_whole and source.space == Space.STAGED and at.shares == 1:
                _copy_blocks(ref(work), source, out)  # some may be missing
            else:
                _place_share(ref(work), source, 0, at.slot, spare, share, at.shares)
            if is_encoded and not is_whole and not fault:
                space = scratch - source.decoded_start
                _place_share(ref(work), source, space, at.slot, spare, 0, 1)
    close_codecs(ref(codecs))
    return (row if fault else -1), fault


def job_sizes(tables, first: i64, stop: i64):
    """Of these chunks: the bytes that are decoded, what they give, and a thread's scratch."""
    work = _view_work(tables)
    stored: i64 = 0
    decoded: i64 = 0
    scratch: i64 = 0
    for row in range(first, stop):
        source = ref(work.sources[row])
        decoded += source.decoded_bytes
        block_bytes = source.block_bytes if source.shuffle != Shuffle.NONE else 0
        scratch = max(scratch, _decoded_room(ref(work), source) + block_bytes)
        for i in range(source.first_stream, source.first_stream + source.n_streams):
            stored += work.streams[i].source_bytes
    return stored, decoded, scratch


def processor_has_avx2():
    return has_avx2()
