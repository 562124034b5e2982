"""Computes what a crop should hold, with zarr-python and NumPy."""

from __future__ import annotations

from typing import Any

import numpy as np
from numpy.typing import NDArray

from damacy.diagnostics.replay.reading import Crop
from damacy.dtype import NUMPY_DTYPES


def expected_voxels(array: Any, crop: Crop) -> NDArray[Any]:
    dtype = NUMPY_DTYPES[crop.dtype]
    substitute = np.array([crop.substitute_bits or 0], np.int64).view(dtype)[0]
    if crop.substitute_bits is not None and not crop.scaling:
        return np.broadcast_to(substitute, crop.taken)
    sides = [slice(*side, by or 1) for side, by in zip(crop.box, crop.step, strict=True)]
    values = np.asarray(array[tuple(sides[len(sides) - array.ndim :])])
    with np.errstate(all="ignore"):
        if crop.scaling:
            if crop.scaling.other_sign and values.dtype.kind in "iu":
                values = values.astype(
                    f"{'u' if values.dtype.kind == 'i' else 'i'}{values.itemsize}"
                )
            wide = values.astype(np.float64)
            scaled = wide * crop.scaling.scale + crop.scaling.offset
            low, high = crop.scaling.clip
            scaled = np.where(scaled < low, low, np.where(scaled > high, high, scaled))
            rounded = scaled if dtype == np.float64 else scaled.astype(np.float32)
            missing = [crop.scaling.missing, *crop.scaling.more_missing]
            unfit = np.isnan(scaled) | np.isin(wide, missing)
            values = np.where(unfit, substitute, rounded.astype(dtype))
        return np.broadcast_to(_cast(values, dtype), crop.taken)


def _cast(values: NDArray[Any], dtype: np.dtype[Any]) -> NDArray[Any]:
    """Rounded once. NumPy rounds twice on the way to 16 bits, unless the first is to odd."""
    if dtype.kind in "biu" or values.dtype == dtype:
        return values.astype(dtype)
    if values.itemsize <= 2:
        return values.astype(np.float32).astype(dtype)
    exact = values.astype(np.longdouble)
    if dtype.itemsize > 2:
        return exact.astype(dtype)
    near = exact.astype(np.float32)
    other_side = np.nextafter(near, np.where(exact > near, np.inf, -np.inf).astype(np.float32))
    return np.where((exact != near) & (near.view(np.uint32) % 2 == 0), other_side, near).astype(
        dtype
    )


def differences(delivered: NDArray[Any], expected: NDArray[Any]) -> NDArray[np.bool_]:
    """To the bit, except that any NaN equals any other."""
    bits = np.dtype(f"u{expected.itemsize}")
    with np.errstate(invalid="ignore"):
        both_nan = (delivered != delivered) & (expected != expected)
    differing: NDArray[np.bool_] = (delivered.view(bits) != expected.view(bits)) & ~both_nan
    return differing
