"""Puts named channels in one order, across sources and across the arrays of a source."""

from __future__ import annotations

from collections.abc import Sequence

from damacy.errors import InvalidArgument
from damacy.hierarchy.group import some_of
from damacy.training.fields.expand import Pad
from damacy.training.fields.field import Field, statistic_tables
from damacy.training.fields.selection import Use

Names = list[str | None]


def align_channels(
    kinds: Sequence[Sequence[Use]], window: Sequence[int | None], origins_are_given: bool
) -> None:
    """Reorder the picks of channels. `kinds` has the same uses for each kind of source."""
    guides: list[Use] = []  # of fields that have one array
    for column in zip(*kinds, strict=True):
        named = [use for use in column if use.array.channels and use.channel_axis is not None]
        if not named:
            continue
        guide = named[0]
        if len(_names(guide)) > 1 and not isinstance(guide.picker.field.arrays, tuple):
            guides.append(guide)
            guide = next(each for each in guides if _are_counterparts(each, named[0]))
        wanted = _picked(guide)
        for use in named:
            if _differ(_names(use), _names(guide)):
                _align(use, guide, wanted, named[0], window, origins_are_given)


def _align(
    use: Use,
    guide: Use,
    wanted: Names,
    first: Use,
    window: Sequence[int | None],
    origins_are_given: bool,
) -> None:
    """`first` is the field's array in the first source that names channels."""
    axis, names, guide_names = use.channel_axis, _names(use), _names(guide)
    assert axis is not None
    follows_another = _differ(_names(first), guide_names)  # field, and not just the first source
    pick, (rows, columns) = use.picks[axis], _statistics_shape(use.picker.field)
    is_cropped = bool(window[axis]) and (window[axis] != pick.length or pick.pad is Pad.WRAP)
    if not pick.follows or (axis in use.picker.offsets and not window[axis]):
        pairs = zip(_picked(use), wanted, strict=False)
        is_wrong = any(a and b and a != b and (a in guide_names or b in names) for a, b in pairs)
    elif is_cropped or axis in use.picker.offsets:
        # One channel at a time needs no order, and whoever lists samples picks the channels.
        needs_order = follows_another or (len(pick.indices) > 1 and not origins_are_given)
        is_wrong = (rows == 1 < columns) or (needs_order and _are_displaced(names, guide_names))
    elif _is_reordering(names, guide_names):
        # A list follows the first source. A table, or a list for this array, may follow either.
        is_wrong = columns > 1 and (rows > 1 or follows_another)
        use.picks[axis] = pick._replace(indices=[names.index(name) for name in guide_names])
    else:
        is_wrong = len(names) > 1
    if is_wrong:
        raise InvalidArgument(
            f"{use.array.uri} has the channels {some_of(use.array.channels or ())}, but"
            f" {guide.array.uri} has {some_of(guide.array.channels or ())}; give the field"
            f" {use.picker.name!r} a select of channels by name, or by index where only their"
            " names differ",
            "create",
        )


def _names(use: Use) -> Names:
    return [(name or "").strip().casefold() or None for name in use.array.channels or ()]


def _picked(use: Use) -> Names:
    assert use.channel_axis is not None
    names, indices = _names(use), use.picks[use.channel_axis].indices
    return [names[index] if 0 <= index < len(names) else None for index in indices]


def _are_counterparts(use: Use, other: Use) -> bool:
    """Two fields with the same channels, neither of which picks among them."""
    picks_some = any(
        each.channel_axis in (*each.picker.select, *each.picker.offsets) for each in (use, other)
    )
    return use is other or (_is_reordering(_names(use), _names(other)) and not picks_some)


def _differ(names: Names, others: Names) -> bool:
    return any(a and b and a != b for a, b in zip(names, others, strict=False))


def _are_displaced(names: Names, others: Names) -> bool:
    pairs, shared = zip(names, others, strict=False), set(names) & set(others)
    return any(a and b and a != b and (a in shared or b in shared) for a, b in pairs)


def _is_reordering(names: Names, others: Names) -> bool:
    return set(names) == set(others) and len(set(names)) == len(names) == len(others)


def _statistics_shape(field: Field) -> tuple[int, int]:
    """The most rows of a mean, std or clip by channel, and their columns."""
    shapes = [table.shape for table in statistic_tables(field).values()]
    rows, columns = max((shape for shape in shapes if shape[1] > 1), default=(1, 1))
    return rows, columns
