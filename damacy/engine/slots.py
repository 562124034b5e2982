"""The output slots that are free."""

from __future__ import annotations

from collections.abc import Sequence
from queue import SimpleQueue

from damacy.agent import AgentClosed
from damacy.device import Slot


class Slots:
    """Batches hold on to this, so it refers to nothing else of the engine."""

    def __init__(self, slots: Sequence[Slot]) -> None:
        self.count = len(slots)
        self.returned = 0
        self._free: SimpleQueue[Slot | None] = SimpleQueue()  # its put is safe in a finalizer
        self._closed = False
        for slot in slots:
            self._free.put(slot)

    def take(self) -> Slot:
        slot = self._free.get()
        if slot is None or self._closed:
            raise AgentClosed("the slots are closed")
        return slot

    def give_back(self, slot: Slot) -> None:
        self.returned += 1
        self.take_back_unused(slot)

    def take_back_unused(self, slot: Slot) -> None:
        if not self._closed:
            self._free.put(slot)

    def close(self) -> None:
        self._closed = True
        free, self._free = self._free, SimpleQueue()
        for queue in free, self._free:
            queue.put(None)
