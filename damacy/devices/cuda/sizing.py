"""Sizes the arena and its waves from the budget, and tells the planner which streams fit them."""

from __future__ import annotations

from typing import NamedTuple

from damacy.config import Config
from damacy.devices.budget import Budget
from damacy.devices.cuda.arena import PADDING, Arena
from damacy.devices.cuda.decoder import Decoder
from damacy.devices.cuda.decoders import Decoders
from damacy.devices.cuda.host_share import SMALL_STREAM_BYTES, faster_on_host
from damacy.plan.decoding import Decoding, Load, host_decoding
from damacy.plan.tables import Codec, Limits

_MAX_ARENA_BYTES = 6 << 30  # larger waves decode no faster
_DRIVER_BYTES = 32 << 20  # left in the budget for loaded code, and for the driver's rounding up
_USUAL_RATIO = 1.7  # data that compresses so well fills a wave's input and the rest together
_MAX_WAVE_INPUT_BYTES = 384 << 20
_ORDINARY_STREAM_BYTES = 4 << 20  # every wave keeps the scratch for one such
_MANY_STREAMS_BYTES = 1 << 28
_DEFLATE = Codec.GZIP, Codec.ZLIB
_PAGE = 4096


class Sizing(NamedTuple):
    arena: Arena
    limits: Limits
    decoding: Decoding


def usable_bytes(budget: Budget) -> int:
    return budget.wave_memory - min(_DRIVER_BYTES, budget.wave_memory // 8)


def size_waves(
    config: Config, budget: Budget, decoders: Decoders, twin_waves: int, cores: int
) -> Sizing:
    """`twin_waves` are those that GPUDirect Storage reads ahead into, if it is on."""
    usual_scratch = _scratch_share(decoders[Codec.ZSTD], SMALL_STREAM_BYTES)
    input_share = 1 / (2 + _USUAL_RATIO * (1 + usual_scratch))
    twin_share = max(twin_waves * input_share, 0.5) if twin_waves else 0
    nbytes = min(int(usable_bytes(budget) / (1 + twin_share)), _MAX_ARENA_BYTES) // _PAGE * _PAGE
    wave_input = min(int(nbytes * input_share), _MAX_WAVE_INPUT_BYTES) // _PAGE * _PAGE

    codecs, min_scratch = host_decoding().codecs, 0
    codecs[Codec.COPY + 1 :] = 0
    for codec, decoder in decoders.items():
        if codec in _DEFLATE and config.gpu_deflate is False:
            continue
        longest = _ordinary_stream_bytes(decoder, nbytes, wave_input)
        min_scratch = max(min_scratch, decoder.scratch_bytes(1, longest, longest))
        sizes = decoder.large_stream_bytes, SMALL_STREAM_BYTES
        percents = [int(100 * _scratch_share(decoder, size)) + 1 for size in sizes]
        per_stream = decoder.scratch_bytes(1, 256, 256)
        codecs[codec] = longest, min(longest, SMALL_STREAM_BYTES), *percents, per_stream

    alone = nbytes - min_scratch - PADDING
    limits = Limits(
        input_bytes=wave_input,
        work_bytes=nbytes - 2 * wave_input - PADDING,
        chunks=config.max_chunks_per_wave or 1 << 20,
        lone_input_bytes=alone,
        lone_decoded_bytes=alone,
        lone_total_bytes=alone,
        safe_codecs=sum(decoder.is_safe << codec for codec, decoder in decoders.items()),
    )
    forced = _DEFLATE if config.gpu_deflate else ()

    def chunks_for_host(number: int, load: Load, batches: int) -> int:
        codec, longest = Codec(number), load.longest_stream
        decoder = decoders[codec]
        if longest > codecs["stream_bytes"][codec]:
            if longest > decoder.max_stream_bytes:
                return load.chunks
            # A full wave has what the planner reserved, and else the room of the next one's input.
            shared = longest * int(codecs["scratch_percent"][codec]) // 100 + wave_input
            lone = nbytes - PADDING - load.largest_chunk
            if decoder.scratch_bytes(1, longest, longest) > min(shared, lone):
                return load.chunks
        if codec in forced:
            return 0
        return faster_on_host(codec, type(decoder), load, batches, limits[:2], cores)

    return Sizing(Arena(nbytes, wave_input, min_scratch), limits, Decoding(codecs, chunks_for_host))


def _scratch_share(decoder: Decoder, longest: int) -> float:
    """Return the scratch for each decoded byte, in a call with many streams of this size."""
    total = _MANY_STREAMS_BYTES
    return decoder.scratch_bytes(total // longest, longest, total) / total


def _ordinary_stream_bytes(decoder: Decoder, arena_bytes: int, wave_input: int) -> int:
    longest = min(_ORDINARY_STREAM_BYTES, decoder.max_stream_bytes, arena_bytes // 8)
    while longest > 1 and decoder.scratch_bytes(1, longest, longest) > wave_input:
        longest //= 2
    return longest
