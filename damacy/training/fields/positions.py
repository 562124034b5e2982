"""Where the arrays of a source lie relative to each other, by their OME-Zarr placements."""

from __future__ import annotations

import itertools
import math
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from damacy.diagnostics.log import log
from damacy.errors import InvalidArgument
from damacy.formats.units import conversion
from damacy.hierarchy.array import Array
from damacy.training.fields.frame import Frame
from damacy.training.fields.slices import Slices
from damacy.training.fields.sources import Source

REMEDY = "if that metadata is wrong, pass array.without_placement()"

_ROUNDING = 0.02  # of a voxel: translations are often printed with few digits
_MOST_ROUNDED = 0.01  # of a scale


class Position(NamedTuple):
    """Voxel i of an axis covers `start + step * i` up to `start + step * (i + 1)`.

    Both count voxels of the array that origins count on.
    """

    start: float = 0.0
    step: float = 1.0
    is_stated: bool = False  # by a translation, so the array may well cover only a part
    rounding: float = 0.0  # what `start` lacks of its stated value, if the voxels differ in size

    @property
    def shift(self) -> int | None:
        """The start in whole voxels; None unless the array has the same grid."""
        return int(self.start) if self.step == 1 and self.start.is_integer() else None

    def covers(self, length: int, base_length: int) -> bool:
        """Whether both ends agree, but for the odd voxels that halving drops or adds."""
        stop = self.start + self.step * length
        return max(abs(self.start), abs(stop - base_length)) < max(self.step, 1) - 1e-6


# By an array's name and the frame's axis. There is no entry where the metadata does not tell.
Positions = dict[tuple[str, int], Position]


class _Axis(NamedTuple):
    """What an array's placement says of one of its axes, as it is stored."""

    array: Array
    indices: Sequence[int]  # that its view takes
    length: int
    scale: float
    translation: float
    unit: str | None
    finest_scale: float
    has_translation: bool

    @property
    def level_factor(self) -> float:
        """Some writers give a level the ratio of two shapes, such as 2.004, in place of 2."""
        ratio = self.scale / (self.finest_scale or self.scale)
        whole = round(ratio) if math.isfinite(ratio) else 0
        return whole if whole > 1 and abs(ratio / whole - 1) * self.length < 1 else ratio

    @property
    def is_at_zero(self) -> bool:
        """The first voxel of a coarse level has its centre up to half a voxel further in."""
        return abs(self.translation) < abs(self.scale) / 2


def bases_of(source: Source, frame: Frame) -> dict[int, tuple[str, int]]:
    """For each axis, the name of the array that origins count on, and its length there."""
    bases: dict[int, tuple[str, int]] = {}
    for name in frame.members:
        for axis, length in frame.lengths_of(source[name]).items():
            if axis not in bases or bases[axis][1] == 1 < length:
                bases[axis] = name, length
    return bases


def warn_of_lone_translation(
    sources: Sequence[Source], found: Sequence[Positions], frame: Frame
) -> None:
    pairs = (_lone_translation(*each, frame) for each in zip(sources, found, strict=True))
    if pair := next(filter(None, pairs), None):
        log.warning(
            "%s has a translation and %s, of the same size, has none, so they are read shifted"
            " against each other; %s",
            *(pair[0].uri, pair[1].uri, REMEDY),
        )


def _lone_translation(
    source: Source, positions: Positions, frame: Frame
) -> tuple[Array, Array] | None:
    """Two shifted arrays, if the translation of the second may have been forgotten."""
    for (name, axis), position in positions.items():
        if position.start:
            base, length = bases_of(source, frame)[axis]
            pair = source[name], source[base]
            has = [not each.placement or each.placement.has_translation for each in pair]
            if not all(has) and frame.lengths_of(source[name])[axis] == length:
                return pair if has[0] else pair[::-1]
    return None


def positions_in(source: Source, frame: Frame, slices: Slices) -> Positions:
    """Place the fields' arrays and the mask. One that stands for a whole axis has no position."""
    if len(source) < 2 or len(placed := {n: a for n, a in source.items() if a.placement}) < 2:
        return {}
    _check_transformations(list(placed.values()))
    stated = {name: _axes_of(array, frame, slices.get(name, {})) for name, array in placed.items()}
    for name, other in itertools.permutations(stated, 2):
        is_label = _is_label_of(source[name], source[other])
        stated[name] = _without_defaults(stated[name], stated[other], is_label)
    for name, other in itertools.permutations(stated, 2):
        if _is_label_of(source[name], source[other]):
            stated[name] = _with_translation(stated[name], stated[other])
    positions: Positions = {}
    for axis, (base, _) in bases_of(source, frame).items():
        on_axis = {name: axes[axis] for name, axes in stated.items() if axis in axes}
        found = _positions_on(axis, on_axis, base, source, frame)
        positions |= {(name, axis): position for name, position in found.items()}
    if any(array._view for array in placed.values()):
        return positions
    # A translation that shifts one axis is meant on all, also where it is 0 at a scale of 1.
    shifted = {name for (name, _), at in positions.items() if at.start and at.is_stated}
    return {
        (name, axis): at._replace(is_stated=True) if name in shifted and at.shift == 0 else at
        for (name, axis), at in positions.items()
    }


