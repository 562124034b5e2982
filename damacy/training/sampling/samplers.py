"""The samplers, as users state them. A Loader opens their sources, and then draws from them."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, field
from numbers import Real
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from damacy.agent.arguments import checked_integer, set_fields
from damacy.hierarchy.indexing import Axis
from damacy.training.fields.frame import Extents, checked_extents
from damacy.training.fields.sources import as_list
from damacy.training.fields.world.options import (
    Rotate,
    Spacing,
    Zoom,
    checked_rotate,
    checked_world,
    checked_zoom,
)
from damacy.training.sampling.foreground.options import Foreground
from damacy.training.sampling.valid import ValidFlags

MAX_COUNT = 2**53


@dataclass(frozen=True, eq=False)
class RandomCrops:
    """Samples random crops, with replacement. Each is a pure function of seed, epoch and index.

    Args:
        sources: A list of sources, or one: a URI, a result of `damacy.open`, or a dict of those
            by name, such as `{"image": ..., "label": ...}`. A lone array is named "image".
        shape: The window's extent on each axis, or a dict of some. The others are taken whole.
        n: Crops in an epoch, over all ranks.
        seed: The same on all ranks. Default: 0.
        fixed: Whether every epoch has the same crops, as for validation. Default: False.
        weights: Each source's share of the crops. Default: its share of the possible crops.
        foreground: A Foreground, or the name of a mask in each source. Crops then cover a voxel
            above 0 in it.
        foreground_share: The share of crops that are placed so. Default: 1.
        flip: Axes, each mirrored in half of the samples. Default: none.
        turn: Two axes, in whose plane a sample gets 0 to 3 quarter turns. Default: none.
        spacing: The output's voxel size by axis, like `shape`, in the units of the first source's
            metadata. Default: that of the first field's array.
        within: The name of an array in each source, inside which windows lie. Default: they lie
            where all arrays without a `pad` overlap.
        rotate: `{(axis, axis): degrees}`: for each plane the largest angle either way, or a
            `(low, high)`. Default: none.
        zoom: A `(low, high)` or one factor, above 1 to enlarge. It acts on the cropped axes of
            space, or on those of `{axes: (low, high)}`. Default: 1.
        crops_per_region: Crops whose origins share a chunk, to save decoding. Default: 1.
        mix: The run of samples over which those are spread. Default: `crops_per_region`.

    Raises:
        ValueError: An option is malformed, or there are no sources.
        TypeError: A source is of another type.
    """

    sources: Any = field(repr=False)
    shape: Extents
    n: int
    _: KW_ONLY
    seed: int = 0
    fixed: bool = False
    weights: ArrayLike | None = field(default=None, repr=False)
    foreground: Foreground | str | None = None
    foreground_share: float = 1.0
    flip: Sequence[Axis] = ()
    turn: Sequence[Axis] = ()
    spacing: Spacing | None = None
    within: str | None = None
    rotate: Rotate | None = None
    zoom: Zoom | None = None
    crops_per_region: int = 1
    mix: int | None = None

    def __post_init__(self) -> None:
        sources = as_list(self.sources)
        per_region = checked_integer("crops_per_region", self.crops_per_region, 1, MAX_COUNT)
        mix = per_region if self.mix is None else checked_integer("mix", self.mix, 1, MAX_COUNT)
        if mix % per_region:
            raise ValueError(f"mix must be a multiple of crops_per_region={per_region}, not {mix}")
        share = self.foreground_share
        if not (isinstance(share, Real) and 0 <= float(share) <= 1):
            raise ValueError(f"foreground_share must be from 0 to 1, not {share!r}")
        if not isinstance(self.foreground, Foreground | None):
            set_fields(self, foreground=Foreground(self.foreground))
        set_fields(
            self,
            sources=sources,
            shape=checked_extents("shape", self.shape, 1),
            n=checked_integer("n", self.n, 1, MAX_COUNT),
            seed=checked_integer("seed", self.seed, 0, 2**64 - 1),
            fixed=bool(self.fixed),
            weights=_weights(self.weights, len(sources)),
            flip=_axes(self.flip),
            turn=_axes(self.turn),
            crops_per_region=per_region,
            mix=mix,
            rotate=checked_rotate(self.rotate),
            zoom=checked_zoom(self.zoom),
            **checked_world(self.spacing, self.within),
        )
        if len(self.turn) not in (0, 2):
            raise ValueError(f"turn must name the two axes of a plane, not {self.turn!r}")


@dataclass(frozen=True, eq=False)
class Tiles:
    """Covers each source with tiles, in order. An axis's last tile moves back to end at the edge.

    Args:
        sources: As for `RandomCrops`.
        shape: A tile's extent on each axis, or a dict of some. The others are taken whole.
        overlap: Voxels that neighbours share: one number, or one by axis like `shape`. Default: 0.
        spacing: As for `RandomCrops`.
        within: As for `RandomCrops`.

    Raises:
        ValueError: An option is malformed, or there are no sources.
        TypeError: A source is of another type.
    """

    sources: Any = field(repr=False)
    shape: Extents
    overlap: int | Extents = 0
    _: KW_ONLY
    spacing: Spacing | None = None
    within: str | None = None

    def __post_init__(self) -> None:
        set_fields(
            self,
            sources=as_list(self.sources),
            shape=checked_extents("shape", self.shape, 1),
            overlap=_one_or_each("overlap", self.overlap, 0),
            **checked_world(self.spacing, self.within),
        )


@dataclass(frozen=True, eq=False)
class Windows:
    """Gives each origin at which a sample fits, once an epoch. No table of them is made.

    Args:
        sources: As for `RandomCrops`.
        shape: The window's extent on each axis, or a dict of some. The others are taken whole.
        stride: The step between origins, from the first that fits: one number, or one by axis
            like `shape`. Default: 1.
        valid: `{axis: flags}`, with a flag for each index of that axis, or a list of those by
            source. Origins at which a field would touch a false one are left out.
        shuffle: Whether the order is random, and another in each epoch. Default: True.
        seed: The same on all ranks. Default: 0.
        fixed: Whether every epoch has the same order. Default: False.
        spacing: As for `RandomCrops`.
        within: As for `RandomCrops`.

    Raises:
        ValueError: An option is malformed, or there are no sources.
        TypeError: A source is of another type.
    """

    sources: Any = field(repr=False)
    shape: Extents
    stride: int | Extents = 1
    _: KW_ONLY
    valid: Mapping[Axis, Any] | None = field(default=None, repr=False)
    shuffle: bool = True
    seed: int = 0
    fixed: bool = False
    spacing: Spacing | None = None
    within: str | None = None

    def __post_init__(self) -> None:
        sources = as_list(self.sources)
        if not isinstance(self.valid, Mapping | None):
            raise ValueError("valid must map axes to flags, as {'time': present}")
        given = (self.valid or {}).items()
        set_fields(
            self,
            sources=sources,
            shape=checked_extents("shape", self.shape, 1),
            stride=_one_or_each("stride", self.stride, 1),
            valid={axis: _flags_by_source(axis, flags, len(sources)) for axis, flags in given},
            shuffle=bool(self.shuffle),
            seed=checked_integer("seed", self.seed, 0, 2**64 - 1),
            fixed=bool(self.fixed),
            **checked_world(self.spacing, self.within),
        )


Sampler = RandomCrops | Tiles | Windows


def _one_or_each(option: str, value: Any, least: int) -> int | Extents:
    if isinstance(value, Iterable):
        return checked_extents(option, value, least)
    return checked_integer(option, value, least, MAX_COUNT)


def _flags_by_source(axis: Axis, value: Any, count: int) -> list[ValidFlags]:
    def checked(given: Any) -> ValidFlags:
        flags = np.asarray(given)
        if flags.ndim != 1 or not (flags.dtype.kind in "biu" and np.isin(flags, [0, 1]).all()):
            raise ValueError(
                f"valid[{axis!r}] must have True or False for each index of the axis, or a list of"
                f" those for each source; not {given!r:.200}"
            )
        return ValidFlags.of(flags.astype(bool), given)

    is_list = isinstance(value, Sequence) and any(np.ndim(each) for each in value[:1])
    if not (is_list or np.ndim(value) == 2):
        return [checked(value)] * count
    if len(value) != count:
        raise ValueError(f"valid[{axis!r}] has flags for {len(value)} sources, not {count}")
    return [checked(each) for each in value]


def _axes(value: Any) -> tuple[Axis, ...]:
    return tuple(value) if isinstance(value, Iterable) and not isinstance(value, str) else (value,)


def _weights(value: Any, count: int) -> Any:
    if value is None:
        return None
    try:
        weights = np.asarray(value, np.float64).copy()
    except (TypeError, ValueError):
        weights = np.empty(0)
    if weights.shape != (count,) or not ((weights >= 0).all() and 0 < weights.sum() < np.inf):
        raise ValueError(
            f"weights must hold a number for each of the {count} sources, none negative and not"
            f" all 0; not {value!r:.200}"
        )
    return weights
