"""Fits a field's `mean`, `std` and `clip` to the sources and their channels."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from damacy.errors import InvalidArgument
from damacy.training.fields.bounds import OriginBounds
from damacy.training.fields.field import statistic_tables
from damacy.training.fields.frame import Frame
from damacy.training.fields.recipe import FieldRecipe, StatisticsColumns
from damacy.training.fields.selection import Picker


class Statistics(NamedTuple):
    values: Any  # the mean, the std and the two ends of `clip`, each by source and column
    columns: StatisticsColumns
    fixed_axis: int | None  # on which all the given samples of a source must start alike


def statistics_of(
    picker: Picker,
    recipes: Sequence[FieldRecipe],
    frame: Frame,
    bounds: OriginBounds,
    origins_are_given: bool,
) -> Statistics:
    """Fit a field's statistics. `recipes` has its recipe for each kind of source."""
    tables = statistic_tables(picker.field)
    count, width = len(bounds.low), max(table.shape[1] for table in tables.values())
    axis = recipes[0].moving_channel_axis
    moves = axis is not None and (bounds.wraps | (bounds.high > bounds.low))[:, axis].any()
    # Neighbouring slices or frames may stand in for channels; those go by their place.
    is_stack = axis is not None and frame.is_time_or_space(axis)
    stored = sorted({recipe.stored_channels for recipe in recipes})
    by_place = not moves or is_stack or origins_are_given
    columns, channels = StatisticsColumns.BY_PLACE, [recipes[0].channels]
    if width == 1:
        columns = StatisticsColumns.FOR_ALL
    elif not by_place or (stored == [width] and (moves or channels != [width])):
        columns, channels = StatisticsColumns.BY_CHANNEL, stored
    for option, table in tables.items():
        rows, values = table.shape
        if rows not in (1, count) or not (values == 1 or channels == [values]):
            among = f", of which a sample takes {recipes[0].channels}" * (not by_place)
            raise InvalidArgument(
                f"{option} of the field {picker.name!r} has {rows} rows of {values}, for {count}"
                f" sources and {' or '.join(map(str, channels))} channels{among}; give a value for"
                " each channel (see channel_axis), a row for each source, or both",
                "create",
            )
    filled = np.array([np.broadcast_to(table, (count, width)) for table in tables.values()])
    is_fixed = columns is StatisticsColumns.BY_PLACE and origins_are_given and not is_stack
    return Statistics(filled, columns, axis if is_fixed else None)
