"""Runs the zstd kernels on a list of streams, on the host or on a GPU."""

from decoder_helpers import GpuBuffers, HostBuffers
from emulator.driver import build_zstd

from damacy.devices.cuda import zstd
from damacy.devices.cuda.zstd import program
from damacy.devices.cuda.zstd.launches import launches
from damacy.devices.cuda.zstd.spreading import DEFAULT_SPREADING, Spreading


def spreading_all(segment_log):
    """Every stream takes the way of large ones, in segments of this size."""
    return Spreading(1, 0, segment_log, segment_log, full_width=1 << 14)


class ZstdDecoding:
    def decode(self, sources, sizes, total=None, spreading=DEFAULT_SPREADING, spare_bytes=0):
        """`sizes` are those of the targets. With `spare_bytes` of scratch, passes are fewer."""

        def decompress(call):
            for each in launches(call, program.DEFAULT_TUNING, spreading):
                self.launch(each)

        total = sum(sizes) if total is None else total
        scratch_bytes = zstd.scratch_bytes(len(sizes), max(sizes), total, spreading) + spare_bytes
        return self.run_call(decompress, zstd.ZstdStatus, sources, sizes, total, scratch_bytes)


class Host(HostBuffers, ZstdDecoding):
    def __init__(self, flags=()):
        super().__init__(build_zstd(flags=flags))


class Gpu(GpuBuffers, ZstdDecoding):
    def __init__(self):
        super().__init__()
        with self._context:
            self._decoder = zstd.ZstdDecoder(self._context)

    def launch(self, launch):
        self._decoder.launch(launch, self._stream)
