"""Divides the memory budget between batches and waves."""

from __future__ import annotations

from typing import NamedTuple

from damacy.errors import BudgetExceeded

_MIN_SLOTS, _MAX_SLOTS = 2, 8
_SLOTS_SHARE = 0.4  # of the budget, at most, for more than the fewest slots
_MIN_WAVE_MEMORY = 256 << 10
_DEFAULT_WAVE_MEMORY = (1 << 30, 4 << 30)  # least and most
_SLOT_ALIGNMENT = 512


class Budget(NamedTuple):
    total_bytes: int
    slots: int
    slot_bytes: int
    wave_memory: int  # for fetched and decoded chunks, tables and scratch


def divide_budget(batch_bytes: int, total_bytes: int | None) -> Budget:
    slot_bytes = -(-batch_bytes // _SLOT_ALIGNMENT) * _SLOT_ALIGNMENT
    if total_bytes is None:
        least, most = _DEFAULT_WAVE_MEMORY
        total_bytes = 3 * slot_bytes + min(max(8 * slot_bytes, least), most)
    needed = _MIN_SLOTS * slot_bytes + _MIN_WAVE_MEMORY
    if total_bytes < needed:
        raise BudgetExceeded(
            f"max_gpu_memory_bytes={total_bytes} is too small: {needed} bytes are needed,"
            f" {_MIN_SLOTS} x {slot_bytes} for output batches and at least {_MIN_WAVE_MEMORY} for"
            " decoding; raise it, leave it out, or lower samples_per_batch",
            "create",
        )
    affordable = min(int(total_bytes * _SLOTS_SHARE), total_bytes - _MIN_WAVE_MEMORY) // slot_bytes
    slots = min(max(affordable, _MIN_SLOTS), _MAX_SLOTS)
    return Budget(total_bytes, slots, slot_bytes, total_bytes - slots * slot_bytes)
