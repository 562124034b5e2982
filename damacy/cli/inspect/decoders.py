"""Who decodes an array's chunks, as far as that can be told without a GPU."""

from __future__ import annotations

from damacy.agent.fair_share import core_share
from damacy.cli.terminal import bytes_text
from damacy.devices.cpu.device import SMALL_CHUNK_BYTES
from damacy.devices.cuda.decoders import decoder_types
from damacy.devices.cuda.host_share import SMALL_STREAM_BYTES, faster_on_host
from damacy.formats.metadata import ArrayMetadata, Compression
from damacy.plan.decoding import Decoding, Load, host_decoding
from damacy.plan.tables import Codec
from damacy.store.catalog.arrays import chunk_bytes, stream_codec

_USUAL_WAVE = 160 << 20, 660 << 20  # its input and its work, in the least default budget
_IN_PYTHON = "the host stage, with Python codecs"


def decoder_beside_gpu(metadata: ArrayMetadata) -> str:
    codec = stream_codec(metadata)
    if codec is None:
        return _IN_PYTHON
    decoder = decoder_types().get(codec)
    if not decoder and codec is not Codec.COPY:
        return f"the host stage, since the GPU has no decoder for {codec.name.lower()}"
    if not decoder or chunk_bytes(metadata) <= SMALL_STREAM_BYTES:
        return "the GPU"
    is_one_stream = metadata.encoding.compression is not Compression.BLOSC
    if is_one_stream and chunk_bytes(metadata) > decoder.max_stream_bytes:
        return f"the host stage, since chunks exceed {bytes_text(decoder.max_stream_bytes)}"
    return "the GPU, or the host stage where that is faster or the budget is too small"


def decoder_on_cpu(metadata: ArrayMetadata) -> str:
    if stream_codec(metadata) is None:
        return _IN_PYTHON
    if (
        metadata.encoding.compression is Compression.NONE
        or chunk_bytes(metadata) <= SMALL_CHUNK_BYTES
    ):
        return "the CPU device"
    return "the CPU device, or the host stage where a batch has too few chunks for the cores"


class GpuChoice:
    """Stands in for a GPU beside this machine's cores, while single crops are planned.

    It counts the chunks that the host would take if `batch_size` such crops made a batch.
    """

    def __init__(self, batch_size: int) -> None:
        self.chunks_on_host = 0.0
        self._batch_size = batch_size
        codecs = host_decoding().codecs
        codecs[Codec.COPY + 1 :] = 0
        for codec, decoder in decoder_types().items():
            codecs[codec] = decoder.max_stream_bytes, SMALL_STREAM_BYTES, 0, 0, 0
        self.decoding = Decoding(codecs, self._count)

    def _count(self, number: int, load: Load, batches: int) -> int:
        codec, size = Codec(number), self._batch_size
        decoder = decoder_types()[codec]
        if load.longest_stream > decoder.max_stream_bytes:
            return load.chunks
        batch = Load._make([*(size * total for total in load[:4]), *load[4:]])
        taken = faster_on_host(codec, decoder, batch, batches, _USUAL_WAVE, core_share())
        self.chunks_on_host += taken / size
        return 0
