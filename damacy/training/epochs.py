"""Where each pass of a Loader starts, given how the pass before it ended."""

from __future__ import annotations

from dataclasses import dataclass
from typing import NamedTuple


class EpochPosition(NamedTuple):
    """A place in the training run."""

    epoch: int = 0
    position: int = 0  # samples handed out, by all ranks together
    finished: bool = False


@dataclass
class PassProgress:
    """How far one pass has come. An iterator writes only to its own, so it cannot move another."""

    start: EpochPosition
    place: EpochPosition
    looks: int | None = None  # taken before it, if its start was named or loaded; else None
    batches: int = 0
    exhausted: bool = False  # it was asked for a batch, and had none left
    named_next: EpochPosition | None = None  # by a set_epoch that did not end it

    @property
    def is_look(self) -> bool:
        """Whether it took just one batch, as `next(iter(loader))` does before the loop."""
        return self.looks is not None and self.batches == 1 and not self.exhausted

    @property
    def is_first_look(self) -> bool:
        """Whether its batch comes again. Later ones do not, or looks would never get on."""
        return self.is_look and not self.looks

    def note_error(self) -> None:
        """Count a first batch that fails, or every later pass would stop at it."""
        self.batches = self.batches or 1


class Epochs:
    """Decides where each pass starts. A pass is ended when its progress is no longer `latest`."""

    def __init__(self, restarts: bool) -> None:
        self.latest = PassProgress(EpochPosition(), EpochPosition())
        self._restarts = restarts  # else the samples come from an iterator, which only goes on
        self._loaded: EpochPosition | None = None  # until its epoch is over

    @property
    def coming(self) -> EpochPosition:
        """The place after the latest batch, which may be the start of the next epoch."""
        return self._after(self.latest.place)

    def load(self, place: EpochPosition) -> None:
        self._loaded = place
        self.latest = PassProgress(self._after(place), place, looks=0)

    def set_epoch(self, epoch: int) -> None:
        """Name the next pass's epoch.

        A pass of this very epoch goes on: a wrapper may have taken its first batch ahead.
        """
        last, loaded = self.latest, self._unfinished_resume()
        if loaded and epoch not in (loaded.epoch, self._after(loaded).epoch):
            loaded = self._loaded = None
        start = self._reachable(
            loaded if loaded and loaded.epoch == epoch else EpochPosition(epoch)
        )
        looks: int | None = 0
        if not self._restarts:  # a loop of set_epoch and one batch must get on in an iterator
            looks = None if last.batches else last.looks
        if last.batches and last.place.epoch == epoch and not last.place.finished:
            last.place, last.named_next, last.looks = start, start, looks
        else:
            self.latest = PassProgress(start, start, looks)

    def begin(self) -> PassProgress:
        last, looks, loaded = self.latest, self.latest.looks, self._unfinished_resume()
        if last.named_next:
            start = self._reachable(last.named_next)
        elif not (last.batches or last.exhausted):
            start = last.start
        elif last.is_first_look:
            start, looks = last.start, 1
        elif last.is_look and loaded:
            start = self._after(last.place)
        else:
            start, looks, self._loaded = (
                self._reachable(EpochPosition(last.place.epoch + 1)),
                None,
                None,
            )
        self.latest = PassProgress(start, start, looks)
        return self.latest

    def _unfinished_resume(self) -> EpochPosition | None:
        last = self.latest
        is_over = last.exhausted or (last.place.finished and last.batches > 1)
        if self._loaded and is_over and not last.named_next:
            self._loaded = None
        return self._loaded

    def _after(self, place: EpochPosition) -> EpochPosition:
        if not place.finished:
            return place
        return EpochPosition(place.epoch + 1, 0 if self._restarts else place.position)

    def _reachable(self, start: EpochPosition) -> EpochPosition:
        """Limit a start to what an iterator can do: it goes back only by the batch of a look."""
        if self._restarts:
            return start
        last = self.latest
        goes_back = last.is_first_look and start.epoch == last.start.epoch
        return start._replace(position=(last.start if goes_back else last.place).position)
