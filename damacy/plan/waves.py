"""Fills a wave with chunks, and merges their ranges into reads."""

from __future__ import annotations

from damacy.agent.backend import BLOB, LENGTH, OFFSET, TARGET
from damacy.compiled import Ints, Ints2, compiled, round_up
from damacy.plan.tables import ALIGN, Chunks, Limits, Plan, Route, Usage

_SPARE = 2  # ALIGNs: one before the tables, and one after them for the device's verdict


def lone_input_bytes(chunks: Chunks) -> Ints:
    """The buffer that each chunk needs in a wave of its own."""
    padding = (chunks["n_ranges"] + _SPARE) * ALIGN
    needed: Ints = chunks["fetched_bytes"] + chunks["table_bytes"] + padding
    return needed


@compiled
def take_chunks(
    plan: Plan, first: int, limits: Limits, max_read_bytes: int, usage: Usage, reads: Ints2
) -> tuple[int, int]:
    """Add chunks from `first` on while they fit; an empty wave takes any one.

    Returns the first chunk left, and the rows of `reads` written. Their blob is the plan's file.
    """
    used = usage[0]
    n_reads = 0
    for row in range(first, len(plan.chunks)):
        chunk = plan.chunks[row]
        host_bytes = chunk.decoded_bytes if chunk.route == Route.HOST else 0
        needed = chunk.fetched_bytes + chunk.table_bytes + (chunk.n_ranges + _SPARE) * ALIGN
        spare = limits.input_bytes - used.staged_bytes - used.table_bytes - used.host_bytes
        spare -= needed + host_bytes
        work = used.decoded_bytes + used.scratch_bytes + chunk.decoded_bytes + chunk.scratch_bytes
        if used.chunks and (spare < 0 or work > limits.work_bytes or used.chunks >= limits.chunks):
            return row, n_reads

        for i in range(chunk.first_range, chunk.first_range + chunk.n_ranges):
            span = plan.ranges[i]
            last = n_reads - 1
            gap = -1
            if n_reads and reads[last, BLOB] == chunk.file:
                gap = span.offset - reads[last, OFFSET] - reads[last, LENGTH]
            if (
                0 <= gap <= min(plan.arrays[chunk.array].request_bytes, max(spare, 0))
                and reads[last, LENGTH] + gap + span.nbytes <= max_read_bytes
            ):
                span.staged = used.staged_bytes + gap
                reads[last, LENGTH] += gap + span.nbytes
                spare -= gap
            else:
                span.staged = round_up(used.staged_bytes, ALIGN)
                reads[n_reads, BLOB], reads[n_reads, OFFSET] = chunk.file, span.offset
                reads[n_reads, LENGTH], reads[n_reads, TARGET] = span.nbytes, span.staged
                n_reads += 1
            used.staged_bytes = span.staged + span.nbytes

        used.chunks += 1
        used.blocks += chunk.n_blocks
        used.placements += chunk.n_placements
        used.axes += chunk.n_axes
        used.streams += chunk.n_streams
        used.table_bytes += chunk.table_bytes
        used.decoded_bytes += chunk.decoded_bytes
        used.scratch_bytes += chunk.scratch_bytes
        used.host_bytes += host_bytes
    return len(plan.chunks), n_reads
