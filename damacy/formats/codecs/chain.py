"""Runs the codecs of a chunk backwards, checking each size on the way."""

from __future__ import annotations

from collections.abc import Iterable

import numpy as np

from damacy.errors import BudgetExceeded, DamacyError, DecodeError, OutOfMemory
from damacy.formats.codecs.base import ChunkSpec, HostCodec
from damacy.formats.fields import quote, shorten
from damacy.formats.limits import MAX_CHUNK_BYTES, MAX_INTERMEDIATE_BYTES
from damacy.formats.metadata import Bytes


class Chain:
    def __init__(self, codecs: Iterable[HostCodec], decoded: ChunkSpec) -> None:
        self.codecs = tuple(codec for codec in codecs if not codec.is_identity)
        self.decoded = decoded
        self.encoded = self.codecs[-1].encoded if self.codecs else decoded
        if decoded.nbytes > MAX_CHUNK_BYTES:
            raise BudgetExceeded(
                f"a chunk of shape {quote(decoded.shape)} decodes to {quote(decoded.nbytes)} "
                f"bytes, over the limit of {MAX_CHUNK_BYTES}; rewrite the array with smaller chunks"
            )
        for codec in self.codecs:
            if codec.encoded.nbytes > MAX_INTERMEDIATE_BYTES:
                raise BudgetExceeded(
                    f"codec {quote(codec.name)} widens a chunk to {codec.encoded.nbytes} bytes, "
                    f"over the limit of {MAX_INTERMEDIATE_BYTES}; rewrite the array with smaller "
                    "chunks"
                )

    def decode(self, stored: Bytes, out: Bytes) -> None:
        """Fill all of `out`, or raise DecodeError."""
        # Native decoders write through its address.
        if out.shape != (self.decoded.nbytes,) or out.dtype != np.uint8 or not out.flags.carray:
            raise ValueError(f"out must be {self.decoded.nbytes} contiguous, writable bytes")
        data = np.ascontiguousarray(stored)
        if self.encoded.exact:
            self.encoded.check(data.size, "the stored chunk has")
        for codec in reversed(self.codecs):
            data = _run(codec, data, out if codec is self.codecs[0] else None)
        if data is not out:
            out[:] = data


def _run(codec: HostCodec, data: Bytes, out: Bytes | None) -> Bytes:
    try:
        result = codec.decode(data, out)
    except DamacyError:
        raise
    except MemoryError:
        raise OutOfMemory(f"codec {quote(codec.name)} ran out of host memory") from None
    except Exception as error:  # libraries raise errors of any type on damaged input
        reason = shorten(str(error) or type(error).__name__)
        raise DecodeError(f"codec {quote(codec.name)} cannot decode the chunk: {reason}") from error
    codec.decoded.check(result.size, f"{codec.name} decodes to")
    return result
