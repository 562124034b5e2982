"""nvCOMP's batched C API, versions 5 and 6."""

from __future__ import annotations

import ctypes
import functools
import importlib.util
from ctypes import byref, c_size_t, c_void_p
from pathlib import Path
from typing import Any

from damacy.devices.cuda.decoder import Decoder, DecoderCall
from damacy.devices.cuda.driver import Context, Stream
from damacy.devices.cuda.kernels import INSTALL_HINT
from damacy.errors import InvalidArgument, NativeCudaError

_SONAMES = ("libnvcomp.so.6", "libnvcomp.so.5")
_CUDA_BACKEND = 2  # the hardware decoder of newer GPUs reports no errors
# A stream is one warp's work. Decoded bytes a second: of a stream alone, and of a full card.
_STREAM_RATE, _CARD_RATE = 25e6, 60e9


class _NvcompOptions(ctypes.Structure):
    _fields_ = (("backend", ctypes.c_int), ("reserved", ctypes.c_char * 60))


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


class NvcompZstd(Decoder):
    """nvCOMP's zstd decoder. It is undefined on damaged input, and verifies no checksum."""

    max_stream_bytes = 4 << 20
    is_safe = False

    def __init__(self, context: Context) -> None:
        required = (c_size_t * 3)()
        self._call("GetRequiredAlignments", _NvcompOptions(_CUDA_BACKEND), required)
        if max(required[:2]) > 1:
            raise InvalidArgument(
                f"this nvCOMP wants its zstd streams aligned to {required[0]} and"
                f" {required[1]} bytes; {INSTALL_HINT}"
            )

    @classmethod
    def seconds(cls, streams: int, stored: int, decoded: int) -> float:
        return max(decoded / _STREAM_RATE, streams * decoded / _CARD_RATE)

    def scratch_bytes(self, streams: int, longest: int, total: int) -> int:
        size, options = c_size_t(), _NvcompOptions(_CUDA_BACKEND)
        arguments = c_size_t(streams), c_size_t(longest), options, byref(size), c_size_t(total)
        if hasattr(_library(), "nvcompBatchedZstdDecompressGetTempSizeAsync"):
            self._call("GetTempSizeAsync", *arguments)
        else:
            self._call("GetTempSize", *arguments, None)
        return size.value

    def decompress(self, call: DecoderCall, stream: Stream) -> None:
        self._call(
            "Async",
            *map(c_void_p, call.columns[:4]),
            c_size_t(call.streams),
            c_void_p(call.scratch),
            c_size_t(self.scratch_bytes(call.streams, call.longest, call.total)),
            c_void_p(call.columns.targets),
            _NvcompOptions(_CUDA_BACKEND),
            c_void_p(call.columns.statuses),
            c_void_p(stream.handle),
        )

    def _call(self, suffix: str, *arguments: Any) -> None:
        name = f"nvcompBatchedZstdDecompress{suffix}"
        if status := getattr(_library(), name)(*arguments):
            raise NativeCudaError(f"{name} failed with nvCOMP status {status}")
