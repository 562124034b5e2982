"""Fills the columns that cuda/columns.py describes."""

from cython import address as ref
from cython import cast, cfunc, nogil, pointer, sizeof, void
from cython.cimports.damacy.agent.arrays import (
    FEW_LIGHT_ROWS,
    Ints,
    Ints2,
    first_row,
    i64,
    leave_gil_if,
    new_ints,
    new_table,
    retake_gil,
)
from cython.cimports.damacy.devices.cuda.columns import (
    ACTUAL_BYTES,
    SOURCE_BYTES,
    SOURCES,
    STATUSES,
    STREAM_OF_ROW,
    TARGET_BYTES,
    TARGETS,
)
from cython.cimports.damacy.plan.tables import CODECS, Checksum, Stream


def fill_columns(table, columns: Ints2, staged: i64, decoded: i64, safe_codecs: i64):
    """`staged` and `decoded` are the addresses of those spaces on the GPU.

    Returns for each codec its first row, its end, and the most and all bytes that it decodes.
    """
    groups: Ints2 = new_table(CODECS, 4)
    counts: Ints = new_ints(CODECS + 1)
    streams = cast(pointer[Stream], first_row(table, sizeof(Stream)))
    left = leave_gil_if(len(table) >= FEW_LIGHT_ROWS)
    _fill(streams, columns, staged, decoded, safe_codecs, groups, counts)
    retake_gil(left)
    return groups.base


@cfunc
@nogil
def _fill(
    streams: pointer[Stream],
    columns: Ints2,
    staged: i64,
    decoded: i64,
    safe_codecs: i64,
    groups: Ints2,
    counts: Ints,
) -> void:
    for number in range(columns.shape[1]):
        counts[streams[number].codec + 1] += 1
    for codec in range(CODECS):
        counts[codec + 1] += counts[codec]
        groups[codec, 0] = groups[codec, 1] = counts[codec]
    for number in range(columns.shape[1]):
        stream = ref(streams[number])
        codec, source = stream.codec, stream.source
        row = groups[codec, 1]
        if safe_codecs >> codec & 1:
            stream.checksum = Checksum.NONE
        columns[SOURCES, row], columns[SOURCE_BYTES, row] = staged + source, stream.source_bytes
        columns[TARGETS, row] = decoded + stream.target
        columns[TARGET_BYTES, row] = stream.target_bytes
        # A stream that a decoder passes over must not look decoded.
        columns[ACTUAL_BYTES, row], columns[STATUSES, row] = -1, 0
        columns[STREAM_OF_ROW, row] = number
        groups[codec, 1] += 1
        groups[codec, 2] = max(groups[codec, 2], stream.target_bytes)
        groups[codec, 3] += stream.target_bytes
