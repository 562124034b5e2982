"""Chooses how many of a batch's chunks the host's cores decode, while the GPU decodes the rest.

A GPU needs many streams at once, unless its decoder can spread a long one. A core needs only one.
"""

from __future__ import annotations

from damacy.devices.cuda.decoder import Decoder
from damacy.plan.decoding import Load
from damacy.plan.tables import Codec

SMALL_STREAM_BYTES = 256 << 10  # a GPU ends these within milliseconds, however few they are

# A core takes a time for each stored byte, and one for each decoded byte. These are bytes a second
# with 16 cores at work on large chunks, when memory bounds the latter.
_CORE_RATES = {Codec.ZSTD: (0.6e9, 2.7e9), Codec.GZIP: (0.27e9, 1.6e9), Codec.ZLIB: (0.27e9, 1.6e9)}
_LIGHT_CODEC_RATES = 4e9, 2.5e9  # such as LZ4's
_READ_RATE = 3e9  # of a core that copies from the page cache, as it must for the GPU too
_BATCHES_IN_A_WAVE = 8  # at most, with the usual read-ahead
_SHARES = 4  # the host takes some quarters of the chunks
_WORTH_CORES = 1.25  # times faster; else they are left to the training


def faster_on_host(
    codec: Codec,
    decoder: type[Decoder],
    load: Load,
    batches: int,
    wave: tuple[int, int],
    cores: int,
) -> int:
    """Return how many of the load's chunks the host should take, so that it ends soonest.

    `wave` has the `input_bytes` and `work_bytes` of the GPU's Limits.
    """
    stored, decoded = max(load.stored_bytes, 1) / load.chunks, load.decoded_bytes / load.chunks
    streams = load.streams / load.chunks
    # About as much scratch as decoded bytes lies in a wave.
    in_a_wave = max(1, min(wave[0] / stored, wave[1] / (2 * decoded)))
    stored_rate, decoded_rate = _CORE_RATES.get(codec, _LIGHT_CODEC_RATES)
    core_seconds = stored / stored_rate + decoded / decoded_rate

    def seconds(on_host: int) -> float:
        host = (on_host * core_seconds + load.stored_bytes / _READ_RATE) / cores
        on_gpu = load.chunks - on_host
        if not on_gpu:
            return host
        together = max(1, min(on_gpu / batches * _BATCHES_IN_A_WAVE, in_a_wave))
        sizes = int(stored / streams), int(decoded / streams)
        return max(host, decoder.seconds(round(together * streams), *sizes) * on_gpu / together)

    times = {n: seconds(n) for n in (load.chunks * part // _SHARES for part in range(_SHARES + 1))}
    enough = _WORTH_CORES * min(times.values())
    return min(n for n, each in times.items() if each <= enough)
