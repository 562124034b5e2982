"""The rotations and zooms that a sampler may draw, as matrices on a source's grid."""

from __future__ import annotations

import itertools
import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from damacy.errors import InvalidArgument
from damacy.training.fields.drawn import Floats
from damacy.training.fields.field import Field
from damacy.training.fields.frame import Frame
from damacy.training.fields.sources import Source
from damacy.training.fields.world.options import Range

_MOST_COLOURS = 4  # an unnamed axis this short that is taken whole is no axis of space
_ANGLES_TRIED = {1: 1440, 2: 180, 3: 48}  # in each of so many planes, for the farthest reach


class Warps:
    """`rotate` and `zoom` are as their checks return them. It is false if there is neither."""

    def __init__(
        self,
        rotate: Any,
        zoom: Any,
        sources: Sequence[Source],
        fields: Mapping[str, Field],
        frame: Frame,
        window: Sequence[int | None],
    ) -> None:
        self._rank = frame.rank
        self.planes = [(frame.axis(a, "rotate"), frame.axis(b, "rotate")) for a, b in rotate]
        if any(a == b for a, b in self.planes):
            raise InvalidArgument(f"rotate names one axis twice: {list(rotate)}", "create")
        self._angles: list[Range] = list(rotate.values())
        self._rotated = sorted({axis for plane in self.planes for axis in plane})
        self._zoomed: list[int] = []
        self._zoom: Range = zoom or (1.0, 1.0)
        if isinstance(zoom, Mapping):
            ((axes, self._zoom),) = zoom.items()
            self._zoomed = sorted({frame.axis(axis, "zoom") for axis in axes})
        elif zoom:
            self._zoomed = _axes_of_space(sources, fields, frame, window, self._rotated)
        self.axes = sorted({*self._rotated, *self._zoomed})
        self.settings = self.planes, self._angles, self._zoomed, self._zoom
        self._reaches: dict[tuple[float, ...], Floats] = {}
        self._magnitudes: Floats | None = None

    def __bool__(self) -> bool:
        return bool(self.axes)

    @property
    def fractions(self) -> int:
        """The random numbers that a sample takes."""
        return 1 + len(self.planes)

    def matrices(self, fractions: Floats, sizes: Floats) -> Floats:
        """From steps in the window to steps on the grid, whose voxels have these `sizes`."""
        low, high = self._zoom
        matrices = self._rotations(fractions[:, 1:], range(self._rank))
        matrices[:, :, self._zoomed] /= (low * (high / low) ** fractions[:, 0])[:, None, None]
        return matrices * (sizes[:, None, :] / sizes[:, :, None])

    def farthest(self, half: Floats, sizes: Floats) -> Floats:
        """A bound on how far a box that reaches `half` from its centre may reach, on each axis."""
        key = *half.tolist(), *sizes.tolist()
        if key not in self._reaches:
            reach, rotated = half.copy(), self._rotated
            reach[self._zoomed] /= self._zoom[0]
            if rotated:
                in_world = self._tried_magnitudes() @ (reach * sizes)[rotated]
                reach[rotated] = in_world.max(axis=0) / sizes[rotated]
            self._reaches[key] = reach
        return self._reaches[key]

    def _tried_magnitudes(self) -> Floats:
        """Of the entries of many rotations, widened by what the angles between them could add."""
        if self._magnitudes is None:
            count = _ANGLES_TRIED[len(self.planes)]
            steps = [min(high - low, 360) / count for low, high in self._angles]
            columns = [
                np.arange(count + 1) * step / (high - low) if step else [0.0]
                for step, (low, high) in zip(steps, self._angles, strict=True)
            ]
            rotations = self._rotations(np.array(list(itertools.product(*columns))), self._rotated)
            shortfall = math.prod(math.cos(math.radians(step / 2)) for step in steps)
            self._magnitudes = np.abs(rotations) / shortfall
        return self._magnitudes

    def _rotations(self, fractions: Floats, axes: Sequence[int]) -> Floats:
        """A positive angle turns a sample as `np.rot90` does."""
        unit = np.tile(np.eye(len(axes)), (len(fractions), 1, 1))
        product = unit
        for plane, (low, high), column in zip(self.planes, self._angles, fractions.T, strict=True):
            angle, one = np.radians(low + (high - low) * column), unit.copy()
            a, b = map(axes.index, plane)
            one[:, a, a] = one[:, b, b] = np.cos(angle).round(15)  # so that right angles are exact
            one[:, a, b] = np.sin(angle).round(15)
            one[:, b, a] = -one[:, a, b]
            product = product @ one
        return product


def _axes_of_space(
    sources: Sequence[Source],
    fields: Mapping[str, Field],
    frame: Frame,
    window: Sequence[int | None],
    rotated: Sequence[int],
) -> list[int]:
    """Those that a plain `zoom` acts on: all that are cropped, but for time and channels."""
    axes = [a for a, extent in enumerate(window) if (extent or 0) > 1 or a in rotated]
    if not any(map(frame.is_space, range(frame.rank))):
        channels = {
            frame.axis(each.channel_axis, "channel_axis")
            for each in fields.values()
            if each.channel_axis is not None
        }
        arrays = [source[name] for source in sources for name in frame.members]
        channels |= {
            frame.axes_of(a)[a._channel_axis] for a in arrays if a._channel_axis is not None
        }
        lengths = [frame.lengths_of(source[frame.members[0]]) for source in sources]
        whole = {a for a in axes if all(each.get(a) == window[a] for each in lengths)}
        whole -= set(rotated)
        channels |= {a for a in whole if (window[a] or 0) <= _MOST_COLOURS}
        axes = [a for a in axes if a not in channels and not frame.is_time_or_space(a)]
        is_clear = len(axes) <= 3 and len(whole & set(axes)) in (0, len(axes))
    else:
        axes, is_clear = [a for a in axes if frame.is_space(a) or a in rotated], True
    if not (axes and is_clear):
        raise InvalidArgument(
            f"it is not clear which axes of {frame.reference.uri} are to be zoomed; name them, as"
            " zoom={(-2, -1): (0.7, 1.4)}",
            "create",
        )
    return axes
