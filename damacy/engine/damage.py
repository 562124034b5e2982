"""The error for a chunk that did not decode."""

from __future__ import annotations

from damacy.engine.planner import PlannedBatch
from damacy.errors import DecodeError
from damacy.plan.tables import Fault

_FAULTS = {
    Fault.STREAM: "its compressed data is invalid",
    Fault.SIZE: "it decodes to another size than the metadata gives",
    Fault.CHECKSUM: "its decoded bytes do not match their checksum",
    Fault.BLOCK: "one of its blosc blocks is invalid",
    Fault.CRC32C: "it does not match its crc32c checksum",
    Fault.DICTIONARY: "it names a zstd dictionary, and those are not supported",
}


def damaged(batch: PlannedBatch, row: int, fault: Fault) -> DecodeError:
    """Note a damaged chunk in its batch, and return the error."""
    batch.damaged_rows.append(row)
    return DecodeError(
        f"{batch.name_chunk(row)} is damaged: {_FAULTS[fault]}; restore the file, or write it again"
    )
