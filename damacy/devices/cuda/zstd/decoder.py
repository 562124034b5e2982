"""The decoder's kernels, loaded in a context."""

from __future__ import annotations

from damacy.devices.cuda.context import architecture
from damacy.devices.cuda.driver import Context, Stream, result_of
from damacy.devices.cuda.zstd import program
from damacy.devices.cuda.zstd.launches import Launch, ZstdCall, launches


class Decoder:
    """Decodes zstd streams on the GPU. Make and use it with its context current."""

    def __init__(self, context: Context, tuning: program.Tuning = program.DEFAULT_TUNING) -> None:
        self.tuning = tuning
        image = program.compile_for(architecture(context), tuning)
        module = result_of("cuModuleLoadData", image, waits=True)
        self.unload = context.on_release(self, "cuModuleUnload", module, waits=True)
        self._kernels = {
            name: result_of("cuModuleGetFunction", module, name.encode(), waits=True)
            for name in program.KERNELS
        }

    def decompress(self, call: ZstdCall, stream: Stream) -> None:
        """Queues the work. Every stream gets a Status and an actual size (0 on failure)."""
        for each in launches(call, self.tuning):
            self.launch(each, stream)

    def launch(self, launch: Launch, stream: Stream) -> None:
        stream.launch(self._kernels[launch.kernel], launch.grid, launch.threads, *launch.words)
