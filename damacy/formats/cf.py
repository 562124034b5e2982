"""How the CF conventions pack an array's values, as xarray writes that into Zarr."""

from __future__ import annotations

import base64
import math
import struct
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from damacy.errors import DecodeError
from damacy.plan.tables import MAX_MISSING_VALUES

PACKING_ATTRIBUTES = ("scale_factor", "add_offset", "_FillValue", "missing_value", "_Unsigned")
_BASE64_DOUBLE_LENGTH = 12


class Packing(NamedTuple):
    """How stored values become the values that are meant."""

    scale: float = 1.0
    offset: float = 0.0
    missing: tuple[float, ...] = ()  # values before scaling; NaN is missing anyway
    other_sign: bool = False  # signed integers stand for unsigned ones, or the reverse

    def decode(self, stored: NDArray[Any]) -> NDArray[np.float64]:
        """Unpack values on the host, for what does not go into a batch."""
        if self.other_sign:
            stored = stored.astype(f"{'u' if stored.dtype.kind == 'i' else 'i'}{stored.itemsize}")
        values = stored.astype(np.float64)
        return np.where(np.isin(values, self.missing), np.nan, values * self.scale + self.offset)


def parse_packing(
    uri: str, attrs: Mapping[str, Any], dtype: np.dtype[Any], own_fill: float | None
) -> Packing:
    """Read an array's packing from its attributes. `own_fill` is Zarr 2's fill value."""
    # As in xarray, only these spellings count, and the array's own fill value hides the attribute.
    unsigned = attrs.get("_Unsigned"), dtype.kind
    other_sign = unsigned in (("true", "i"), ("false", "u"))
    fills = _numbers(uri, attrs, "_FillValue") if own_fill is None else [own_fill]
    if other_sign:
        fills = [_with_other_sign(fill, dtype) for fill in fills]
    markers = fills + _numbers(uri, attrs, "missing_value")
    if dtype.kind not in "iub":  # JSON has 1e20 where the array has the float32 next to it
        with np.errstate(over="ignore"):
            markers = np.array(markers, float).astype(dtype).astype(np.float64).tolist()
    missing = tuple(sorted({float(marker) for marker in markers if not math.isnan(marker)}))
    if len(missing) > MAX_MISSING_VALUES:
        raise DecodeError(
            f"{uri} has {len(missing)} missing values; list at most {MAX_MISSING_VALUES}",
            "create",
        )
    scale, offset = _finite(uri, attrs, "scale_factor", 1.0), _finite(uri, attrs, "add_offset", 0.0)
    return Packing(scale, offset, missing, other_sign)


def _with_other_sign(value: float, stored: np.dtype[Any]) -> float:
    span: int = 256**stored.itemsize
    if stored.kind == "i":
        return value + span if -span / 2 <= value < 0 else value
    return value - span if span / 2 <= value < span else value


def _finite(uri: str, attrs: Mapping[str, Any], name: str, default: float) -> float:
    values = _numbers(uri, attrs, name) or [default]
    if len(values) > 1 or not math.isfinite(values[0]):
        raise _malformed(uri, attrs, name)
    return float(values[0])


def _numbers(uri: str, attrs: Mapping[str, Any], name: str) -> list[float]:
    value = attrs.get(name)
    try:
        values = value if isinstance(value, list) else [value]
        return [_number(each) for each in values if each is not None]
    except (TypeError, ValueError, OverflowError, struct.error):
        raise _malformed(uri, attrs, name) from None


def _number(value: Any) -> float:
    if isinstance(value, str) and len(value) == _BASE64_DOUBLE_LENGTH and value.endswith("="):
        value = struct.unpack("<d", base64.b64decode(value))[0]  # a float _FillValue in version 3
    is_exact = isinstance(value, int) and abs(value) < 2**64  # a float would round it
    return int(value) if is_exact else float(value)


def _malformed(uri: str, attrs: Mapping[str, Any], name: str) -> DecodeError:
    return DecodeError(
        f"{uri}: the attribute {name} is {attrs[name]!r:.80}; make it a number",
        "create",
    )
