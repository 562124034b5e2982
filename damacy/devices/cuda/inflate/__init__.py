"""A batched GPU decoder for gzip and zlib (RFCs 1950 to 1952) that is safe on any input."""

from damacy.devices.cuda.inflate.decoder import GzipDecoder, ZlibDecoder
from damacy.devices.cuda.inflate.program import InflateStatus

__all__ = ["GzipDecoder", "InflateStatus", "ZlibDecoder"]
