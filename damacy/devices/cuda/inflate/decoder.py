"""The decoder's kernels, loaded in a context."""

from __future__ import annotations

import threading
from typing import ClassVar

from damacy.devices.cuda.context import architecture
from damacy.devices.cuda.decoder import Decoder, DecoderCall, Launch
from damacy.devices.cuda.driver import Context, Module, Stream
from damacy.devices.cuda.inflate import program
from damacy.devices.cuda.inflate.launches import DEFAULT_SPREAD, Spread, launches

_COMPILING = threading.Lock()  # gzip and zlib have one program, and are asked side by side

# Fitted to tests/benchmarks/inflate_decoder.py. Seconds for each decoded and each stored byte:
_ALONE = 1 / 0.9e9, 1 / 0.4e9  # of one thread block on an idle card
_FULL_CARD = 1 / 280e9, 1 / 100e9
_USUAL_BLOCK_BYTES = 32 << 10  # stored; no piece is shorter than a block
_SEARCH_S, _LINK_S = 1e-3, 5e-6  # for a call, and for each piece of a stream


class InflateDecoder(Decoder):
    """Decodes deflate streams, with their header and trailer, on the GPU."""

    max_stream_bytes = 1 << 30
    is_safe = True
    compiles_on_first_use = True
    is_gzip: ClassVar[bool]

    def __init__(
        self,
        context: Context,
        tuning: program.InflateTuning = program.DEFAULT_TUNING,
        spread: Spread = DEFAULT_SPREAD,
    ) -> None:
        self._context, self._tuning, self._spread = context, tuning, spread
        self._module: Module | None = None

    @classmethod
    def compile(cls, sm: int) -> None:
        with _COMPILING:
            program.compile_for(sm, program.DEFAULT_TUNING)

    @classmethod
    def seconds(cls, streams: int, stored: int, decoded: int) -> float:
        coded = stored if stored < decoded else 0  # else its blocks are only copied
        alone = decoded * _ALONE[0] + coded * _ALONE[1]
        together = streams * (decoded * _FULL_CARD[0] + coded * _FULL_CARD[1])
        pieces = DEFAULT_SPREAD.of_stream(max(streams, 1), decoded, streams * decoded)
        pieces = min(pieces, stored // _USUAL_BLOCK_BYTES)
        if pieces < program.LEAST_PIECES_FOUND:
            return max(alone, together)
        return _SEARCH_S + pieces * _LINK_S + 2 * max(alone / pieces, together)

    def scratch_bytes(self, streams: int, longest: int, total: int) -> int:
        return self._spread.scratch_bytes(streams, longest, total)

    def launches(self, call: DecoderCall) -> list[Launch]:
        return launches(call, self.is_gzip, self._tuning.threads, self._spread)

    def decompress(self, call: DecoderCall, stream: Stream) -> None:
        """Queue the work. Each stream gets an InflateStatus and its actual size (0 on failure)."""
        for each in self.launches(call):
            self.launch(each, stream)

    def launch(self, launch: Launch, stream: Stream) -> None:
        if not self._module:
            image = program.compile_for(architecture(self._context), self._tuning)
            self._module = Module(self._context, image, program.KERNELS)
        kernel = self._module.kernels[launch.kernel]
        stream.launch(kernel, launch.grid, launch.threads, *launch.words)

    def unload(self) -> None:
        if self._module:
            self._module.unload()


class GzipDecoder(InflateDecoder):
    is_gzip = True


class ZlibDecoder(InflateDecoder):
    is_gzip = False
