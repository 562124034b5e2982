"""`Field`, and the checks of its options."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass
from numbers import Real
from typing import Any, Literal

import numpy as np
from numpy.typing import ArrayLike, NDArray

from damacy.agent.arguments import is_integer, set_fields
from damacy.dtype import FLOATS, Dtype
from damacy.hierarchy.indexing import Axis

Padding = float | str | None

PAD_MODES = ("edge", "reflect", "wrap")
_FARTHEST = 2**53


@dataclass(frozen=True, eq=False)
class Field:
    """Describes one tensor of a Loader's batches: its arrays, its voxels, and their scaling.

    An axis is given by its name or number. A single index or offset drops its axis.

    Args:
        arrays: An array's name in the sources, or a list of names to stack. Default: the field's
            key in `fields`.
        dtype: As for `Config`. Default: the array's own, or float32 with `clip`, `mean`, `std`,
            `decode_cf` or `missing`.
        select: `{axis: indices}` in the array, wherever the origin is: an index, a channel name,
            a list of those, a range or a slice.
        offsets: `{axis: offsets}` from the origin: an integer, a list or a range. Default: the
            sampler's window.
        pad: What lies past the array's edge: a number, "edge", "reflect" or "wrap", or a dict of
            those by axis. Default: samples stay inside.
        clip: `(low, high)`, to which values are limited after `decode_cf` and before `mean` and
            `std`. Each is None for no limit, or like `mean`. Default: no limits.
        mean: Gives `(x - mean) / std`. A number, a list by channel, or a table of sources by
            channels. Default: 0.
        std: Like `mean`, and positive. Default: 1.
        channel_axis: Along which arrays are stacked, and `mean` and `std` run. Default: the
            array's channel axis, else the first that `select` has a list for, else a new one.
        decode_cf: Whether to apply the CF attributes first, as xarray does. Default: no; but an
            array that has them needs True or False beside `clip`, `mean`, `std` or `missing`.
        missing: What a missing value or a NaN becomes. Default: NaN.
        interpolate: "nearest" or "linear", where samples are resampled. Default: "linear" for a
            float dtype, and else "nearest".

    Raises:
        ValueError: An option is malformed. `Loader()` raises for one that does not fit the data.
    """

    arrays: str | Sequence[str] | None = None
    _: KW_ONLY
    dtype: object = None
    select: Mapping[Axis, Any] | None = None
    offsets: Mapping[Axis, Any] | None = None
    pad: Padding | Mapping[Axis, Padding] = None
    clip: tuple[ArrayLike | None, ArrayLike | None] | None = None
    mean: ArrayLike | None = None
    std: ArrayLike | None = None
    channel_axis: Axis | None = None
    decode_cf: bool | None = None
    missing: float | None = None
    interpolate: Literal["nearest", "linear"] | None = None

    def __post_init__(self) -> None:
        checked = {
            "arrays": _names(self.arrays),
            "dtype": None if self.dtype is None else Dtype.coerce(self.dtype),
            "select": checked_indices("select", self.select),
            "offsets": checked_indices("offsets", self.offsets),
            "pad": _padding(self.pad),
            "clip": _clip(self.clip),
            "mean": _statistic("mean", self.mean),
            "std": _statistic("std", self.std),
        }
        set_fields(self, **checked)
        if self.missing is not None and not isinstance(self.missing, Real):
            raise ValueError(f"missing must be a number, not {self.missing!r}")
        if self.interpolate not in (None, "nearest", "linear"):
            raise ValueError(f'interpolate must be "nearest" or "linear", not {self.interpolate!r}')
        if is_scaled(self) and self.dtype not in (None, *FLOATS):
            raise ValueError("clip, mean, std, decode_cf and missing need a float dtype")


def arrays_of(name: str, field: Field) -> Sequence[str]:
    """The names of the arrays that the field of this name reads."""
    arrays = field.arrays or name
    return [arrays] if isinstance(arrays, str) else arrays


def is_scaled(field: Field) -> bool:
    options = field.clip, field.mean, field.std, field.missing
    return bool(field.decode_cf) or any(option is not None for option in options)


def statistic_tables(field: Field) -> dict[str, NDArray[np.float64]]:
    """Its mean, its std and the ends of its clip, with the defaults. Each has two axes."""
    low, high = field.clip or (None, None)
    given = {"mean": field.mean, "std": field.std, "clip[0]": low, "clip[1]": high}
    return {
        option: np.atleast_2d(np.asarray(default if table is None else table, np.float64))
        for (option, table), default in zip(given.items(), (0, 1, -np.inf, np.inf), strict=True)
    }


def _names(value: Any) -> str | tuple[str, ...] | None:
    if value is None or isinstance(value, str):
        return value
    names = tuple(value) if isinstance(value, Iterable) else ()
    if not names or not all(isinstance(name, str) for name in names):
        raise ValueError(f"arrays must be a name in the sources or a list of names, not {value!r}")
    return names


def checked_indices(option: str, value: Any) -> dict[Axis, Any]:
    if value is not None and not isinstance(value, Mapping):
        raise ValueError(f"{option} must map axes to indices, as {{'z': [0, 2]}}, not {value!r}")
    return {axis: _indices(option, axis, each) for axis, each in (value or {}).items()}


def _indices(option: str, axis: Axis, value: Any) -> Any:
    def one(index: Any) -> int | str:
        if is_integer(index) and abs(int(index)) < _FARTHEST:
            return int(index)
        if isinstance(index, str) and option == "select":
            return str(index)
        allowed = "an index, a channel name, a slice" if option == "select" else "an integer"
        raise ValueError(f"{option}[{axis!r}] takes {allowed}, a range or a list, not {index!r}")

    if isinstance(value, slice) and option == "select":
        parts = value.start, value.stop, value.step
        if not all(part is None or is_integer(part) for part in parts) or value.step == 0:
            raise ValueError(
                f"select[{axis!r}] is {value!r}, but a slice counts indices, not coordinates: give"
                " it integers, and a step other than 0; to go by labels, give the source a sel()"
            )
        return value
    if isinstance(value, str) or not isinstance(value, Iterable):
        return one(value)
    indices = value if isinstance(value, range) else [one(index) for index in value]
    if not indices:
        raise ValueError(f"{option}[{axis!r}] is empty")
    one(indices[0]), one(indices[-1])
    return indices


def _padding(value: Any) -> Any:
    pads = list(value.values()) if isinstance(value, Mapping) else [value]
    for pad in pads:
        if not (
            pad is None or isinstance(pad, Real) or (isinstance(pad, str) and pad in PAD_MODES)
        ):
            raise ValueError(f"pad takes a number or one of {PAD_MODES}, not {pad!r}")
    if len({repr(float(pad)) for pad in pads if isinstance(pad, Real)}) > 1:
        raise ValueError(f"pad takes one constant for all axes, not {value!r}")
    return dict(value) if isinstance(value, Mapping) else value


def _clip(value: Any) -> Any:
    if value is None:
        return None
    ends = tuple(value) if isinstance(value, Iterable) and not isinstance(value, str) else ()
    if len(ends) != 2:
        raise ValueError(f"clip must be (low, high), with None for no limit; not {value!r:.200}")
    low, high = _statistic("clip[0]", ends[0]), _statistic("clip[1]", ends[1])
    if low is not None and high is not None:
        fit = all(a == b or 1 in (a, b) for a, b in zip(low.shape, high.shape, strict=True))
        if not fit or (low > high).any():
            raise ValueError(f"clip needs a high for each low, and not below it: {value!r:.200}")
    return low, high


def _statistic(option: str, value: Any) -> Any:
    if value is None:
        return None
    try:
        values = np.atleast_2d(np.asarray(value, np.float64)).copy()
    except (TypeError, ValueError):
        values = np.empty((0, 0))
    kind = {"mean": "finite", "std": "positive"}.get(option, "real")
    if values.ndim > 2 or not values.size:
        raise ValueError(
            f"{option} must be a {kind} number, a list with one for each channel, or a table of"
            f" sources by channels; not {value!r:.200}"
        )
    usable = ~np.isnan(values) if kind == "real" else np.isfinite(values)
    usable &= (values > 0) | (option != "std")
    if len(unusable := np.argwhere(~usable)):
        index = unusable[0].tolist()
        place = index[2 - np.ndim(value) :] or ""
        remedy = "; give a constant channel a std of 1" if values[*index] == 0 else ""
        raise ValueError(
            f"{option}{place} is {values[*index]}, but must be a {kind} number{remedy}"
        )
    return values
