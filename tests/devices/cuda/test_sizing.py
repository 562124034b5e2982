"""What the budget leaves for waves. No memory is allocated."""

import pytest

import damacy
from damacy.devices.budget import divide_budget
from damacy.devices.cuda import context
from damacy.devices.cuda.decoders import decoder_types
from damacy.devices.cuda.sizing import size_waves
from damacy.plan.decoding import Load
from damacy.plan.tables import Codec

KiB, MiB, GiB = 1 << 10, 1 << 20, 1 << 30


@pytest.fixture
def sizing_for(emulator):
    config = damacy.Config(samples_per_batch=1, sample_shape=(1,))
    with (gpu := context.primary(0)):
        decoders = {codec: kind(gpu) for codec, kind in decoder_types().items()}
    return lambda batch, total: size_waves(config, divide_budget(batch, 0, total), decoders, 0, 16)


def test_a_wave_in_one_gib_holds_a_whole_batch_of_16_volumes(sizing_for):
    """Their crops of 128³ touch 720 chunks on average, of 256 KiB and compressed to half."""
    _, limits, decoding = sizing_for(16 * 4 * 128**3, GiB)
    percent = decoding.codecs[Codec.ZSTD]["small_scratch_percent"]
    assert limits.work_bytes / (256 * KiB * (1 + percent / 100)) > 800
    assert limits.input_bytes / (128 * KiB) > 800


@pytest.mark.parametrize(("chunk", "total"), [(256 * MiB, GiB), (GiB - MiB, 5 * GiB)])
def test_large_zstd_chunks_that_fit_stay_on_the_gpu(sizing_for, chunk, total):
    load = Load(4, 4, 2 * chunk, 4 * chunk, chunk, 3 * chunk // 2)
    assert sizing_for(KiB, total).decoding.chunks_for_host(Codec.ZSTD, load, 1) < load.chunks
