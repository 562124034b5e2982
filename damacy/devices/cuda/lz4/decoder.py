"""The decoder's kernel, loaded in a context."""

from __future__ import annotations

from damacy.devices.cuda.context import architecture
from damacy.devices.cuda.decoder import Decoder, DecoderCall, Launch
from damacy.devices.cuda.driver import Context, Module, Stream
from damacy.devices.cuda.lz4 import program

# Fitted to tests/benchmarks/lz4_decoder.py. Each pair is in stored, and in decoded, bytes a second.
_STREAM_RATES = 0.28e9, 1.6e9  # of one thread block
_CARD_RATES = 115e9, 430e9


def launch_of(call: DecoderCall) -> Launch:
    return Launch("lz4_streams", (call.streams, 1), program.THREADS, call.columns)


class Lz4Decoder(Decoder):
    """Decodes LZ4 blocks on the GPU, with a thread block for each."""

    max_stream_bytes = program.MAX_STREAM_BYTES // 2  # so that its source is within the limit too
    is_safe = True

    def __init__(self, context: Context) -> None:
        image = program.compile_for(architecture(context))
        self._module = Module(context, image, program.KERNELS)

    @classmethod
    def compile(cls, sm: int) -> None:
        program.compile_for(sm)

    @classmethod
    def seconds(cls, streams: int, stored: int, decoded: int) -> float:
        alone, on_full_card = (stored / a + decoded / b for a, b in (_STREAM_RATES, _CARD_RATES))
        return max(alone, streams * on_full_card)

    def scratch_bytes(self, streams: int, longest: int, total: int) -> int:
        return 0

    def decompress(self, call: DecoderCall, stream: Stream) -> None:
        """Queue the work. Each stream gets an Lz4Status and its actual size (0 on failure)."""
        name, grid, threads, words = launch_of(call)
        stream.launch(self._module.kernels[name], grid, threads, *words)

    def unload(self) -> None:
        self._module.unload()
