"""Chooses what a preview shows of each field: a plane of a few channels, or some curves."""

from __future__ import annotations

import re
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from damacy.training.fields.drawn import Drawn
from damacy.training.fields.layout import BatchLayout, Output

Values = NDArray[Any]

MOST_CHANNELS = 3  # of a field
_MOST_COLOURS = 4  # red, green, blue and alpha. An axis this short is no side of a picture.
_LABEL_NAME = re.compile("label|mask|seg", re.IGNORECASE)
_PLANE_NAMES = {"y", "x", "lat", "lon", "latitude", "longitude"}


class Panel(NamedTuple):
    """A row of the preview."""

    title: str
    values: list[
        Values
    ]  # by sample: a plane, one with colours last, curves as columns, or a number
    is_plane: bool
    labels: list[Values] | None = None  # laid over the planes; alone, `values` is empty


class Shown(NamedTuple):
    panels: list[Panel]
    captions: list[str]  # by sample


class _FieldAxes(NamedTuple):
    """How a field is shown. These count the axes of its output."""

    output: Output
    kept: list[int]  # of a plane and its colours, or of curves
    is_plane: bool
    channel: int | None  # whose entries get a panel each
    is_label: bool = False

    @property
    def sliced(self) -> list[int]:
        others = set(range(len(self.output.shape))) - {*self.kept, self.channel}
        return sorted(axis for axis in others if self.output.shape[axis] > 1)

    @property
    def plane(self) -> list[tuple[int, int]]:
        """The frame's axes that it is shown along, and their extents."""
        return [(self.output.axes[axis], self.output.shape[axis]) for axis in self.kept[:2]]


def choose_panels(
    layout: BatchLayout, drawn: Drawn, samples: Sequence[Mapping[str, Values]]
) -> Shown:
    fields = _with_labels_marked(layout, [_axes_of(layout, f) for f in layout.outputs], samples)
    slices = [_slices(fields, sample) for sample in samples]
    panels: list[Panel] = []
    grounds: list[tuple[_FieldAxes, Panel]] = []  # what labels may be laid over
    for field in sorted(fields, key=lambda each: each.is_label):
        for channel, title in enumerate(_titles(layout, field, int(drawn.source[0]))):
            pairs = zip(samples, slices, strict=True)
            values = [_cut(field, sample[field.output.name], at, channel) for sample, at in pairs]
            if not field.is_label:
                panels.append(Panel(title, values, field.is_plane))
                grounds.append((field, panels[-1]))
            elif ground := next((p for f, p in grounds if f.plane == field.plane), None):
                panels.append(Panel(f"{title} over {ground.title}", ground.values, True, values))
            else:
                panels.append(Panel(title, [], True, values))
    return Shown(panels, [_caption(layout, drawn, row, at) for row, at in enumerate(slices)])


def plane_among(lengths: Sequence[int], names: Sequence[str], channel: int | None) -> list[int]:
    """The two axes of a picture, if there are two; then that of its colours, if it has one."""
    long = [axis for axis, length in enumerate(lengths) if length > 1 and axis != channel]
    plane = [axis for axis in long if names and names[axis].lower() in _PLANE_NAMES]
    if len(plane) != 2:
        plane = [axis for axis in long if lengths[axis] > _MOST_COLOURS][-2:]
    last = len(lengths) - 1
    if len(plane) < 2:
        return []
    return plane + [last] * (last not in plane and 3 <= lengths[last] <= _MOST_COLOURS)


def _axes_of(layout: BatchLayout, output: Output) -> _FieldAxes:
    frame, shape = layout.frame, output.shape
    names = [frame.names[axis] if frame.names and axis >= 0 else "" for axis in output.axes]
    if plane := plane_among(shape, names, output.channel):
        channel = None if output.channel in plane else output.channel
        return _FieldAxes(output, plane, True, channel)
    longest_first = sorted(range(len(shape)), key=lambda axis: -shape[axis])
    return _FieldAxes(output, [a for a in longest_first[:2] if shape[a] > 1], False, None)


