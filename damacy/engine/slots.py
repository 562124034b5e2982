"""The output slots that are free, and the parts in which a filled one is handed out."""

from __future__ import annotations

from collections import deque
from collections.abc import Callable, Sequence
from functools import partial
from queue import SimpleQueue

from damacy.agent import AgentClosed, Region
from damacy.devices.budget import Budget
from damacy.devices.finalizers import when_gone
from damacy.devices.interface import Mark, Slot


class _Loan:
    """Shared by a slot's parts. The slot is free again when this is gone."""


class _SlotPart(Slot):
    """The memory of one batch."""

    def __init__(self, whole: Slot, offset: int, loan: _Loan) -> None:
        self._whole = whole
        self.loan: _Loan | None = loan
        self.address = whole.address + offset
        self.ready_stream, self.dlpack_device = whole.ready_stream, whole.dlpack_device

    def note_export(self, address: int, stream: int) -> None:
        self._whole.note_export(address, stream)

    def wait_for(self, address: int, mark: Mark) -> None:
        self._whole.wait_for(address, mark)

    def copy(self, address: int, nbytes: int, to_host: bool) -> Region:
        return self._whole.copy(address, nbytes, to_host)


class Slots:
    """Lends the device's output slots, and takes each back when its batches are gone."""

    def __init__(self, slots: Sequence[Slot], budget: Budget, in_host_memory: bool) -> None:
        self.count = len(slots)
        self.batches_each = budget.slot_bytes // budget.batch_bytes
        self.batch_bytes = budget.batch_bytes
        self._slots = {slot.address: slot for slot in slots}
        # These hold addresses, so that after `close` a batch keeps only its own slot allocated.
        self._out: set[int] = set()
        self._free: SimpleQueue[int] = SimpleQueue()  # its put is safe in a finalizer
        # A GPU's slots take turns, since the readers of the latest may still be at work. In host
        # memory the latest is best: the pages of a slot that is never needed are never touched.
        self._idle = deque(self._slots)
        self._next_idle = self._idle.pop if in_host_memory else self._idle.popleft

    @property
    def are_all_out(self) -> bool:
        return len(self._out) == self.count

    def take(self, when_woken: Callable[[], None]) -> Slot:
        """Wait for a free slot. Meanwhile, call `when_woken` after each `wake`."""
        while self._slots and not (self._idle and self._free.empty()):
            if address := self._free.get():
                self._idle.append(address)
            elif self._slots:
                when_woken()
        slot = self._slots.get(self._next_idle()) if self._slots else None
        if slot is None:
            raise AgentClosed("the slots are closed")
        return slot

    def wake(self) -> None:
        self._free.put(0)

    def hand_out(self, slot: Slot, batches: int) -> Sequence[Slot]:
        """Split a slot into its batches. It is free again when all are gone, or given back."""
        loan, address = _Loan(), slot.address
        self._out.add(address)
        when_gone(loan, partial(self._out.discard, address), partial(self._free.put, address))
        return [_SlotPart(slot, number * self.batch_bytes, loan) for number in range(batches)]

    def give_back(self, part: Slot) -> None:
        """End a part's loan, as if the part were gone."""
        assert isinstance(part, _SlotPart)
        part.loan = None

    def take_back_unused(self, slot: Slot) -> None:
        self._free.put(slot.address)

    def close(self) -> None:
        self._slots = {}
        self.wake()
