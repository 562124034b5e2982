"""nvCOMP's real answers on sizes and alignments, with libzstd in place of its kernels."""

import ctypes
from functools import partial

import numcodecs
import numpy as np

CANNOT_DECOMPRESS = 12


def without_checksum(frame):
    """nvCOMP does not verify it."""
    return frame[:4] + bytes([frame[4] ^ 4]) + frame[5:-4] if frame[4] & 4 else frame


def column(address, count, kind=ctypes.c_int64):
    return np.ctypeslib.as_array((kind * count).from_address(address))


class Nvcomp:
    def __init__(self, library, driver):
        self._library = library
        self._driver = driver
        self.nvcompBatchedZstdDecompressAsync = self._queue

    def __getattr__(self, name):
        return getattr(self._library, name)

    def _queue(self, *arguments):
        *values, stream = (each.value for each in arguments if hasattr(each, "value"))
        self._driver.enqueue(stream, partial(self._decode, *values))
        return 0

    def _decode(self, sources, stored, sizes, actual, n, scratch, room, targets, statuses):
        if room:
            self._driver.check_span(scratch, room)
            ctypes.memset(scratch, 0xEE, room)
        rows = zip(*(column(a, n).tolist() for a in (sources, stored, targets, sizes)), strict=True)
        for row, (source, nbytes, target, size) in enumerate(rows):
            self._driver.check_span(target, size)
            stored_bytes = ctypes.string_at(source, nbytes)
            try:
                decoded = bytes(numcodecs.Zstd().decode(without_checksum(stored_bytes)))
            except (RuntimeError, ValueError):
                column(statuses, n, ctypes.c_int32)[row] = CANNOT_DECOMPRESS
                continue
            ctypes.memmove(target, decoded, min(size, len(decoded)))
            column(actual, n)[row] = len(decoded)
