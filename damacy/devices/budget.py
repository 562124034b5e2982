"""Divides the memory budget between batches, the cache of decoded chunks, and waves."""

from __future__ import annotations

from typing import NamedTuple

from damacy.errors import BudgetExceeded

_MIN_SLOTS, _MAX_SLOTS = 2, 8
_BUNDLE_SLOTS, _MAX_BUNDLE, _MAX_BUNDLE_BYTES = 4, 8, 512 << 20  # see engine/bundles.py
_MIN_WAVE_MEMORY = 256 << 10
_DEFAULT_WAVE_MEMORY = (1 << 30, 4 << 30)  # least and most
_SLOT_ALIGNMENT = 512


class Budget(NamedTuple):
    total_bytes: int
    slots: int
    slot_bytes: int
    batch_bytes: int  # a slot holds one or more
    cache_bytes: int
    wave_memory: int  # for fetched and decoded chunks, tables and scratch


def divide_budget(batch_bytes: int, cache_bytes: int, total_bytes: int | None) -> Budget:
    batch_bytes = -(-batch_bytes // _SLOT_ALIGNMENT) * _SLOT_ALIGNMENT
    if total_bytes is None:
        least, most = _DEFAULT_WAVE_MEMORY
        total_bytes = cache_bytes + 3 * batch_bytes + min(max(8 * batch_bytes, least), most)
    needed = cache_bytes + _MIN_SLOTS * batch_bytes + _MIN_WAVE_MEMORY
    if total_bytes < needed:
        for_cache = f", {cache_bytes} for gpu_cache_bytes" if cache_bytes else ""
        raise BudgetExceeded(
            f"max_gpu_memory_bytes={total_bytes} is too small: {needed} bytes are needed,"
            f" {_MIN_SLOTS} x {batch_bytes} for output batches{for_cache} and at least"
            f" {_MIN_WAVE_MEMORY} for decoding; raise it, leave it out, or lower samples_per_batch",
            "create",
        )
    rest = total_bytes - cache_bytes
    # Slots take up to half of the rest for a third one, and up to a third of it for more.
    room = min(rest // 3, rest - _MIN_WAVE_MEMORY)
    largest = min(max(_MAX_BUNDLE_BYTES // batch_bytes, 1), _MAX_BUNDLE)
    bundle = min(max(room // _BUNDLE_SLOTS // batch_bytes, 1), largest)
    slot_bytes = bundle * batch_bytes
    # Slots grow in size before they grow in number, so that a larger budget never gives fewer.
    most = _MAX_SLOTS if bundle == largest else _BUNDLE_SLOTS
    slots = max(min(rest // 2 // slot_bytes, 3), min(room // slot_bytes, most))
    slots = max(min(slots, (rest - _MIN_WAVE_MEMORY) // slot_bytes), _MIN_SLOTS)
    wave_memory = rest - slots * slot_bytes
    return Budget(total_bytes, slots, slot_bytes, batch_bytes, cache_bytes, wave_memory)
