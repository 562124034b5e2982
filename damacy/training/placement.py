"""Where an array's voxels lie, from a chain of OME-Zarr's coordinate transformations."""

from __future__ import annotations

import json
import sys
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple


class Placement(NamedTuple):
    """The centre of voxel i is at `translation + scale * i`. Each has an entry for each axis."""

    scale: tuple[float, ...]
    translation: tuple[float, ...]
    units: tuple[str | None, ...]
    has_translation: bool = False  # many writers state none, even for coarser levels
    unknown: tuple[str, ...] = ()  # transformations that `scale` and `translation` leave out
    unknown_steps: str = ""  # with those, the whole chain as JSON, to compare it with another


class Transformation(NamedTuple):
    stated: Any  # as in the metadata
    is_inverted: bool = False


def compose(chain: Sequence[Transformation], units: tuple[str | None, ...]) -> Placement | None:
    if not chain:
        return None
    rank = len(units)
    scale, translation = [1.0] * rank, [0.0] * rank
    has_translation, unknown = False, []
    steps = [step for each in chain for step in _steps(each)]
    for step, is_inverted in steps:
        kind = step.get("type")
        if kind == "identity":
            continue
        if kind not in ("scale", "translation"):
            unknown.append(kind if isinstance(kind, str) else "transformation without a type")
        elif not _are_numbers(values := step.get(kind)):
            unknown.append(f"{kind} that is not a list of numbers")
        elif len(values) != rank:
            unknown.append(f"{kind} of {len(values)} values for {rank} axes")
        elif kind == "translation":
            sign, has_translation = -1 if is_inverted else 1, True
            translation = [at + sign * by for at, by in zip(translation, values, strict=True)]
        elif is_inverted and 0 in values:
            unknown.append("inverse of a scale of 0")
        else:
            factors = [1 / value if is_inverted else value for value in values]
            scale = [size * by for size, by in zip(scale, factors, strict=True)]
            translation = [at * by for at, by in zip(translation, factors, strict=True)]
    text = json.dumps(steps, sort_keys=True) if unknown else ""
    return Placement(tuple(scale), tuple(translation), units, has_translation, tuple(unknown), text)


def _steps(transformation: Transformation) -> Iterator[Transformation]:
    """Sequences are taken apart, and what only names a step or its ends is dropped."""
    stated, is_inverted = transformation
    fields = stated if isinstance(stated, dict) else {}
    parts = fields.get("transformations")
    if fields.get("type") == "sequence" and isinstance(parts, list):
        for part in reversed(parts) if is_inverted else parts:
            yield from _steps(Transformation(part, is_inverted))
    else:
        kept = {key: fields[key] for key in fields.keys() - {"name", "input", "output"}}
        yield Transformation(kept, is_inverted)


def _are_numbers(values: Any) -> bool:
    return isinstance(values, list) and all(
        type(value) in (int, float) and abs(value) <= sys.float_info.max for value in values
    )
