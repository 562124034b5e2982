"""Checks a record, and turns it back into a batch.

A record may come from anyone, and its numbers become addresses, so none is trusted.
"""

from __future__ import annotations

import dataclasses
import math
import os
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeVar

import numpy as np

from damacy.agent.arguments import checked_integer
from damacy.config import MAX_RANK, Config
from damacy.diagnostics.replay.record import FORMAT, MAX_CROPS, VERSION
from damacy.dtype import FLOATS, ITEMSIZES, Dtype
from damacy.plan.request import BatchRequest
from damacy.plan.tables import MAX_MISSING_VALUES, Adjust, Crops

Value = TypeVar("Value")

_FARTHEST = 2**62
_MAX_BATCH_BYTES = 2**48
_MAX_URI_BYTES = 1 << 16
# They belong to the machine or the program that failed, and not to its batch.
_LOCAL_SETTINGS = {"device", "numa_strategy", "numa_node", "pop_timeout_s", "replay_dir"}
_LOCAL_SETTINGS |= {"disk_cache", "disk_cache_bytes"}
_KINDS = {dict: "an object", list: "a list", str: "text", int: "an integer", bool: "true or false"}


class Scaling(NamedTuple):
    scale: float
    offset: float
    missing: float
    more_missing: tuple[float, ...]
    other_sign: bool
    clip: tuple[float, float]  # of the scaled values


class Crop(NamedTuple):
    """One crop of a record, as a row of `plan.tables.Crops`."""

    array: int
    start: list[int]
    extent: list[int]
    target: int
    stride: list[int]
    dtype: Dtype
    taken: list[int]
    step: list[int]
    scaling: Scaling | None
    substitute_bits: int | None  # with no scaling, of every voxel

    @property
    def box(self) -> list[tuple[int, int]]:
        return [(a, a + n) for a, n in zip(self.start, self.extent, strict=True)]

    @property
    def reach(self) -> tuple[int, int]:
        """Its first byte in the batch, and that after its last."""
        steps = [(n - 1) * stride for n, stride in zip(self.taken, self.stride, strict=True)]
        below, above = sum(min(each, 0) for each in steps), sum(max(each, 0) for each in steps)
        return self.target + below, self.target + above + ITEMSIZES[self.dtype]


@dataclass(frozen=True)
class Record:
    """A failed batch's record, checked."""

    time: str
    error_type: str
    message: str
    device: int | str
    versions: Mapping[str, Any]
    batch: Mapping[str, Any]
    config: Config  # without storage options
    storage_options: Mapping[str, Any]  # with HIDDEN for secrets
    arrays: list[str]
    crops: list[Crop]
    file_sizes: Mapping[str, int]  # by URI

    @property
    def nbytes(self) -> int:
        return max(int(self.batch["nbytes"]), *(crop.reach[1] for crop in self.crops))

    def crops_overlap(self) -> bool:
        """Whether crops overlap one another or themselves. It takes as much memory as the batch."""
        written = sum(math.prod(crop.taken) * ITEMSIZES[crop.dtype] for crop in self.crops)
        if written > self.nbytes:
            return True
        marks = np.zeros(self.nbytes, np.bool_)
        for crop in self.crops:
            voxel = np.dtype(f"u{ITEMSIZES[crop.dtype]}")
            mark = np.ones(voxel.itemsize, np.bool_).view(voxel)[0]
            np.ndarray(crop.taken, voxel, marks, crop.target, crop.stride)[...] = mark
        return int(np.count_nonzero(marks)) < written

    def request(self) -> BatchRequest:
        columns = [np.array(column, np.int64) for column in list(zip(*self.crops, strict=True))[:8]]
        if any(set(each.step) != {1} or each.substitute_bits is not None for each in self.crops):
            more = max(len(crop.scaling.more_missing) if crop.scaling else 0 for crop in self.crops)
            columns.append(np.array([_adjustment(crop, more) for crop in self.crops], np.int64))
        else:
            del columns[6:]
        shape, mixed_ranks = tuple(self.batch["shape"]), self.batch["mixed_ranks"]
        return BatchRequest(self.arrays, Crops(*columns), shape, self.nbytes, mixed_ranks)


def parse_record(document: object) -> Record:
    """Check a record's JSON, or raise ValueError. Unknown names are left for later versions."""
    if not isinstance(document, dict) or document.get("format") != FORMAT:
        raise ValueError(f'it has no "format": "{FORMAT}"')
    if not 1 <= (version := _get(document, "version", int)) <= VERSION:
        raise ValueError(f"it has version {version}, and this damacy reads 1 to {VERSION}; upgrade")
    error, settings, batch = (_get(document, name, dict) for name in ("error", "config", "batch"))
    _integers(batch, "shape", len(_get(batch, "shape", list)), 1, _FARTHEST)
    checked_integer("nbytes", _get(batch, "nbytes", int), 1, _MAX_BATCH_BYTES)
    _get(batch, "mixed_ranks", bool)
    _get(batch, "crops", int)
    arrays, listed = _list_of(document, "arrays", str), _list_of(document, "crops", dict)
    for uri in arrays:  # a UnicodeError is a ValueError
        checked_integer("the length of an array's URI", len(os.fsencode(uri)), 0, _MAX_URI_BYTES)
    checked_integer("the number of crops", len(listed), 1, MAX_CROPS)
    rank = checked_integer("the rank", len(_get(listed[0], "box", list)), 1, MAX_RANK)
    crops = [_crop(each, rank, len(arrays)) for each in listed]
    if len({crop.array for crop in crops}) != len(arrays):
        raise ValueError("one of its arrays has no crop")
    known = {field.name for field in dataclasses.fields(Config)} - _LOCAL_SETTINGS
    plain = {k: v for k, v in settings.items() if k in known and isinstance(v, int | float | str)}
    plain["samples_per_batch"] = _get(settings, "samples_per_batch", int)
    return Record(
        time=_get(document, "time", str),
        error_type=_get(error, "type", str),
        message=_get(error, "message", str),
        device="cpu" if document.get("device") == "cpu" else _get(document, "device", int),
        versions=_get(document, "versions", dict),
        batch=batch,
        storage_options=_get(settings, "storage_options", dict),
        config=Config(sample_shape=_get(settings, "sample_shape", list), **plain),  # type: ignore[arg-type]
        arrays=arrays,
        crops=crops,
        file_sizes={
            f"{_get(each, 'array', str)}/{_get(each, 'key', str)}": _get(each, "file_bytes", int)
            for each in _list_of(document, "chunks", dict)
        },
    )


