"""How the CF conventions pack an array's values, as xarray writes that into Zarr."""

from __future__ import annotations

import base64
import math
import struct
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from damacy.errors import DecodeError, raised_again
from damacy.hierarchy.group import Array
from damacy.plan.tables import MAX_MISSING_VALUES
from damacy.store.nodes import PACKING_ATTRIBUTES

_BASE64_DOUBLE_LENGTH = 12


class Packing(NamedTuple):
    scale: float = 1.0
    offset: float = 0.0
    missing: tuple[float, ...] = ()  # values before scaling; NaN is missing anyway
    other_sign: bool = False  # signed integers stand for unsigned ones, or the reverse

    def decode(self, stored: NDArray[Any]) -> NDArray[np.float64]:
        """On the host, for what does not go into a batch."""
        if self.other_sign:
            stored = stored.astype(f"{'u' if stored.dtype.kind == 'i' else 'i'}{stored.itemsize}")
        values = stored.astype(np.float64)
        return np.where(np.isin(values, self.missing), np.nan, values * self.scale + self.offset)


def packing_of(array: Array) -> Packing:
    if array._attrs_denial:  # which may hide a scale_factor
        raise raised_again(array._attrs_denial, "create")
    # As in xarray, only these spellings count, and the array's own fill value hides the attribute.
    unsigned = array.attrs.get("_Unsigned"), array.dtype.kind
    other_sign = unsigned in (("true", "i"), ("false", "u"))
    own_fill = array._v2_fill_value
    fills = _numbers(array, "_FillValue") if own_fill is None else [own_fill]
    if other_sign:
        fills = [_with_other_sign(fill, array.dtype) for fill in fills]
    markers = fills + _numbers(array, "missing_value")
    if array.dtype.kind not in "iub":  # JSON has 1e20 where the array has the float32 next to it
        with np.errstate(over="ignore"):
            markers = np.array(markers, float).astype(array.dtype).astype(np.float64).tolist()
    missing = tuple(sorted({float(marker) for marker in markers if not math.isnan(marker)}))
    if len(missing) > MAX_MISSING_VALUES:
        raise DecodeError(
            f"{array.uri} has {len(missing)} missing values; list at most {MAX_MISSING_VALUES}",
            "create",
        )
    scale, offset = _finite(array, "scale_factor", 1.0), _finite(array, "add_offset", 0.0)
    return Packing(scale, offset, missing, other_sign)


def is_packed(array: Array) -> bool:
    """Whether its stored values clearly are not the ones that are meant.

    A fill value of 0 does not tell, nor does that of an array which does not follow xarray.
    """
    is_xarrays = array._v2_fill_value and "_ARRAY_DIMENSIONS" in array.attrs
    if not (is_xarrays or array.attrs.keys() & PACKING_ATTRIBUTES):
        return False
    try:
        packing = packing_of(array)
    except DecodeError:
        return True
    return any(packing.missing) or packing._replace(missing=()) != Packing()


def _with_other_sign(value: float, stored: np.dtype[Any]) -> float:
    span: int = 256**stored.itemsize
    if stored.kind == "i":
        return value + span if -span / 2 <= value < 0 else value
    return value - span if span / 2 <= value < span else value


def _finite(array: Array, name: str, default: float) -> float:
    values = _numbers(array, name) or [default]
    if len(values) > 1 or not math.isfinite(values[0]):
        raise _malformed(array, name)
    return float(values[0])


def _numbers(array: Array, name: str) -> list[float]:
    value = array.attrs.get(name)
    try:
        values = value if isinstance(value, list) else [value]
        return [_number(each) for each in values if each is not None]
    except (TypeError, ValueError, OverflowError, struct.error):
        raise _malformed(array, name) from None


def _number(value: Any) -> float:
    if isinstance(value, str) and len(value) == _BASE64_DOUBLE_LENGTH and value.endswith("="):
        value = struct.unpack("<d", base64.b64decode(value))[0]  # a float _FillValue in version 3
    is_exact = isinstance(value, int) and abs(value) < 2**64  # a float would round it
    return int(value) if is_exact else float(value)


def _malformed(array: Array, name: str) -> DecodeError:
    return DecodeError(
        f"{array.uri}: the attribute {name} is {array.attrs[name]!r:.80}; make it a number",
        "create",
    )
