"""Divides the memory budget between batches, the cache of decoded chunks, and waves."""

from __future__ import annotations

from typing import NamedTuple

from damacy.errors import BudgetExceeded

_MIN_SLOTS, _MAX_SLOTS = 2, 8
_BUNDLE_SLOTS, _MAX_BUNDLE, _MAX_BUNDLE_BYTES = 4, 8, 512 << 20  # see engine/bundles.py
_LONG_BUNDLE = 4
_MIN_WAVE_MEMORY, _AMPLE_WAVE_MEMORY = 256 << 10, 600 << 20
_DEFAULT_WAVE_MEMORY = (1 << 30, 4 << 30)  # least and most
_SLOT_ALIGNMENT = 512
_MAX_DEFAULT_BOX_BYTES = 16 << 30


class Budget(NamedTuple):
    """How the device's memory is divided."""

    total_bytes: int
    slots: int
    slot_bytes: int
    batch_bytes: int  # a slot holds one or more
    cache_bytes: int
    wave_memory: int  # for fetched and decoded chunks, tables and scratch
    box_bytes: int = 0  # for the boxes that one batch is resampled from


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
    bundle = _batches_in_a_slot(rest, batch_bytes)
    slots = _slot_count(rest, batch_bytes, bundle)
    slot_bytes = _stretched(bundle, rest, slots * batch_bytes) * batch_bytes
    wave_memory = rest - slots * slot_bytes
    return Budget(total_bytes, slots, slot_bytes, batch_bytes, cache_bytes, wave_memory)


def divide_budget_with_boxes(
    batch_bytes: int, box_bytes: int, cache_bytes: int, total_bytes: int | None
) -> Budget:
    """For batches that are resampled. There is one batch's boxes' room, and so no bundles."""
    plain = divide_budget(batch_bytes, cache_bytes, total_bytes)
    batch_bytes = plain.batch_bytes
    needed = cache_bytes + _MIN_SLOTS * batch_bytes + _MIN_WAVE_MEMORY + box_bytes
    if needed > total_bytes if total_bytes else box_bytes > _MAX_DEFAULT_BOX_BYTES:
        raise BudgetExceeded(
            f"a batch of {batch_bytes} bytes is resampled from boxes of up to {box_bytes} bytes, so"
            f" more than {needed} bytes are needed, and max_gpu_memory_bytes is {total_bytes};"
            " raise it, or use smaller batches, a larger least zoom, a finer spacing, or a pyramid",
            "create",
        )
    total_bytes = total_bytes or plain.total_bytes + box_bytes
    rest = total_bytes - cache_bytes - box_bytes
    slots = _slot_count(rest, batch_bytes, 1)
    wave_memory = rest - slots * batch_bytes
    return Budget(total_bytes, slots, batch_bytes, batch_bytes, cache_bytes, wave_memory, box_bytes)


def _batches_in_a_slot(memory: int, batch_bytes: int) -> int:
    """Bundle as many as let four slots fit in a third of the memory.

    With 1200 MiB and batches of 20 MiB, a slot may take 100 MiB, and so holds 5.
    """
    fitting = _share_of_slots(memory) // _BUNDLE_SLOTS // batch_bytes
    return min(max(fitting, 1), _largest_bundle(batch_bytes))


def _stretched(bundle: int, memory: int, bytes_each: int) -> int:
    """Lengthen a long bundle by up to half, as far as waves can spare the memory.

    Such batches are so small that the cost of a request bounds them, and not the size of a wave.
    """
    if bundle < _LONG_BUNDLE:
        return bundle
    return max(bundle, min(bundle * 3 // 2, (memory - _AMPLE_WAVE_MEMORY) // bytes_each))


def _slot_count(memory: int, batch_bytes: int, bundle: int) -> int:
    """Give slots up to half of the memory for a third one, and up to a third of it for more.

    With 1200 MiB, there are 4 slots of 100 MiB, or 3 of 200 MiB, or 2 of 300 MiB.
    """
    slot_bytes = bundle * batch_bytes
    # Slots grow in size before they grow in number, so that a larger budget never gives fewer.
    most = _MAX_SLOTS if bundle == _largest_bundle(batch_bytes) else _BUNDLE_SLOTS
    within_half = min(memory // 2 // slot_bytes, 3)
    within_third = min(_share_of_slots(memory) // slot_bytes, most)
    beside_one_wave = (memory - _MIN_WAVE_MEMORY) // slot_bytes
    return max(min(max(within_half, within_third), beside_one_wave), _MIN_SLOTS)


def _share_of_slots(memory: int) -> int:
    return min(memory // 3, memory - _MIN_WAVE_MEMORY)


def _largest_bundle(batch_bytes: int) -> int:
    return min(max(_MAX_BUNDLE_BYTES // batch_bytes, 1), _MAX_BUNDLE)
