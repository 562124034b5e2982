"""A batched GPU decoder for zstd (RFC 8878) that is safe on any input."""

from damacy.devices.cuda.zstd.decoder import ZstdDecoder
from damacy.devices.cuda.zstd.launches import scratch_bytes
from damacy.devices.cuda.zstd.program import ZstdStatus

__all__ = ["ZstdDecoder", "ZstdStatus", "scratch_bytes"]
