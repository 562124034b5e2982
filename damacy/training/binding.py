"""Opens a sampler's sources, and fits the fields to them."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from damacy.errors import InvalidArgument
from damacy.hierarchy.array import StorageOptions, is_packed
from damacy.plugins.disk.results import KeptResults
from damacy.sample import Sample
from damacy.store.locations import lasting_uri, snapshots_of
from damacy.training.fields.field import Field, arrays_of
from damacy.training.fields.frame import Frame
from damacy.training.fields.layout import BatchLayout
from damacy.training.fields.recipe import FlipsAndTurns
from damacy.training.fields.sources import as_list, open_sources, storage_options_of
from damacy.training.fields.world.grid import GridOptions, lay_grids, stored_grids
from damacy.training.fields.world.warps import Warps
from damacy.training.resampling.checks import resampled_axes
from damacy.training.resampling.resampler import Resampler
from damacy.training.sampling.draws import Draws, RandomDraws
from damacy.training.sampling.foreground.kept import MaskStorage
from damacy.training.sampling.foreground.masks import Mask
from damacy.training.sampling.foreground.options import Foreground
from damacy.training.sampling.foreground.parts import MaskPart, part_of
from damacy.training.sampling.foreground.points import Points, points_on
from damacy.training.sampling.grids import TileDraws, WindowDraws
from damacy.training.sampling.listed import ListedDraws
from damacy.training.sampling.samplers import RandomCrops, Sampler, Tiles, Windows
from damacy.training.sampling.warped import WarpedDraws
from damacy.training.state import SamplerIdentity, digest


class Binding(NamedTuple):
    layout: BatchLayout
    draws: Draws
    identity: SamplerIdentity
    storage_options: StorageOptions


def bind(
    sampler: Sampler | Iterable[Sample],
    given_sources: Any,
    fields: Mapping[str, Field] | None,
    batch_size: int,
    options: StorageOptions,
    results: KeptResults | None = None,
) -> Binding:
    stated: Sampler | ListedDraws
    if isinstance(sampler, Sampler):
        if given_sources is not None:
            raise TypeError("sources= is for an iterable of Sample; this sampler has its own")
        stated, listed = sampler, sampler.sources
    else:
        stated = ListedDraws(sampler)
        listed = stated.own_sources() if given_sources is None else as_list(given_sources)
    foreground = stated.foreground if isinstance(stated, RandomCrops) else None
    mask = foreground.array if isinstance(foreground, Foreground) else None

    names = None
    if fields is not None:
        if not (isinstance(fields, Mapping) and fields and _are_fields(fields)):
            raise TypeError(f"fields must be a dict of Field by name, not {fields!r:.200}")
        names = _arrays_in(fields)
    within = stated.within if isinstance(stated, Sampler) else None
    masks = [name for name in (mask, within) if name is not None]
    sources, levels = open_sources(listed, names, masks, options)
    fields = dict(fields or {name: Field() for name in sources[0]})
    options = storage_options_of(sources, options)
    parts = []
    if isinstance(foreground, Foreground):
        parts = [part_of(source, foreground, _arrays_in(fields)) for source in sources]
        sources = [s | {foreground.array: p.placed} for s, p in zip(sources, parts, strict=True)]

    frame = Frame(sources, _arrays_in(fields))
    window = frame.per_axis(stated.shape, "shape")
    moves, is_listed = _moves(stated, frame), isinstance(stated, ListedDraws)
    rotate, zoom = (stated.rotate, stated.zoom) if isinstance(stated, RandomCrops) else ({}, None)
    warps = Warps(rotate, zoom, sources, fields, frame, window)
    if isinstance(stated, ListedDraws):
        grids = stored_grids(sources, fields, frame, window)
    else:
        sizes = enumerate(frame.per_axis(stated.spacing or {}, "spacing"))
        spacing = {axis: size for axis, size in sizes if size}
        asked = GridOptions(spacing, within, mask, warps.planes, warps.axes, moves.turn)
        grids = lay_grids(sources, levels, fields, frame, window, asked)
    layout = BatchLayout(grids, fields, frame, window, moves, batch_size, is_listed)
    if resampled := resampled_axes(layout, warps):
        layout.resampler = Resampler(layout, resampled, warps)
    if not is_listed:
        _check_samples_fit(layout)
    draws: Draws
    if isinstance(stated, ListedDraws):
        draws = stated
        stated.bind(layout)
    elif isinstance(stated, Tiles):
        draws = TileDraws(stated, layout)
    elif isinstance(stated, Windows):
        draws = WindowDraws(stated, layout)
    else:
        points = _foreground_points(stated, layout, parts, MaskStorage(options, results))
        if warps:
            draws = WarpedDraws(stated, layout, points, warps)
        else:
            draws = RandomDraws(stated, layout, points)
    placed = [(number, grid.settings) for number, grid in enumerate(grids) if grid.settings]
    sampling = digest((draws.settings, window, *layout.bounds, *layout.subsets, *placed))
    uris = [sorted(array.uri for array in source.values()) for source in sources]
    locations = digest([list(map(lasting_uri, each)) for each in uris])
    snapshots = snapshots_of(uri for each in uris for uri in each)
    is_mask_packed = mask is not None and any(is_packed(source[mask]) for source in sources)
    has_moved = bool(layout.starts or layout.free_axes or is_mask_packed)
    edges = digest(draws.edges) if draws.edges else None
    identity = SamplerIdentity(sampling, locations, has_moved, snapshots, edges)
    return Binding(layout, draws, identity, options)


def _check_samples_fit(layout: BatchLayout) -> None:
    if len(cramped := np.argwhere(layout.bounds.high < layout.bounds.low)):
        source, axis = cramped[0]
        reference = layout.frame.members[0]
        array, stand_in = layout.grids[source].stored[reference], layout.sources[source][reference]
        resampled = f" ({stand_in.shape} in output voxels)" * (stand_in is not array)
        is_shifted = any(at.start for (_, a), at in layout.positions[source].items() if a == axis)
        where = ", where it overlaps the source's other arrays" * is_shifted
        raise InvalidArgument(
            f"no sample fits on {layout.frame.label(axis)} of {array._label}, of shape"
            f" {array.shape}{resampled}{where}; use a smaller shape or offsets, give each field a"
            f" pad, or leave that source (number {source}) out",
            "create",
        )


def _foreground_points(
    crops: RandomCrops, layout: BatchLayout, parts: Sequence[MaskPart], storage: MaskStorage
) -> Points | None:
    if not isinstance(foreground := crops.foreground, Foreground):
        return None
    masks = [Mask(layout, number, foreground.array, part) for number, part in enumerate(parts)]
    weights = None if crops.weights is None else np.asarray(crops.weights, np.float64)
    return points_on(masks, foreground, weights, storage)


def _arrays_in(fields: Mapping[str, Field]) -> list[str]:
    return [array for name, field in fields.items() for array in arrays_of(name, field)]


def _are_fields(fields: Mapping[Any, Any]) -> bool:
    return all(isinstance(name, str) and isinstance(each, Field) for name, each in fields.items())


def _moves(sampler: object, frame: Frame) -> FlipsAndTurns:
    if not isinstance(sampler, RandomCrops):
        return FlipsAndTurns()
    flip = sorted({frame.axis(key, "flip") for key in sampler.flip})
    turn = [frame.axis(key, "turn") for key in sampler.turn]
    if len(set(turn)) < len(turn):
        raise InvalidArgument(f"turn names one axis twice: {sampler.turn}", "create")
    return FlipsAndTurns(tuple(flip), tuple(turn))
