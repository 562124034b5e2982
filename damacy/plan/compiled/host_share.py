"""Divides a batch's chunks between the device and the host stage."""

import cython
from cython import address as ref
from cython import bint, cast, cfunc, declare, exceptval, nogil, pointer, sizeof, void
from cython.cimports.damacy.agent.arrays import Ints, Ints2, first_row, i64, new_ints, round_up
from cython.cimports.damacy.formats.metadata import Compression
from cython.cimports.damacy.plan.blosc import BLOCK_BYTES, CODEC, SPLITS
from cython.cimports.damacy.plan.decoding import Load
from cython.cimports.damacy.plan.tables import (
    ALIGN,
    CODECS,
    Axis,
    Chunk,
    Codec,
    CodecLimits,
    Limits,
    Placement,
    Route,
    Source,
)

from damacy.plan import decoding as described

if not cython.compiled:
    from .blosc import layout_field
    from .packing import packed_bytes
    from .views import PlanView
    from .waves import input_bytes, is_too_large


_USUAL_BLOSC_STREAM_BYTES = declare(i64, 32 << 10)
# Each codec has two: of streams that always fit the device, and of longer ones.
LOADS = declare(i64, 2 * CODECS)


@cfunc
@nogil
def send_to_host(plan: PlanView, chunk: pointer[Chunk]) -> void:
    """To the device, it is then one block of packed voxels."""
    array = ref(plan.arrays[chunk.array])
    packed: i64 = 0
    for row in range(chunk.first_placement, chunk.first_placement + chunk.n_placements):
        packed += packed_bytes(ref(plan.placements[row]), plan.axes, array.itemsize)
    chunk.host_bytes = round_up(min(packed, array.chunk_bytes), ALIGN)
    chunk.scratch_bytes = 0
    chunk.table_bytes = (
        sizeof(Source) + 8 + chunk.n_placements * sizeof(Placement) + chunk.n_axes * sizeof(Axis)
    )


@cfunc
@nogil
def _streams_of(plan: PlanView, chunk: pointer[Chunk]) -> tuple[i64, i64, i64]:
    """Their Codec, their number, and the most that one may decode to."""
    array = ref(plan.arrays[chunk.array])
    if chunk.route == Route.BLOSC_BLOCKS:
        block_bytes = layout_field(chunk.layout, BLOCK_BYTES)
        split = block_bytes // layout_field(chunk.layout, SPLITS)
        unsplit = array.chunk_bytes % block_bytes  # the last block
        return layout_field(chunk.layout, CODEC), chunk.n_streams, max(split, unsplit)
    if chunk.route != Route.WHOLE:
        return Codec.COPY, 0, 0
    if array.compression == Compression.BLOSC:  # its header is not known yet
        usual = min(array.chunk_bytes, _USUAL_BLOSC_STREAM_BYTES)
        return array.codec, array.chunk_bytes // usual + 1, usual
    return array.codec, 1, array.chunk_bytes


@cfunc
@nogil
def _load_of(
    chunk: pointer[Chunk],
    limits: pointer[Limits],
    codecs: pointer[CodecLimits],
    codec: i64,
    longest: i64,
) -> i64:
    """-1 for a chunk that the device always takes."""
    is_small: bint = chunk.decoded_bytes <= limits.small_chunk_bytes
    if is_small and longest <= codecs[codec].small_stream_bytes:
        return -1
    return 2 * codec + (1 if longest > codecs[codec].stream_bytes else 0)


@cfunc
@nogil
def weigh_chunk(
    plan: PlanView,
    chunk: pointer[Chunk],
    limits: pointer[Limits],
    codecs: pointer[CodecLimits],
    loads: pointer[Load],
) -> void:
    """Send it to the host if the device cannot take it, or add it to `loads` if either may."""
    codec, streams, longest = _streams_of(plan, chunk)
    decoder = ref(codecs[codec])
    is_small: bint = longest <= decoder.small_stream_bytes
    percent: i64 = decoder.small_scratch_percent if is_small else decoder.scratch_percent
    chunk.scratch_bytes = chunk.decoded_bytes * percent // 100
    chunk.scratch_bytes += streams * decoder.scratch_per_stream
    lacks_decoder: bint = chunk.route == Route.HOST or not decoder.stream_bytes
    if chunk.n_ranges and (lacks_decoder or is_too_large(chunk, limits)):
        send_to_host(plan, chunk)
        return
    number = _load_of(chunk, limits, codecs, codec, longest)
    if number >= 0:
        load = ref(loads[number])
        load.chunks += 1
        load.streams += streams
        load.stored_bytes += chunk.fetched_bytes
        load.decoded_bytes += chunk.decoded_bytes
        load.longest_stream = max(load.longest_stream, longest)
        load.largest_chunk = max(load.largest_chunk, input_bytes(chunk) + chunk.decoded_bytes)


@cfunc
@exceptval(-1)
def share_loads(
    plan: PlanView, limits: pointer[Limits], decoding, table: Ints2, batches: i64
) -> i64:
    """Ask how many chunks of each load go to the host, and pick those evenly.

    So each wave has work for both. Returns their number.
    """
    loads = cast(pointer[Load], ref(table[0, 0]))
    codecs = cast(pointer[CodecLimits], first_row(decoding.codecs, sizeof(CodecLimits)))
    counts: Ints = new_ints(2 * LOADS)
    taken, owed = ref(counts[0]), ref(counts[LOADS])
    total: i64 = 0
    for number in range(LOADS):
        if loads[number].chunks:
            load = described.Load(*table.base[number].tolist())
            taken[number] = decoding.chunks_for_host(number // 2, load, batches)
            total += taken[number]
    for row in range(plan.n_chunks if total else 0):
        chunk = ref(plan.chunks[row])
        codec, _, longest = _streams_of(plan, chunk)
        number = _load_of(chunk, limits, codecs, codec, longest)
        if number >= 0 and not chunk.host_bytes:
            owed[number] += taken[number]
            if owed[number] >= loads[number].chunks:
                owed[number] -= loads[number].chunks
                send_to_host(plan, chunk)
    return total