def _with_labels_marked(
    layout: BatchLayout, fields: list[_FieldAxes], samples: Sequence[Mapping[str, Values]]
) -> list[_FieldAxes]:
    """Labels are whole numbers that are named so, or integers far patchier than another field."""
    planes = [field for field in fields if field.is_plane and len(field.kept) == 2]
    changes, labels = {}, set()
    for field in planes:
        steps = (np.diff(each[field.output.name], axis=field.kept[1]) != 0 for each in samples)
        changes[field.output.name] = np.mean([each.mean() for each in steps])
    for name, own in changes.items():
        uri = next(use.array.uri for use in layout.kind_of(0).uses if use.picker.name == name)
        values = [sample[name] for sample in samples]
        is_patchy = values[0].dtype.kind in "biu" and own < min(0.2, max(changes.values()) / 2)
        is_named = _LABEL_NAME.search(name) or "/labels/" in uri
        if is_patchy or (is_named and all((each.round() == each).all() for each in values)):
            labels.add(name)
    return [field._replace(is_label=field.output.name in labels) for field in fields]


def _slices(
    fields: Sequence[_FieldAxes], sample: Mapping[str, Values]
) -> dict[tuple[int, int], int]:
    """Where fields are cut, by the frame's axis and its extent: where most is labelled."""
    slices: dict[tuple[int, int], int] = {}
    for field in sorted(fields, key=lambda each: not each.is_label):
        output, sliced = field.output, field.sliced
        places = [output.shape[axis] // 2 for axis in sliced]
        if field.is_label and sliced:
            others = tuple(axis for axis in range(len(output.shape)) if axis not in sliced)
            if (counts := (sample[output.name] > 0).sum(axis=others)).any():
                places = [int(each) for each in np.unravel_index(counts.argmax(), counts.shape)]
        for axis, place in zip(sliced, places, strict=True):
            slices.setdefault((output.axes[axis], output.shape[axis]), place)
    return slices


def _cut(
    field: _FieldAxes, values: Values, slices: Mapping[tuple[int, int], int], channel: int
) -> Values:
    index: list[int | slice] = [0] * values.ndim
    for axis in field.sliced:
        index[axis] = slices[field.output.axes[axis], values.shape[axis]]
    for axis in field.kept:
        index[axis] = slice(None)
    if field.channel is not None:
        index[field.channel] = channel
    cut = np.transpose(values[tuple(index)], [sorted(field.kept).index(a) for a in field.kept])
    return cut if field.is_label and cut.dtype.kind in "biu" else cut.astype(np.float64)


def _titles(layout: BatchLayout, field: _FieldAxes, source: int) -> list[str]:
    """One for each channel that is shown."""
    output = field.output
    if field.channel is None:
        return [output.name]
    axis, count, names = output.axes[field.channel], output.shape[field.channel], []
    uses = [use for use in layout.kind_of(source).uses if use.picker.name == output.name]
    for use in uses:
        pick = use.picks.get(axis)
        is_named = axis == use.channel_axis and not (use.follows(axis) and layout.window[axis])
        known = dict(enumerate(use.array.channels or ())) if is_named else {}
        for place, index in enumerate(pick.indices[:MOST_CHANNELS] if pick else [0]):
            name = known.get(index) or (str(place) if pick and count > 1 else "")
            names.append(f"{use.name} {name}".strip() if len(uses) > 1 else name)
    return [f"{output.name}: {name}" if name else output.name for name in names[:MOST_CHANNELS]]


def _caption(
    layout: BatchLayout, drawn: Drawn, row: int, slices: Mapping[tuple[int, int], int]
) -> str:
    names = layout.frame.names or [f"axis {axis}" for axis in range(layout.frame.rank)]
    origin = drawn.origin[row].tolist()
    moving = [f"{name}={at}" for name, at, n in zip(names, origin, layout.window, strict=True) if n]
    where = " ".join(moving) if layout.frame.names else str(tuple(origin))
    notes = [f"slice {place} of {names[axis]}" for (axis, _), place in slices.items() if axis >= 0]
    if flipped := [name for name, is_so in zip(names, drawn.flips[row], strict=True) if is_so]:
        notes.append(f"flipped {', '.join(flipped)}")
    if drawn.turns[row]:
        notes.append(f"turned {90 * drawn.turns[row]}°")
    return "\n".join(filter(None, [f"source {drawn.source[row]}", where, "; ".join(notes)]))
