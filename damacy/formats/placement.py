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
    # Transformations of other kinds. `scale` and `translation` hold what comes before the first.
    unknown: tuple[str, ...] = ()
    unknown_steps: str = ""  # the chain from that one on, as JSON, to compare it with another
    finest_scale: tuple[float, ...] = ()  # of the first level of its pyramid


class Transformation(NamedTuple):
    stated: Any  # as in the metadata
    is_inverted: bool = False


def compose(chain: Sequence[Transformation], units: tuple[str | None, ...]) -> Placement | None:
    if not chain:
        return None
    rank = len(units)
    scale, translation = [1.0] * rank, [0.0] * rank
    steps = [step for each in chain for step in _steps(each)]
    problems = [_problem(step, rank) for step in steps]
    known = next((number for number, problem in enumerate(problems) if problem), len(steps))
    for step, is_inverted in steps[:known]:
        values = step[step["type"]]
        if step["type"] == "translation":
            sign = -1 if is_inverted else 1
            translation = [at + sign * by for at, by in zip(translation, values, strict=True)]
        else:
            factors = [1 / value if is_inverted else value for value in values]
            scale = [size * by for size, by in zip(scale, factors, strict=True)]
            translation = [at * by for at, by in zip(translation, factors, strict=True)]
    return Placement(
        tuple(scale),
        tuple(translation),
        units,
        has_translation=any(step["type"] == "translation" for step, _ in steps[:known]),
        unknown=tuple(problem for problem in problems if problem),
        unknown_steps=json.dumps(steps[known:], sort_keys=True) if steps[known:] else "",
    )


def _problem(step: Transformation, rank: int) -> str | None:
    """What it is, unless it is a usable scale or translation."""
    kind = step.stated.get("type")
    if kind not in ("scale", "translation"):
        return kind if kind and isinstance(kind, str) else "transformation without a type"
    if not _are_numbers(values := step.stated.get(kind)):
        return f"{kind} that is not a list of numbers"
    if len(values) != rank:
        return f"{kind} of {len(values)} values for {rank} axes"
    if kind == "scale" and step.is_inverted and 0 in values:
        return "inverse of a scale of 0"
    return None


def _steps(transformation: Transformation) -> Iterator[Transformation]:
    """Sequences are taken apart. Identities go, as does what only names a step or its ends."""
    stated, is_inverted = transformation
    fields = stated if isinstance(stated, dict) else {}
    parts = fields.get("transformations")
    if fields.get("type") == "sequence" and isinstance(parts, list):
        for part in reversed(parts) if is_inverted else parts:
            yield from _steps(Transformation(part, is_inverted))
    elif fields.get("type") != "identity":
        kept = {key: fields[key] for key in fields.keys() - {"name", "input", "output"}}
        yield Transformation(kept, is_inverted)


def _are_numbers(values: Any) -> bool:
    return isinstance(values, list) and all(
        type(value) in (int, float) and abs(value) <= sys.float_info.max for value in values
    )
