"""A batched GPU decoder for zstd (RFC 8878) that is safe on any input."""

from damacy.cuda.zstd.decoder import Decoder
from damacy.cuda.zstd.launches import Call, scratch_bytes
from damacy.cuda.zstd.program import Status

__all__ = ["Call", "Decoder", "Status", "scratch_bytes"]
