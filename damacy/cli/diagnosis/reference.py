"""What a crop should hold, by zarr-python and NumPy."""

from __future__ import annotations

import asyncio
import warnings
from collections.abc import Iterable
from typing import Any, NoReturn

import numpy as np
import zarr
from numpy.typing import NDArray
from zarr.abc.store import ByteRequest, OffsetByteRequest, RangeByteRequest, Store
from zarr.core.buffer import Buffer, BufferPrototype

from damacy.catalog.requests import Requests
from damacy.dtype import NUMPY_DTYPES
from damacy.replay.reading import Crop


class _ReadOnlyStore(Store):
    """Through our backends, so that zarr-python has the same addresses and credentials."""

    supports_writes = supports_deletes = supports_listing = False

    def __init__(self, requests: Requests, uri: str) -> None:
        super().__init__(read_only=True)
        self._requests, self._uri = requests, uri

    async def get(
        self, key: str, prototype: BufferPrototype, byte_range: ByteRequest | None = None
    ) -> Buffer | None:
        found = await asyncio.to_thread(
            self._requests.fetch, f"{self._uri}/{key}", _as_slice(byte_range)
        )
        return prototype.buffer.from_bytes(found[1]) if found else None

    async def get_partial_values(
        self, prototype: BufferPrototype, key_ranges: Iterable[tuple[str, ByteRequest | None]]
    ) -> list[Buffer | None]:
        return [await self.get(key, prototype, span) for key, span in key_ranges]

    async def exists(self, key: str) -> bool:
        return bool(await asyncio.to_thread(self._requests.fetch, f"{self._uri}/{key}", slice(1)))

    def __eq__(self, other: object) -> bool:
        return self is other

    def _refuse(self, *arguments: object) -> NoReturn:
        raise NotImplementedError("this store is only read, key by key")

    set = delete = list = list_prefix = list_dir = _refuse  # type: ignore[assignment]


def _as_slice(request: ByteRequest | None) -> slice:
    if request is None:
        return slice(None)
    if isinstance(request, RangeByteRequest):
        return slice(request.start, request.end)
    return slice(
        request.offset if isinstance(request, OffsetByteRequest) else -request.suffix, None
    )


def open_with_zarr(requests: Requests, uri: str, zarr_format: Any) -> Any:
    with warnings.catch_warnings():  # its remarks on unusual formats are for those who write them
        warnings.simplefilter("ignore")
        return zarr.open_array(_ReadOnlyStore(requests, uri), mode="r", zarr_format=zarr_format)


def expected_voxels(array: Any, crop: Crop) -> NDArray[Any]:
    dtype = NUMPY_DTYPES[crop.dtype]
    substitute = np.array([crop.substitute_bits or 0], np.int64).view(dtype)[0]
    if crop.substitute_bits is not None and not crop.scaling:
        return np.broadcast_to(substitute, crop.taken)
    sides = [slice(*side, by or 1) for side, by in zip(crop.box, crop.step, strict=True)]
    values = np.asarray(array[tuple(sides[len(sides) - array.ndim :])])
    with np.errstate(all="ignore"):
        if crop.scaling:
            wide = values.astype(np.float64)
            scaled = wide * crop.scaling.scale + crop.scaling.offset
            rounded = scaled if dtype == np.float64 else scaled.astype(np.float32)
            unfit = np.isnan(scaled) | (wide == crop.scaling.missing)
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
