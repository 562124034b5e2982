"""Turns drawn samples into crops of the boxes around them, and the table that resamples those."""

from __future__ import annotations

from collections.abc import Hashable, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from damacy.agent.arrays import Ints, Ints2
from damacy.dtype import ITEMSIZES, Dtype
from damacy.plan.request import BatchRequest
from damacy.plan.resampling import PLACE_BITS, RESAMPLING, table_bytes
from damacy.training.fields.drawn import Drawn
from damacy.training.fields.expand import SIDE, Tables
from damacy.training.fields.layout import BatchLayout
from damacy.training.fields.world.warps import Warps
from damacy.training.resampling.cells import RotatedBoxes, runs, touched_cells
from damacy.training.resampling.checks import check_markers_are_decoded
from damacy.training.resampling.parts import (
    BOX_ALIGNMENT,
    PART_AXES,
    Part,
    PartAxis,
    parts_of,
    table_of,
)

_ITEMSIZES = np.array([ITEMSIZES[dtype] for dtype in Dtype])
_ROUNDING = 1e-6  # of a voxel; more than the devices round away


class Resampler:
    """Makes the requests of a layout whose samples are resampled on the axes `resampled`."""

    def __init__(self, layout: BatchLayout, resampled: Sequence[int], warps: Warps) -> None:
        parts: list[Part] = []
        known: dict[Hashable, tuple[int, int]] = {}
        mixed: dict[Hashable, set[tuple[int, int]]] = {}  # fields and their arrays, by number
        spans = []
        for source, grid in enumerate(layout.grids):
            stored = [grid.stored[name]._subset.axes for name in layout.frame.members]
            cells = [(len(axis.indices), *axis.cells()) for axes in stored for axis in axes]
            key = layout.kind_of(source), *grid.lines.items(), *grid.sizes.items(), *cells
            if key not in known:
                found = list(parts_of(layout, source, resampled, warps))
                known[key] = len(parts), len(found)
                mixed[key] = {(p.box["field"], p.box["member"]) for p in found if p.is_linear}
                parts += found
            for field, member in sorted(mixed[key]):
                picker = layout.pickers[layout.outputs[field].name]
                check_markers_are_decoded(picker, grid.stored[layout.frame.members[member]])
            spans.append(known[key])
        self._parts = table_of(parts)
        self._firsts, self._counts = np.array(spans).T
        self._resampled = np.isin(np.arange(layout.frame.rank), resampled)
        most_bytes = self._parts.most_bytes
        self._sample_bytes = max(int(most_bytes[at:][:n].sum()) for at, n in known.values())

    def box_bytes(self, batch_size: int) -> int:
        """The most scratch that a batch takes."""
        return table_bytes(batch_size * int(self._counts.max())) + batch_size * self._sample_bytes

    def request(self, layout: BatchLayout, drawn: Drawn) -> BatchRequest:
        sample, within = runs(self._counts[drawn.source])
        source = drawn.source[sample]
        rows = self._firsts[source] + within
        parts = Part(*(column[rows] for column in self._parts))
        axes = _columns(parts.axes)
        boxes, start, matrix = _placed(parts, axes, layout.transforms.to_grid(drawn), sample)
        low, high = _bounds(boxes, axes)

        sizes = high - low + 1
        itemsize = _ITEMSIZES[parts.box["dtype"]]
        nbytes = -(-sizes.prod(axis=1) * itemsize // BOX_ALIGNMENT) * BOX_ALIGNMENT
        addresses = table_bytes(len(rows)) + nbytes.cumsum() - nbytes
        used = int(addresses[-1] + nbytes[-1])
        assert used <= self.box_bytes(len(drawn.source))
        strides = np.column_stack([sizes[:, 1] * sizes[:, 2], sizes[:, 2], np.ones_like(rows)])
        strides *= itemsize[:, None]

        sides = parts.sides.view(SIDE)[:, :, 0]
        target, target_strides = self._targets(layout, parts, sides, axes, drawn, sample)
        fixed = np.rint(np.column_stack([start - low, matrix.reshape(-1, 9)]) * 2.0**PLACE_BITS)
        kinds = parts.box["dtype"], parts.dtype, parts.is_linear, parts.substitute
        shapes = sizes, axes.voxels, target_strides, fixed.astype(np.int64)
        table = np.column_stack([addresses, target, *kinds, *shapes]).view(RESAMPLING)[:, 0]

        sides["first"] += sides["follows"] * drawn.origin[sample[:, None], sides["axis"]]
        sides["follows"] = sides["position"] = sides["stride"] = 0
        owner, first, last = touched_cells(boxes, low, high, axes.length, axes.cell, axes.phase)
        pieces, at = parts.sides[owner].view(SIDE)[:, :, 0], np.arange(len(owner))[:, None]
        side, is_resampled = axes.side[owner], axes.is_resampled[owner]
        for column, values in ("first", first), ("step", 1):
            pieces[column][at, side] = np.where(is_resampled, values, pieces[column][at, side])
        pieces["voxels"][at, side] = last - first + 1
        pieces["position"][at, side] = first - low[owner]
        pieces["stride"][at, side] = strides[owner]
        parts.box["target"] = addresses
        tables = _as_one_sample(layout.tables, parts, source, owner, pieces[:, :-1])
        whole = Drawn.unmoved(np.zeros(1, np.int64), np.zeros(1, np.int64), drawn.origin[:1])
        request = layout.expanded(tables, whole)
        return replace(request, shape=drawn.source.shape, nbytes=used, resampling=table)

    def _targets(
        self, layout: BatchLayout, parts: Part, sides: Any, axes: Any, drawn: Drawn, sample: Ints
    ) -> tuple[Ints, Ints2]:
        """Where each part's first voxel goes, and its strides there."""
        tables, field = layout.tables, parts.box["field"]
        # On a resampled axis, the transform does the flip.
        is_mirrored = drawn.mirrored[sample, None] >> sides["axis"] & 1
        is_mirrored &= ~self._resampled[sides["axis"]]
        position = np.where(is_mirrored, sides["extent"] - 1 - sides["position"], sides["position"])
        target = tables.field_start[field] + sample * tables.sample_bytes[field]
        target += parts.box["target"] + (position * sides["stride"]).sum(axis=1)
        return target, np.take_along_axis(sides["stride"] * (1 - 2 * is_mirrored), axes.side, 1)


def _columns(table: Any) -> Any:
    """A PartAxis of arrays, by part and axis."""
    columns = np.moveaxis(table, 2, 0)
    whole = PartAxis(*columns.astype(np.int64))
    real = PartAxis(*columns)
    return whole._replace(
        is_resampled=whole.is_resampled != 0, offset=real.offset, scale=real.scale
    )


def _placed(parts: Part, axes: Any, to_grid: Any, sample: Ints) -> tuple[RotatedBoxes, Any, Any]:
    """Each part in its array's indices; also the place of its first voxel, and its steps."""
    is_moved = axes.is_resampled[:, :, None] & axes.is_resampled[:, None, :]
    linear = to_grid[sample[:, None, None], axes.axis[:, :, None], axes.axis[:, None, :]]
    linear = np.where(is_moved, linear, np.eye(PART_AXES)) * axes.scale[:, :, None]
    shift = axes.is_resampled * to_grid[sample[:, None], axes.axis, -1]
    start = axes.offset + axes.scale * shift + np.einsum("nij,nj->ni", linear, axes.first)
    start += 0.5 * ~parts.is_linear[:, None]  # so that the floor is the nearest voxel
    half = axes.step * (axes.voxels - 1) / 2
    centre = start + np.einsum("nij,nj->ni", linear, half)
    boxes = RotatedBoxes(centre, linear, np.abs(half), parts.is_linear)
    return boxes, start, linear * axes.step[:, None, :]


def _bounds(boxes: RotatedBoxes, axes: Any) -> tuple[Ints2, Ints2]:
    """The first and last voxel that each needs."""
    reach = np.einsum("nij,nj->ni", np.abs(boxes.matrix), boxes.half)
    low, end = np.floor(boxes.centre - reach + _ROUNDING), boxes.centre + reach
    high = np.where(boxes.is_linear[:, None], np.ceil(end - _ROUNDING), np.floor(end + _ROUNDING))
    ends = np.array([low, high], np.int64)
    # The outer half of an array's last voxel has that voxel's value.
    is_bounded = axes.is_padded == 0
    ends += is_bounded & (ends == -1)
    ends -= is_bounded & (ends == axes.length)
    return ends[0], ends[1]


def _as_one_sample(tables: Tables, parts: Part, source: Ints, owner: Ints, sides: Any) -> Tables:
    """Tables in which all pieces are the boxes of one source, and lie where their targets say."""
    used, number = np.unique(source, return_inverse=True)
    boxes = parts.box
    boxes["column"] += number * tables.mean.shape[1]
    boxes["member"] += number * tables.array_of.shape[1]
    by_source = "array_of", "mean", "std", "low", "high"
    zeros = np.zeros_like(tables.field_start)
    return tables._replace(
        boxes=boxes[owner],
        sides=np.ascontiguousarray(sides).reshape(-1),
        missing=parts.missing[owner],
        box_range=np.array([[0, len(owner)]]),
        field_start=zeros,
        sample_bytes=zeros,
        **{name: getattr(tables, name)[used].reshape(1, -1) for name in by_source},
    )
