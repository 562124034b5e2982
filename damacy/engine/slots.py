"""The output slots that are free, and the parts into which a bundle's slot is divided."""

from __future__ import annotations

import itertools
from collections.abc import Iterable, Iterator, Sequence
from queue import SimpleQueue

from damacy.agent import AgentClosed
from damacy.budget import Budget
from damacy.device import Mark, Slot


class _Part(Slot):
    def __init__(self, whole: Slot, offset: int, others_out: Iterator[int]) -> None:
        self.whole = whole
        self.others_out = others_out  # shared; counting it down needs no lock
        self.address = whole.address + offset
        self.ready_stream, self.dlpack_device = whole.ready_stream, whole.dlpack_device

    def wait_for(self, mark: Mark) -> None:
        self.whole.wait_for(mark)

    def wait_for_readers(self, streams: Iterable[int]) -> None:
        self.whole.wait_for_readers(streams)


class Slots:
    """Batches hold on to this, so it refers to nothing else of the engine."""

    def __init__(self, slots: Sequence[Slot], budget: Budget) -> None:
        self.count = len(slots)
        self.batches_each = budget.slot_bytes // budget.batch_bytes
        self.batch_bytes = budget.batch_bytes
        self._out: set[int] = set()  # by address
        self._free: SimpleQueue[Slot | None] = SimpleQueue()  # its put is safe in a finalizer
        self._closed = False
        for slot in slots:
            self._free.put(slot)

    @property
    def are_all_out(self) -> bool:
        return len(self._out) == self.count

    def take(self) -> Slot:
        slot = self._free.get()
        if slot is None or self._closed:
            raise AgentClosed("the slots are closed")
        return slot

    def hand_out(self, slot: Slot, batches: int) -> Sequence[Slot]:
        """Each batch's memory. The slot is free again when all of it has been given back."""
        self._out.add(slot.address)
        if batches == 1:
            return [slot]
        others_out = itertools.count(batches - 1, -1)
        return [_Part(slot, number * self.batch_bytes, others_out) for number in range(batches)]

    def give_back(self, slot: Slot) -> None:
        if isinstance(slot, _Part):
            if next(slot.others_out):
                return
            slot = slot.whole
        self._out.discard(slot.address)
        self.take_back_unused(slot)

    def take_back_unused(self, slot: Slot) -> None:
        if not self._closed:
            self._free.put(slot)

    def close(self) -> None:
        self._closed = True
        free, self._free = self._free, SimpleQueue()
        for queue in free, self._free:
            queue.put(None)
