"""One thread's part of a job: it takes chunks in turn, decodes each and copies out its crops."""

import cython
from cython import address as ref
from cython import bint, cast, cfunc, exceptval, gil, nogil, p_void, pointer, struct, void
from cython.cimports.damacy.agent.arrays import (
    Ints,
    call_c,
    copy_bytes,
    fetch_and_add,
    i64,
    round_up,
    u32,
    uint32_at,
)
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
    from .assemble import place
    from .decode import Codecs, Work, decode_chunk

Job = struct(
    work=Work,
    first=i64,  # of its chunks
    stop=i64,
    shares=i64,  # that each is taken in, unless it must be decoded
    cursor=i64,  # counts the shares that threads have taken
    stopped=pointer[i64],  # a flag
    slot=i64,
    crc32c_spans=pointer[i64],  # for each chunk, the address and length of what is summed
    decode=p_void,  # `decode(chunk, address)` takes an ENCODED one, and says if it succeeded
)


@cfunc
def view_work(tables) -> Work:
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


@cfunc
@nogil
def _has_wrong_crc32c(job: pointer[Job], codecs: pointer[Codecs], row: i64) -> bint:
    if not job.crc32c_spans or not job.crc32c_spans[2 * row + 1]:
        return False
    start, nbytes = job.crc32c_spans[2 * row], job.crc32c_spans[2 * row + 1]
    computed = cast(u32, call_c(codecs.library.crc32c_extend, 0, start, nbytes))
    return computed != uint32_at(start + nbytes)


@cfunc
@nogil
@exceptval(-1)
def take_chunks(
    job: pointer[Job], codecs: pointer[Codecs], scratch: i64, spare: i64, last: pointer[i64]
) -> i64:
    """Until none is left, or one is damaged. Returns the Fault of the chunk in `last`, or 0."""
    work = ref(job.work)
    fault: i64 = 0
    while not fault and not fetch_and_add(job.stopped, 0):
        number = fetch_and_add(ref(job.cursor), 1)
        row, share = job.first + number // job.shares, number % job.shares
        if row >= job.stop:
            break
        last[0], source = row, ref(work.sources[row])
        is_whole = _is_wanted_as_it_is(work, source)
        is_encoded: bint = source.space in (Space.DECODED, Space.ENCODED)
        if share and is_encoded:
            continue
        if _has_wrong_crc32c(job, codecs, row):
            return Fault.CRC32C

        part = ref(work.placements[source.first_placement])
        out = (0 if part.absolute else job.slot) + part.target if is_whole else scratch
        if source.space == Space.DECODED:
            block = scratch + _decoded_room(work, source)
            fault = decode_chunk(work, source, codecs, out, is_whole, block)
        elif source.space == Space.ENCODED:
            with gil:
                fault = 0 if cast(object, job.decode)(row, out) else Fault.STREAM
        elif is_whole and source.space == Space.STAGED and job.shares == 1:
            _copy_blocks(work, source, out)  # some may be missing
        else:
            _place_share(work, source, 0, job.slot, spare, share, job.shares)
        if is_encoded and not is_whole and not fault:
            _place_share(work, source, scratch - source.decoded_start, job.slot, spare, 0, 1)
    return fault


def job_sizes(tables, first: i64, stop: i64):
    """Of these chunks: the bytes that are decoded, what they give, and a thread's scratch.

    Last comes whether any has a Python codec.
    """
    work = view_work(tables)
    calls_python: bint = False
    stored: i64 = 0
    decoded: i64 = 0
    scratch: i64 = 0
    for row in range(first, stop):
        source = ref(work.sources[row])
        decoded += source.decoded_bytes
        calls_python |= source.space == Space.ENCODED
        block_bytes = source.block_bytes if source.shuffle != Shuffle.NONE else 0
        scratch = max(scratch, _decoded_room(ref(work), source) + block_bytes)
        for i in range(source.first_stream, source.first_stream + source.n_streams):
            stored += work.streams[i].source_bytes
    return stored, decoded, scratch, calls_python


def processor_has_avx2():
    return has_avx2()
