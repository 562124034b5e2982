"""Chooses the level of a pyramid that a field reads."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence

from damacy.errors import DamacyError, InvalidArgument, NotFound
from damacy.hierarchy.array import Array
from damacy.training.fields.world.lines import AxisLine

_SCALE_ROUNDING = 1.01  # some writers give a level the ratio of two shapes, such as 2.004


def coarsest_level(
    finest: Array,
    levels: Sequence[Array],
    lines: Mapping[int, AxisLine],
    steps: Mapping[int, float],
    lacking: list[DamacyError],
) -> tuple[Array, dict[int, AxisLine]]:
    """The coarsest whose voxels are no larger than `steps`, or else than the finest's.

    `lines` and `steps` are by the array's own axes; on its other axes a level must be the same.
    `lacking` gets the errors of levels that a copy of the pyramid, or a view of it, does not have.
    """
    best, best_lines = finest, dict(lines)
    for number in range(1, len(levels)):
        if all(abs(line.step) * _SCALE_ROUNDING > steps[own] for own, line in best_lines.items()):
            break
        try:
            level = levels[number]
        except (NotFound, InvalidArgument) as error:
            lacking.append(error)
            continue
        if not (on_finest := _lines_on(level, finest)):
            continue
        others = [own for own in range(len(finest.shape)) if own not in lines]
        if any(level.shape[own] != finest.shape[own] for own in others):
            continue
        found = {own: line.after(on_finest[own]) for own, line in lines.items()}
        is_fine = all(
            abs(found[own].step) <= max(steps[own], abs(line.step)) * _SCALE_ROUNDING
            for own, line in lines.items()
        )
        if is_fine and _volume(found) > _volume(best_lines):
            best, best_lines = level, found
    return best, best_lines


def _lines_on(level: Array, finest: Array) -> list[AxisLine] | None:
    ours, theirs = level.placement, finest.placement
    if not (ours and theirs and all(ours.scale) and all(theirs.scale)):
        return None
    if (level.dtype, len(level.shape)) != (finest.dtype, len(finest.shape)):
        return None
    if ours.unknown_steps != theirs.unknown_steps:
        return None
    columns = zip(ours.translation, ours.scale, theirs.translation, theirs.scale, strict=True)
    return [AxisLine(at, size).on(AxisLine(*base)) for at, size, *base in columns]


def _volume(lines: Mapping[int, AxisLine]) -> float:
    return math.prod(abs(line.step) for line in lines.values())
