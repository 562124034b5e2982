"""What netCDF-C writes in its own way: the names of dimensions, and a shuffle of size 0.

By that it means the size of the type, and numcodecs means no shuffle at all.
"""

from __future__ import annotations

from collections.abc import Mapping
from contextlib import suppress
from typing import Any

from damacy.errors import DamacyError
from damacy.formats.data_type import parse_typestr
from damacy.store.documents import as_object, read_optional
from damacy.store.requests import Requests

_NETCDF_FIELDS = ["zarr_format", "shape", "dtype", "chunks", "fill_value", "order", "compressor"]
_MAX_GROUPS_ABOVE = 16


def netcdf_dimensions(document: Mapping[str, Any], attributes: Mapping[str, Any]) -> list[str]:
    """In its mode "noxarray", and for variables in subgroups, it names them only here."""
    for holder in attributes, document:
        own = as_object(holder.get("_nczarr_array") or holder.get("_NCZARR_ARRAY"))
        if isinstance(paths := own.get("dimension_references") or own.get("dimrefs"), list):
            return [str(path).rpartition("/")[2] for path in paths]
    return []


def settle_shuffle(requests: Requests, uri: str, document: dict[str, Any]) -> None:
    """Put the true size in place of a 0 in a .zarray. One that stays is refused by the parser."""
    filters = document.get("filters")
    codecs = [*(filters if isinstance(filters, list) else []), document.get("compressor")]
    for codec in map(as_object, codecs):
        if codec.get("id") != "shuffle" or codec.get("elementsize") not in (0, "0"):
            continue
        if codec["elementsize"] == "0" or _is_from_netcdf(requests, uri, document):
            with suppress(DamacyError):  # the parser meets it again
                codec["elementsize"] = parse_typestr(document.get("dtype"))[0].itemsize
        elif "_ARRAY_DIMENSIONS" not in _attributes(requests, uri):  # else it may be a copy of one
            codec["elementsize"] = 1


def _is_from_netcdf(requests: Requests, uri: str, document: dict[str, Any]) -> bool:
    """In its mode "zarr" it signs only the root group, but it has its own order of fields."""
    if list(document)[: len(_NETCDF_FIELDS)] == _NETCDF_FIELDS or _is_signed(document):
        return True
    for _ in range(_MAX_GROUPS_ABOVE):
        if _is_signed(_attributes(requests, uri)):
            return True
        uri = uri.rpartition("/")[0]
        if not uri or uri.endswith("/") or not read_optional(requests, f"{uri}/.zgroup").content:
            break
    return False


def _attributes(requests: Requests, uri: str) -> dict[str, Any]:
    return read_optional(requests, f"{uri}/.zattrs").content or {}


def _is_signed(fields: dict[str, Any]) -> bool:
    has_own_field = any(name.lower().startswith("_nczarr_") for name in fields)
    return has_own_field or "nczarr" in str(fields.get("_NCProperties"))
