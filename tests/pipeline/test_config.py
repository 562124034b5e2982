import dataclasses
import logging

import numpy as np
import pytest
import torch

import damacy
from damacy import Config, Dtype, NumaStrategy, Sample
from damacy.devices.budget import divide_budget

REQUIRED = {"samples_per_batch": 4, "sample_shape": (2, 3)}


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("samples_per_batch", 0),
        ("samples_per_batch", True),
        ("sample_shape", ()),
        ("sample_shape", (4, 0)),
        ("sample_shape", (1,) * 32),
        ("sample_shape", 4),
        ("max_gpu_memory_bytes", -1),
        ("dtype", "complex64"),
        ("device", "tpu"),
        ("device", -1),
        ("device", "cuda:-1"),
        ("device", torch.device("meta")),
        ("lookahead_samples", 3),
        ("pop_timeout_s", 0),
        ("pop_timeout_s", float("nan")),
        ("n_io_threads", 1025),
        ("metadata_io_concurrency", 4097),
        ("host_buffer_waves", 1),
        ("max_substreams_per_chunk", 65536),
        ("numa_strategy", "near"),
        ("numa_node", 0),
        ("enable_gds", "yes"),
        ("zstd_decoder", "fast"),
        ("metadata_latency", 5),
    ],
)
def test_bad_value_names_its_field(name, value):
    with pytest.raises(ValueError, match=name):
        Config(**REQUIRED | {name: value})


def test_config_is_a_frozen_keyword_dataclass():
    config = Config.default(**REQUIRED)
    assert config == Config(samples_per_batch=np.int64(4), sample_shape=[2, 3])
    assert (config.dtype, config.pop_timeout_s, config.lookahead_samples) == (Dtype.F32, 30, 8)
    assert dataclasses.replace(config, samples_per_batch=64).lookahead_samples == 128
    with pytest.raises(dataclasses.FrozenInstanceError):
        config.device = 0
    with pytest.raises(TypeError):
        Config(4, (2, 3))


def test_enums_are_coerced_from_each_spelling():
    spellings = [1, "bf16", "BF16", "bfloat16", torch.bfloat16]
    assert {Dtype.coerce(each) for each in spellings} == {Dtype.BF16}
    assert {Dtype.coerce(each) for each in ("u8", np.uint8, np.dtype("u1"))} == {Dtype.U8}
    assert [NumaStrategy.coerce(each) for each in (0, "Disabled", "pin_to")] == [0, 1, 2]


def test_torchs_spellings_of_a_device_are_accepted():
    spelled = ["cuda:1", torch.device("cuda", 1), "cuda", torch.device("cpu")]
    assert [Config(**REQUIRED, device=each).device for each in spelled] == [1, 1, None, "cpu"]


def test_none_is_no_cache():
    assert Config(**REQUIRED, host_cache_bytes=None, gpu_cache_bytes=None) == Config(**REQUIRED)


def test_sample_spellings_are_one_value():
    boxes = [[(0, 4), (2, 6)], np.s_[:4, 2:6], np.array([[0, 4], [2, 6]]), ([0, 4], slice(2, 6))]
    boxes.append([range(4), range(2, 6)])
    (sample,) = {Sample("a", box) for box in boxes}
    assert repr(sample.aabb) == "((0, 4), (2, 6))"
    with pytest.raises(dataclasses.FrozenInstanceError):
        sample.uri = "b"


@pytest.mark.parametrize(
    ("box", "error"),
    [
        (np.s_[3, 0:4], TypeError),
        ([(0.5, 4)], TypeError),
        (np.s_[0:4:2, 0:4], ValueError),
        (np.s_[0:, 0:4], ValueError),
    ],
)
def test_bad_box_names_its_axis(box, error):
    with pytest.raises(error, match="axis 0"):
        Sample("a", box)


def test_derived_budget_shows_at_the_log_level_that_was_set(caplog):
    logger = logging.getLogger("damacy")
    try:
        damacy.set_log_level(damacy.LOG_INFO)
        damacy.Pipeline(Config(**REQUIRED, device="cpu")).close()
    finally:
        logger.setLevel(logging.NOTSET)
    assert "max_gpu_memory_bytes is not set" in caplog.text
    assert damacy.max_concurrency() >= 1


@pytest.mark.parametrize("batch_bytes", [512, 1 << 20, 100 << 20, 1 << 30])
def test_a_larger_budget_never_gives_fewer_slots(batch_bytes):
    totals = [(1 << 18) + batch_bytes * quarters // 4 for quarters in range(8, 1000)]
    counts = [divide_budget(batch_bytes, 0, total).slots for total in totals]
    assert counts == sorted(counts)
    assert (counts[0], counts[-1]) == (2, 8)


@pytest.mark.parametrize(("crops", "total", "bundle"), [(2, None, 7), (16, 1 << 30, 1)])
def test_small_batches_get_long_bundles_and_waves_keep_their_memory(crops, total, bundle):
    budget = divide_budget(crops * 4 * 128**3, 0, total)
    assert budget.slot_bytes == bundle * budget.batch_bytes
    assert budget.wave_memory >= 600 << 20
    assert budget.slots * budget.slot_bytes + budget.wave_memory == budget.total_bytes