def _positions_on(
    axis: int, stated: dict[str, _Axis], base: str, source: Source, frame: Frame
) -> dict[str, Position]:
    lengths = {name: frame.lengths_of(source[name]).get(axis) for name in frame.members}
    placed = [name for name in frame.members if name in stated]
    if not placed or len(stated) < 2:
        return {}
    anchor = stated[next((name for name in placed if lengths[name] == lengths[base]), placed[0])]
    found = {name: _position(each, anchor) for name, each in stated.items()}
    found = {
        name: _between_views(position, stated[name], anchor, frame.label(axis))
        for name, position in found.items()
        if position.step == 1 or anchor.length != 1  # one voxel has no size to compare with
    }
    for name in (name for name in frame.members if name not in stated):
        alike = {found[n][:2]: n for n in placed if n in found and lengths[n] == lengths[name]}
        if len(alike) > 1 and lengths[name] != 1:
            first, second, *_ = (source[each].uri for each in alike.values())
            raise InvalidArgument(
                f"{first} and {second} lie in different places on {frame.label(axis)}, and"
                f" {source[name].uri} does not say which it goes with; give it the OME-Zarr"
                " scale and translation of one",
                "create",
            )
        if len(alike) == 1:
            found[name] = found[alike.popitem()[1]]
    return found if base in found else {}


def _axes_of(array: Array, frame: Frame, is_slice: Mapping[int, bool]) -> dict[int, _Axis]:
    placement = array._axes.placement
    assert placement
    finest = placement.finest_scale or placement.scale
    columns = array._subset.axes, placement.scale, placement.translation, placement.units, finest
    axes = [
        _Axis(array, a.indices, a.stored_length, scale, at, unit, size, placement.has_translation)
        for a, scale, at, unit, size in zip(*columns, strict=True)
    ]
    found = {}
    for own, (axis, each) in enumerate(zip(frame.axes_of(array), axes, strict=True)):
        has_place = is_slice.get(axis, each.length != 1 or not each.is_at_zero)
        if has_place and each.scale and own != array._channel_axis:
            found[axis] = each
    return found


def _check_transformations(arrays: Sequence[Array]) -> None:
    chains = {a.placement.unknown_steps: (a, a.placement.unknown) for a in arrays if a.placement}
    if len(chains) > 1:
        (array, unknown), (other, _), *_ = (chains[text] for text in sorted(chains, reverse=True))
        raise InvalidArgument(
            f"{array.uri} has a coordinate transformation ({unknown[0]!r:.80}) that {other.uri}"
            f" does not share, so their crops would not be aligned; resample one; {REMEDY}",
            "create",
        )


def _is_label_of(label: Array, image: Array) -> bool:
    folder, found, path = label.uri.rpartition("/labels/")
    return bool(found) and "/" in path and image.uri.rpartition("/")[0] == folder


def _without_defaults(
    axes: dict[int, _Axis], others: dict[int, _Axis], is_label: bool
) -> dict[int, _Axis]:
    """Writers must give a scale, and give 1 where they were told none. That says nothing."""

    def is_default(own: _Axis, other: _Axis) -> bool:
        lacks_unit = bool(other.unit) and not own.unit
        is_one = own.finest_scale == 1 != other.finest_scale
        return is_one and own.is_at_zero and (is_label or lacks_unit)

    return {a: own for a, own in axes.items() if not (a in others and is_default(own, others[a]))}


def has_default_scale(array: Array, axis: int, source: Source, frame: Frame) -> bool:
    """Whether the scale of a placed array says nothing, beside that of another."""
    axes = _axes_of(array, frame, {})
    return axis in axes and any(
        axis not in _without_defaults(axes, _axes_of(other, frame, {}), _is_label_of(array, other))
        for other in source.values()
        if other.placement
    )


def _with_translation(axes: dict[int, _Axis], others: dict[int, _Axis]) -> dict[int, _Axis]:
    """A label often leaves out the translation of its image, such as the position of a stage.

    It then lies on the image, unless it could also be meant as it is stated.
    """
    pairs = {axis: (own, others[axis]) for axis, own in axes.items() if axis in others}
    if all(other.is_at_zero for _, other in pairs.values()):
        return axes
    positions = [(_position(own, other), own, other) for own, other in pairs.values()]
    if not all(
        own.is_at_zero and position._replace(start=0.0).covers(own.length, other.length)
        for position, own, other in positions
    ):
        return axes
    is_possible = all(
        abs(position.start) < other.length and _whole(other.translation / other.scale).is_integer()
        for position, _, other in positions
    )
    if is_possible:
        uri, other_uri = positions[0][1].array.uri, positions[0][2].array.uri
        raise InvalidArgument(
            f"{other_uri} has a translation and its label {uri} has none, so it is unclear whether"
            " the label is shifted; give the label the same translation, or pass"
            " label.without_placement() if it lies on the image",
            "create",
        )
    return axes | {
        axis: own._replace(translation=other.translation * _factor(other, own))
        for axis, (own, other) in pairs.items()
    }


