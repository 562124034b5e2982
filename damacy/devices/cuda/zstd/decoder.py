"""The decoder's kernels, loaded in a context."""

from __future__ import annotations

from damacy.devices.cuda.context import architecture
from damacy.devices.cuda.decoder import Decoder, DecoderCall, Launch
from damacy.devices.cuda.driver import Context, Stream, result_of
from damacy.devices.cuda.zstd import program
from damacy.devices.cuda.zstd.launches import launches, scratch_bytes
from damacy.devices.cuda.zstd.spreading import DEFAULT_SPREADING

# Decoded bytes a second: of one thread block, of a full card, and of streams that are spread.
_STREAM_RATE, _CARD_RATE, _SPREAD_RATE = 700e6, 120e9, 60e9
_BLOCK_RATE, _BLOCK_BYTES = 125e6, 128 << 10  # the entropy stage takes a block serially


class ZstdDecoder(Decoder):
    """Decodes zstd streams on the GPU. Make and use it with its context current."""

    max_stream_bytes = program.MAX_STREAM_BYTES - 1
    large_stream_bytes = DEFAULT_SPREADING.least_bytes - 1
    is_safe = True

    def __init__(self, context: Context, tuning: program.Tuning = program.DEFAULT_TUNING) -> None:
        self.tuning = tuning
        image = program.compile_for(architecture(context), tuning)
        module = result_of("cuModuleLoadData", image, waits=True)
        self._unload = context.on_release(self, "cuModuleUnload", module, waits=True)
        self._kernels = {
            name: result_of("cuModuleGetFunction", module, name.encode(), waits=True)
            for name in program.KERNELS
        }

    @classmethod
    def compile(cls, sm: int) -> None:
        program.compile_for(sm, program.DEFAULT_TUNING)

    @classmethod
    def seconds(cls, streams: int, stored: int, decoded: int) -> float:
        total, entropy = streams * decoded, min(decoded, _BLOCK_BYTES) / _BLOCK_RATE
        if decoded >= DEFAULT_SPREADING.least_bytes_in(total):
            return entropy + total / _SPREAD_RATE
        return max(entropy + decoded / _STREAM_RATE, total / _CARD_RATE)

    def scratch_bytes(self, streams: int, longest: int, total: int) -> int:
        return scratch_bytes(streams, longest, total)

    def unload(self) -> None:
        self._unload()

    def decompress(self, call: DecoderCall, stream: Stream) -> None:
        """Queues the work. Every stream gets a Status and an actual size (0 on failure)."""
        for each in launches(call, self.tuning):
            self.launch(each, stream)

    def launch(self, launch: Launch, stream: Stream) -> None:
        stream.launch(self._kernels[launch.kernel], launch.grid, launch.threads, *launch.words)
