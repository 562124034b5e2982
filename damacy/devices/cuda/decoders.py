"""The list of the GPU's decoders."""

from __future__ import annotations

from damacy.devices.cuda import nvcomp
from damacy.devices.cuda.decoder import Decoder
from damacy.devices.cuda.zstd import ZstdDecoder
from damacy.plan.tables import Codec

Decoders = dict[Codec, Decoder]


def decoder_types(
    zstd_decoder: str = "damacy", gpu_deflate: bool = False
) -> dict[Codec, type[Decoder]]:
    """Return the decoder of each codec that a GPU decodes, given these fields of Config."""
    types: dict[Codec, type[Decoder]] = {
        Codec.ZSTD: ZstdDecoder if zstd_decoder == "damacy" else nvcomp.NvcompZstd,
        Codec.LZ4: nvcomp.NvcompLz4,
    }
    if gpu_deflate:
        types[Codec.GZIP] = types[Codec.ZLIB] = nvcomp.NvcompDeflate
    return types
