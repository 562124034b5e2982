"""Compressors of numbers, from optional packages."""

from __future__ import annotations

import importlib
import math
from typing import Any

import numpy as np

from damacy.formats.codecs.base import ChunkSpec, CodecKind, HostCodec, as_bytes, missing_package
from damacy.formats.limits import MAX_INTERMEDIATE_BYTES
from damacy.formats.metadata import Bytes

_ZFP_HEADER_BYTES = 24  # at most, in whole words
_ZFP_BLOCK_HEADER_BITS = 32  # at most


class NumberCompressor(HostCodec):
    """Named as its package is."""

    kind = CodecKind.ARRAY_TO_BYTES
    requirement: str

    def __init__(self, name: str, configuration: dict[str, Any], decoded: ChunkSpec) -> None:
        super().__init__(name, configuration, decoded)
        self.encoded = decoded.at_most(4 * decoded.nbytes + 2**16)
        try:
            self._package = importlib.import_module(name)
        except ImportError as error:
            raise missing_package(name, self.requirement) from error


class Pcodec(NumberCompressor):
    """Called directly: numcodecs' wrapper allocates what the chunk says, or checks no size."""

    requirement = "pcodec"

    def decode(self, data: Bytes, out: Bytes | None) -> Bytes:
        stored = data.tobytes()
        size = self.decoded.dtype.itemsize
        # An earlier filter may have passed the same bits on as another type, as bitround does.
        codes = [self.decoded.dtype.str[1:], f"i{size}", f"u{size}", f"f{max(size, 2)}", "u1"]
        errors = []
        for dtype in map(np.dtype, dict.fromkeys(codes)):
            numbers = np.empty(self.decoded.nbytes // dtype.itemsize, dtype)
            try:
                progress = self._package.standalone.simple_decompress_into(stored, numbers)
            except (RuntimeError, TypeError) as error:
                errors.append(error)
                continue
            except BaseException as error:
                if type(error).__name__ == "PanicException":  # Rust's; it cannot be imported
                    raise ValueError(str(error)) from error
                raise
            if not progress.finished:
                raise ValueError(f"it holds more than {numbers.size} numbers")
            return as_bytes(numbers[: progress.n_processed])
        raise errors[0]


class Zfpy(NumberCompressor):
    """zfp never learns where its input ends, so it gets padding for the most that it can read."""

    requirement = "zfpy==1.0.1"  # beside 1.0.1.post0, numcodecs fails to import

    def decode(self, data: Bytes, out: Bytes | None) -> Bytes:
        stored = data.tobytes()
        header = self._package.header(stored[:_ZFP_HEADER_BYTES].ljust(_ZFP_HEADER_BYTES, b"\0"))
        shape = [length for axis in ("nx", "ny", "nz", "nw") if (length := header[axis])]
        itemsize = np.dtype(header["type"]).itemsize
        self.decoded.check(math.prod(shape) * itemsize, "the zfpy header declares")

        n_blocks = math.prod(-(-length // 4) for length in shape)
        if n_blocks * header["config"]["expert"]["minbits"] > 8 * len(stored):
            raise ValueError("it is truncated")
        block_bits = 4 ** len(shape) * (8 * itemsize + 1) + _ZFP_BLOCK_HEADER_BITS
        padding = n_blocks * block_bits // 8 + 2 * _ZFP_HEADER_BYTES
        if padding > MAX_INTERMEDIATE_BYTES:
            raise ValueError(f"its {n_blocks} blocks are too many to decode safely")
        # Only a truncated stream depends on what follows it.
        with_zeros, with_ones = (
            as_bytes(self._package.decompress_numpy(stored.ljust(len(stored) + padding, byte)))
            for byte in (b"\x00", b"\xff")
        )
        if not np.array_equal(with_zeros, with_ones):
            raise ValueError("it is truncated")
        return with_zeros
