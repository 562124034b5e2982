"""How the CF conventions pack an array's values, as xarray writes that into Zarr."""

from __future__ import annotations

import base64
import math
import struct
from typing import Any, NamedTuple

import numpy as np

from damacy.errors import DecodeError
from damacy.training.nodes import Array

_BASE64_DOUBLE_LENGTH = 12


class Packing(NamedTuple):
    scale: float = 1.0
    offset: float = 0.0
    missing: float | None = None  # a stored value; NaN is missing anyway


def packing_of(array: Array) -> Packing:
    unsigned = str(array.attrs.get("_Unsigned", "")).lower()
    if (unsigned, array.dtype.kind) in (("true", "i"), ("false", "u")):
        raise DecodeError(
            f"{array.uri} has the attribute _Unsigned, which is not supported;"
            " store it in the type that is meant",
            "create",
        )
    markers = _numbers(array, "_FillValue") + _numbers(array, "missing_value")
    if array._v2_fill_value is not None and "_FillValue" not in array.attrs:
        markers.append(array._v2_fill_value)
    if array.dtype.kind not in "iub":
        with np.errstate(over="ignore"):
            markers = np.array(markers).astype(array.dtype).astype(np.float64).tolist()
    distinct = sorted({marker for marker in markers if not math.isnan(marker)})
    if len(distinct) > 1:
        raise DecodeError(
            f"{array.uri} marks missing values in several ways ({distinct}), and one is supported;"
            " make its fill value, _FillValue and missing_value agree",
            "create",
        )
    scale, offset = _finite(array, "scale_factor", 1.0), _finite(array, "add_offset", 0.0)
    return Packing(scale, offset, distinct[0] if distinct else None)


def _finite(array: Array, name: str, default: float) -> float:
    values = _numbers(array, name) or [default]
    if len(values) > 1 or not math.isfinite(values[0]):
        raise _malformed(array, name)
    return values[0]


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
    return float(value)


def _malformed(array: Array, name: str) -> DecodeError:
    return DecodeError(
        f"{array.uri}: the attribute {name} is {array.attrs[name]!r:.80}; make it a number",
        "create",
    )