def _position(own: _Axis, anchor: _Axis) -> Position:
    factor = _factor(own, anchor)
    step = own.scale * factor / anchor.scale
    centre = (own.translation * factor - anchor.translation) / anchor.scale
    if not math.isfinite(step * own.length + centre):
        return Position(math.inf)
    if _is_same_size(own, anchor, factor):
        step = 1.0
    start = stated = centre + (1 - step) / 2
    # Writers disagree on whether a coarse level's first voxel has its centre moved.
    is_coarse = step != 1 or any(each.scale != each.finest_scale for each in (own, anchor))
    is_slab = own.length == 1 and step != 1
    if is_coarse and not is_slab and abs(start) < max(step, 1) / 2 - 1e-6:
        start = 0.0
    is_stated = any(
        each.length == 1
        or (each.has_translation and (each.finest_scale != 1 or not each.is_at_zero))
        for each in (own, anchor)
    )
    # A scale of 1 with no translation, on an array as long as the other, may well be a default.
    if step != 1 and own.finest_scale == 1 and own.length == anchor.length:
        is_stated = is_stated and own.has_translation
    return Position(_whole(start), step, is_stated, (stated - _whole(start)) * (step != 1))


def _is_same_size(own: _Axis, anchor: _Axis, factor: float) -> bool:
    """Whether the scales differ only by how they were written. `factor` converts the units."""
    length = max(own.length, anchor.length, 1)
    if abs(own.scale * factor / anchor.scale - 1) >= min(_MOST_ROUNDED, 1 / length):
        return False
    pairs = [(own.scale, anchor.scale)]
    if own.finest_scale and math.isclose(own.level_factor, anchor.level_factor, rel_tol=1e-6):
        pairs.append((own.finest_scale, anchor.finest_scale or anchor.scale))
    # A scale such as 0.5 is meant as it stands, unless a label was made from that very image.
    is_label = _is_label_of(own.array, anchor.array) or _is_label_of(anchor.array, own.array)

    def is_rounded(stated: float, exact: float) -> bool:
        """As 0.108 is of 0.10833."""
        may_be = own.length == anchor.length and (is_label or float(f"{stated:.2g}") != stated)
        return may_be and any(float(f"{exact:.{digits}g}") == stated for digits in range(3, 8))

    return any(
        abs(ours * factor / theirs - 1) * length < _ROUNDING
        or is_rounded(ours, theirs / factor)
        or is_rounded(theirs, ours * factor)
        for ours, theirs in pairs
    )


def _between_views(stored: Position, own: _Axis, anchor: _Axis, axis: str) -> Position:
    """Turn the position of one stored array on another into that of their views."""
    ours, theirs = own.indices, anchor.indices
    if (ours, theirs) == (range(own.length), range(anchor.length)):
        return stored
    if stored.shift == 0 and ours == theirs:
        return stored
    if not (isinstance(ours, range) and isinstance(theirs, range)):
        raise InvalidArgument(
            f"{own.array._label} and {anchor.array._label} are not the same voxels of {axis}, and"
            f" an uneven list cannot be lined up; select with slices; {REMEDY}",
            "create",
        )
    # Against a finer or a shorter array, only a translation says where a stored one lies.
    is_known = stored.is_stated or stored.covers(own.length, anchor.length)
    step = stored.step * ours.step / theirs.step
    centre = (stored.start + stored.step * (ours.start + 0.5) - theirs.start - 0.5) / theirs.step
    start = centre + (1 - step) / 2
    stated = start + stored.rounding / theirs.step
    if step == 1:
        return Position(_whole(stated), step, is_known)
    return Position(_whole(start), step, is_known, stated - _whole(start))


def _factor(own: _Axis, to: _Axis) -> float:
    if (factor := conversion(own.unit, to.unit)) is None:
        raise InvalidArgument(
            f"{own.array.uri} is measured in {own.unit!r:.40} and {to.array.uri} in"
            f" {to.unit!r:.40}, which cannot be compared; {REMEDY}",
            "create",
        )
    return factor


def _whole(voxels: float) -> float:
    is_whole = math.isfinite(voxels) and abs(voxels - round(voxels)) < _ROUNDING
    return float(round(voxels)) if is_whole else voxels
