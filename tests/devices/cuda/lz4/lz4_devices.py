"""Runs the LZ4 kernel on a list of streams, on the host or on a GPU."""

from decoder_helpers import GpuBuffers, HostBuffers
from emulator.driver import build_lz4

from damacy.devices.cuda.lz4 import Lz4Decoder, Lz4Status
from damacy.devices.cuda.lz4.decoder import launch_of


class Lz4Decoding:
    def decode(self, sources, sizes):
        """`sizes` are those of the targets."""
        return self.run_call(self.decompress, Lz4Status, sources, sizes, sum(sizes), 0)


class Host(HostBuffers, Lz4Decoding):
    def __init__(self, flags=()):
        super().__init__(build_lz4(flags))

    def decompress(self, call):
        self.launch(launch_of(call))


class Gpu(GpuBuffers, Lz4Decoding):
    def __init__(self):
        super().__init__()
        with self._context:
            self._decoder = Lz4Decoder(self._context)

    def decompress(self, call):
        self._decoder.decompress(call, self._stream)
