"""The decoder's kernels, loaded in a context."""

from __future__ import annotations

import math
from collections.abc import Callable

from damacy.devices.cuda.context import architecture
from damacy.devices.cuda.decoder import Decoder, DecoderCall, Launch
from damacy.devices.cuda.driver import Context, Module, Stream
from damacy.devices.cuda.host_share import SMALL_STREAM_BYTES
from damacy.devices.cuda.zstd import program
from damacy.devices.cuda.zstd.launches import launches, scratch_bytes
from damacy.devices.cuda.zstd.spreading import DEFAULT_SPREADING

# Fitted to the calls in docs/zstd.md. Each pair is in stored, and in decoded, bytes a second.
_BLOCK_RATES = 65e6, 800e6  # of the entropy stage, which takes a block serially
_STREAM_RATES = 0.7e9, 1.8e9  # of one thread block
_CARD_RATES = 85e9, 400e9
_SPREAD_RATES = 90e9, 160e9
_PARSE_RATE = 100e9  # decoded, of a stream that is spread
_BLOCK_BYTES = 128 << 10
_PART_BYTES = 132 << 20  # fill an H100 once, for about as long as it idles between two steps


class ZstdDecoder(Decoder):
    """Decodes zstd streams on the GPU. Make and use it with its context current."""

    max_stream_bytes = program.MAX_STREAM_BYTES - 1
    large_stream_bytes = DEFAULT_SPREADING.least_bytes - 1
    is_safe = True

    def __init__(self, context: Context, tuning: program.Tuning = program.DEFAULT_TUNING) -> None:
        self.tuning = tuning
        image = program.compile_for(architecture(context), tuning)
        self._module = Module(context, image, program.KERNELS)

    @classmethod
    def compile(cls, sm: int) -> None:
        program.compile_for(sm, program.DEFAULT_TUNING)

    @classmethod
    def seconds(cls, streams: int, stored: int, decoded: int) -> float:
        def for_a_stream(rates: tuple[float, float]) -> float:
            return stored / rates[0] + decoded / rates[1]

        entropy = for_a_stream(_BLOCK_RATES) / max(1, decoded / _BLOCK_BYTES)
        if decoded >= DEFAULT_SPREADING.least_bytes_in(streams * decoded):
            return decoded / _PARSE_RATE + entropy + streams * for_a_stream(_SPREAD_RATES)
        return max(entropy + for_a_stream(_STREAM_RATES), streams * for_a_stream(_CARD_RATES))

    def scratch_bytes(self, streams: int, longest: int, total: int) -> int:
        return scratch_bytes(streams, longest, total)

    def unload(self) -> None:
        self._module.unload()

    def decompress(self, call: DecoderCall, stream: Stream) -> None:
        """Queues the work. Every stream gets a Status and an actual size (0 on failure)."""
        is_paced = call.longest <= SMALL_STREAM_BYTES  # a longer one outlasts an idle time
        await_idle_gpu = call.await_idle_gpu if is_paced else None
        for each in launches(call, self.tuning):
            if await_idle_gpu and each.kernel == "zstd_execute":
                self._execute_in_parts(each, call.total, await_idle_gpu, stream)
                await_idle_gpu = None  # a second turn has little to do
            else:
                self.launch(each, stream)

    def launch(self, launch: Launch, stream: Stream) -> None:
        kernel = self._module.kernels[launch.kernel]
        stream.launch(kernel, launch.grid, launch.threads, *launch.words)

    def _execute_in_parts(
        self, whole: Launch, total: int, await_idle_gpu: Callable[[], bool], stream: Stream
    ) -> None:
        """This kernel leaves no room for the program's, while the others run beside those."""
        streams, first = whole.grid[0], 0
        usual = math.ceil(streams / max(math.ceil(total / _PART_BYTES), 1))
        while left := streams - first:
            count = min(usual, left) if await_idle_gpu() else left
            self.launch(whole._replace(grid=(count, 1), words=(*whole.words[:-1], first)), stream)
            first += count