def _crop(fields: dict[str, Any], rank: int, arrays: int) -> Crop:
    sides = _list_of(fields, "box", list)
    if len(sides) != rank:
        raise ValueError("its boxes differ in rank")
    box = [_integers({"box": side}, "box", 2, -_FARTHEST, _FARTHEST + 2**61) for side in sides]
    start = [checked_integer("a box's start", low, -_FARTHEST, _FARTHEST) for low, _ in box]
    extent = [checked_integer("a box's extent", high - low, 1, _FARTHEST - 1) for low, high in box]
    taken, step = extent, [1] * rank
    if "step" in fields:
        taken = _integers(fields, "taken", rank, 1, _FARTHEST)
        step = _integers(fields, "step", rank, 0, _FARTHEST)
        if [(n - 1) * by + 1 for n, by in zip(taken, step, strict=True)] != extent:
            raise ValueError("a crop's steps do not span its box")
    dtype, scaling, bits = Dtype.coerce(_get(fields, "dtype", str)), None, None
    if "scale" in fields:
        scaling = _scaling(fields)
        if dtype not in FLOATS:
            raise ValueError("a scaled crop is not of a float type")
    if scaling or "constant_bits" in fields:
        name = "substitute_bits" if scaling else "constant_bits"
        bits = checked_integer(name, _get(fields, name, int), -(2**63), 2**63 - 1)
    array = checked_integer("a crop's array", _get(fields, "array", int), 0, arrays - 1)
    stride = _integers(fields, "stride", rank, -_MAX_BATCH_BYTES, _MAX_BATCH_BYTES)
    target = _get(fields, "target", int)
    crop = Crop(array, start, extent, target, stride, dtype, taken, step, scaling, bits)
    (first, stop), itemsize = crop.reach, ITEMSIZES[dtype]
    fits = first >= 0 and stop <= _MAX_BATCH_BYTES and math.prod(taken) * itemsize <= stop - first
    if not fits or any(each % itemsize for each in (target, *stride)):
        raise ValueError("a crop's target and stride do not place it in the batch")
    return crop


def _scaling(fields: dict[str, Any]) -> Scaling:
    fields = {"more_missing": [], "other_sign": False, "clip": ["-inf", "inf"]} | fields
    scale, offset, missing = (float(_get(fields, n, str)) for n in ("scale", "offset", "missing"))
    more = tuple(map(float, _list_of(fields, "more_missing", str)))
    checked_integer("the number of missing values", 1 + len(more), 1, MAX_MISSING_VALUES)
    clip = [float(each) for each in _list_of(fields, "clip", str)]
    if len(clip) != 2 or not clip[0] <= clip[1]:
        raise ValueError('"clip" must have a low and a high')
    other_sign = _get(fields, "other_sign", bool)
    return Scaling(scale, offset, missing, more, other_sign, (clip[0], clip[1]))


def _adjustment(crop: Crop, more_columns: int) -> tuple[int, ...]:
    more = crop.scaling.more_missing if crop.scaling else ()
    more_bits = _bits(more + (math.nan,) * (more_columns - len(more)))
    if crop.substitute_bits is None:
        return Adjust.CAST, 0, 0, 0, 0, 0, 0, *more_bits
    if not crop.scaling:
        return Adjust.CONSTANT, 0, 0, 0, crop.substitute_bits, 0, 0, *more_bits
    adjust = Adjust.SCALE_OTHER_SIGN if crop.scaling.other_sign else Adjust.SCALE
    numbers, clip = _bits(crop.scaling[:3]), _bits(crop.scaling.clip)
    return adjust, *numbers, crop.substitute_bits, *clip, *more_bits


def _bits(numbers: tuple[float, ...]) -> list[int]:
    bits: list[int] = np.array(numbers, np.float64).view(np.int64).tolist()
    return bits


def _get(fields: Mapping[str, Any], name: str, kind: type[Value]) -> Value:
    value = fields.get(name)
    if type(value) is not kind:
        raise ValueError(f'"{name}" must be {_KINDS[kind]}')
    return value


def _list_of(fields: Mapping[str, Any], name: str, kind: type[Value]) -> list[Value]:
    values = _get(fields, name, list)
    if any(type(each) is not kind for each in values):
        raise ValueError(f'each entry of "{name}" must be {_KINDS[kind]}')
    return values


def _integers(fields: Mapping[str, Any], name: str, count: int, low: int, high: int) -> list[int]:
    values = _list_of(fields, name, int)
    if len(values) != count:
        raise ValueError(f'"{name}" must have {count} entries')
    return [checked_integer(f'"{name}"', each, low, high) for each in values]
