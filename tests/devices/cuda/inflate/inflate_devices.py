"""Runs the inflate kernels on a list of streams, on the host or on a GPU."""

from decoder_helpers import GpuBuffers, HostBuffers
from emulator.driver import build_inflate

from damacy.devices.cuda.inflate import GzipDecoder, InflateStatus, program
from damacy.devices.cuda.inflate.launches import Spread, launches

WHOLE = Spread(most_per_call=0)
# Rounds, tiles and pieces so small that short streams cross their edges.
SMALL_TUNING = program.InflateTuning(threads=64, span_bits=64, short_span_bits=49, tile_cells=1024)
SMALL_PIECES = Spread(piece_bytes=256, least_per_stream=3, most_per_call=4000)


class Inflating:
    def decode(self, sources, sizes, is_gzip=True, spread=WHOLE):
        """`sizes` are those of the targets."""

        def decompress(call):
            for each in launches(call, is_gzip, self.tuning.threads, spread):
                self.launch(each)

        scratch_bytes = spread.scratch_bytes(len(sizes), max(sizes), sum(sizes))
        return self.run_call(decompress, InflateStatus, sources, sizes, sum(sizes), scratch_bytes)


class InflateOnHost(HostBuffers, Inflating):
    def __init__(self, tuning=program.DEFAULT_TUNING, flags=()):
        super().__init__(build_inflate(tuning, flags))
        self.tuning = tuning


class InflateOnGpu(GpuBuffers, Inflating):
    def __init__(self, tuning=program.DEFAULT_TUNING):
        super().__init__()
        self.tuning, self._decoder = tuning, GzipDecoder(self._context, tuning)

    def launch(self, launch):
        self._decoder.launch(launch, self._stream)
