"""A batched GPU decoder for LZ4's block format that is safe on any input."""

from damacy.devices.cuda.lz4.decoder import Lz4Decoder
from damacy.devices.cuda.lz4.program import Lz4Status

__all__ = ["Lz4Decoder", "Lz4Status"]
