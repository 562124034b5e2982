"""Which GPU decoder takes a codec: ours for zstd unless nvCOMP is chosen, nvCOMP for the rest."""

from __future__ import annotations

from damacy.devices.cuda import driver, nvcomp, zstd
from damacy.plan.tables import Codec

DEFLATE_ALIGNMENT = 4  # of the streams that we hand over; the others have none


class Decoders:
    """Runs each codec's GPU decoder. Make and use it with its context current."""

    def __init__(self, context: driver.Context, zstd_decoder: str) -> None:
        self.own_zstd = zstd.Decoder(context) if zstd_decoder == "damacy" else None

    def takes(self, codec: Codec) -> bool:
        """Whether the decoder accepts streams as they lie in a wave."""
        if codec is Codec.ZSTD and self.own_zstd:
            return True
        for_input, for_output = nvcomp.alignments(codec)
        return for_input <= (DEFLATE_ALIGNMENT if codec is Codec.DEFLATE else 1) and for_output <= 1

    def scratch_bytes(self, codec: Codec, streams: int, longest: int, total: int) -> int:
        if codec is Codec.ZSTD and self.own_zstd:
            return zstd.scratch_bytes(streams, total)
        return nvcomp.scratch_bytes(codec, streams, longest, total)

    def decompress(self, codec: Codec, call: zstd.ZstdCall, stream: driver.Stream) -> None:
        if codec is Codec.ZSTD and self.own_zstd:
            self.own_zstd.decompress(call, stream)
            return
        nbytes = self.scratch_bytes(codec, call.streams, call.longest, call.total)
        nvcomp.decompress(codec, call.columns, call.streams, call.scratch, nbytes, stream.handle)

    def unload(self) -> None:
        if self.own_zstd:
            self.own_zstd.unload()
