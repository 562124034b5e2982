"""The list of the GPU's decoders."""

from __future__ import annotations

from damacy.devices.cuda import nvcomp
from damacy.devices.cuda.decoder import Decoder
from damacy.devices.cuda.inflate import GzipDecoder, ZlibDecoder
from damacy.devices.cuda.lz4 import Lz4Decoder
from damacy.devices.cuda.zstd import ZstdDecoder
from damacy.plan.tables import Codec

Decoders = dict[Codec, Decoder]


def decoder_types(zstd_decoder: str = "damacy") -> dict[Codec, type[Decoder]]:
    """Return the decoder of each codec that a GPU decodes, given this field of Config."""
    return {
        Codec.ZSTD: ZstdDecoder if zstd_decoder == "damacy" else nvcomp.NvcompZstd,
        Codec.LZ4: Lz4Decoder,
        Codec.GZIP: GzipDecoder,
        Codec.ZLIB: ZlibDecoder,
    }
