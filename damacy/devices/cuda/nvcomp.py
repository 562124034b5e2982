"""nvCOMP's batched C API, versions 5 and 6."""

from __future__ import annotations

import ctypes
import functools
import importlib.util
from ctypes import byref, c_size_t, c_void_p
from pathlib import Path
from typing import Any, NamedTuple

from damacy.devices.cuda.kernels import INSTALL_HINT
from damacy.errors import InvalidArgument, NativeCudaError
from damacy.plan.tables import Codec

_NAMES = {Codec.ZSTD: "Zstd", Codec.LZ4: "LZ4", Codec.DEFLATE: "Deflate"}
_SONAMES = ("libnvcomp.so.6", "libnvcomp.so.5")
_CUDA_BACKEND = 2  # the hardware decoder of newer GPUs reports no errors


class _NvcompOptions(ctypes.Structure):
    _fields_ = (("backend", ctypes.c_int), ("reserved", ctypes.c_char * 60))


class NvcompColumns(NamedTuple):
    """Device addresses of the arrays that describe a call's streams."""

    sources: int
    source_bytes: int
    target_bytes: int
    actual_bytes: int
    targets: int
    statuses: int

    def from_row(self, row: int) -> NvcompColumns:
        words = (address + 8 * row for address in self[:-1])
        return NvcompColumns(*words, self.statuses + 4 * row)  # type: ignore[call-arg]


@functools.cache
def _library() -> Any:
    """Load nvCOMP as a PyDLL: its calls only queue work, so they keep the GIL (see driver.py)."""
    folders: list[str] = []
    if importlib.util.find_spec("nvidia") and (
        wheel := importlib.util.find_spec("nvidia.libnvcomp")
    ):
        folders += wheel.submodule_search_locations or ()
    in_wheel = [str(Path(folder, "lib64", name)) for folder in folders for name in _SONAMES]
    for candidate in *in_wheel, *_SONAMES:
        try:
            return ctypes.PyDLL(candidate)
        except OSError:
            continue
    raise InvalidArgument(f"nvCOMP 5 or 6 is not installed; {INSTALL_HINT}")


def _call(codec: Codec, suffix: str, *arguments: Any) -> None:
    name = f"nvcompBatched{_NAMES[codec]}Decompress{suffix}"
    if status := getattr(_library(), name)(*arguments):
        raise NativeCudaError(f"{name} failed with nvCOMP status {status}")


def alignments(codec: Codec) -> tuple[int, int]:
    """Return the alignments that a stream's input and its output need."""
    required = (c_size_t * 3)()
    _call(codec, "GetRequiredAlignments", _NvcompOptions(_CUDA_BACKEND), required)
    return required[0], required[1]


def scratch_bytes(codec: Codec, streams: int, longest: int, total: int) -> int:
    size = c_size_t()
    arguments = [c_size_t(streams), c_size_t(longest), _NvcompOptions(_CUDA_BACKEND), byref(size)]
    if hasattr(_library(), "nvcompBatchedZstdDecompressGetTempSizeAsync"):
        _call(codec, "GetTempSizeAsync", *arguments, c_size_t(total))
    else:
        _call(codec, "GetTempSize", *arguments, c_size_t(total), None)
    return size.value


def decompress(
    codec: Codec, columns: NvcompColumns, streams: int, scratch: int, nbytes: int, stream: int
) -> None:
    _call(
        codec,
        "Async",
        *map(c_void_p, columns[:4]),
        c_size_t(streams),
        c_void_p(scratch),
        c_size_t(nbytes),
        c_void_p(columns.targets),
        _NvcompOptions(_CUDA_BACKEND),
        c_void_p(columns.statuses),
        c_void_p(stream),
    )
