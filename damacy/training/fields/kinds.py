"""Sources that are alike: what each field picks of their arrays, and where samples may lie."""

from __future__ import annotations

from collections.abc import Hashable, Iterable, Sequence

from damacy.training.fields.alignment import align_axis
from damacy.training.fields.frame import Frame
from damacy.training.fields.positions import Positions, bases_of
from damacy.training.fields.selection import Pick, Picker, Use
from damacy.training.fields.sources import Source


class SourceKind:
    """Holds the picks of all sources with the same shapes, types, axes and positions."""

    def __init__(
        self, source: Source, positions: Positions, pickers: Iterable[Picker], frame: Frame
    ) -> None:
        self.source, self._positions, self._frame = source, positions, frame
        self._bases = bases_of(source, frame)
        self.lengths = {axis: length for axis, (_, length) in self._bases.items()}
        self.uses = [self._use(picker, name) for picker in pickers for name in picker.arrays]

    @staticmethod
    def key(source: Source, positions: Positions, frame: Frame) -> Hashable:
        arrays = [source[name] for name in frame.members]
        places = [each for each in positions.items() if each[0][0] in frame.members]
        return *((a.shape, a.dtype, a.dims, a.channels, a._channel_axis) for a in arrays), *places

    def align(self, window: Sequence[int | None]) -> list[int | None]:
        """Make the picks count from one origin, and give the window that they then have."""
        aligned = list(window)
        for axis, (name, length) in self._bases.items():
            base = self.source[name], length
            aligned[axis] = align_axis(
                self.uses, self._frame, axis, window[axis], base, self._positions
            )
        return aligned

    def _use(self, picker: Picker, name: str) -> Use:
        array, picks = self.source[name], {}
        for own, axis in enumerate(self._frame.axes_of(array)):
            if not (self._frame.shares(array, own) or axis in picker.select):
                picks[axis] = Pick(range(array.shape[own]), array.shape[own])
                continue
            broadcasts = self.lengths[axis] > 1 and (name, axis) not in self._positions
            picks[axis] = picker.pick(array, own, axis, broadcasts)
        return Use(picker, name, array, picks)


def free_axes(kinds: Sequence[SourceKind], frame: Frame, window: Sequence[int | None]) -> list[int]:
    """The axes that `shape` leaves out, but of which the fields take only a few offsets.

    An origin that stayed at 0 there would leave nearly all of the data out.
    """
    free = []
    for axis in (axis for axis, extent in enumerate(window) if extent is None):
        for kind in kinds:
            uses = [use for use in kind.uses if use.follows(axis)]
            if not uses or any(use.picks[axis].spans or use.channel_axis == axis for use in uses):
                continue
            if not frame.is_time_or_space(axis):
                raise uses[0].picker.refusal(
                    f"has offsets on {frame.label(axis)}, which `shape` leaves out; give that axis"
                    " an extent in `shape` if samples move along it, or else use select"
                )
            free.append(axis)
            break
    return free
