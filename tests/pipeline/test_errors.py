"""Each error of the API: its type, its message, and whether the pipeline goes on."""

import json
import os
import time

import numpy as np
import pytest
from format_helpers import LITTLE, assert_same_bits, codec, v2_document, v3_document
from pipeline_helpers import (
    CPU,
    EMULATED,
    MiB,
    pipeline_for,
    read_whole,
    run_script,
    store,
    to_numpy,
    volume,
    write,
)

import damacy
from damacy import Config, Pipeline, Sample, Status
from damacy.devices.cuda import context

BOX = [(0, 8), (0, 8)]


@pytest.fixture
def uri(tmp_path):
    write(tmp_path / "array", volume(), (16, 16))
    return tmp_path / "array"


def described(root, document):
    name = "zarr.json" if document["zarr_format"] == 3 else ".zarray"
    return store(root, {name: json.dumps(document).encode()})


def test_statuses_count_from_zero():
    names = "OK AGAIN INVAL NOTFOUND DTYPE RANK IO DECODE CUDA OOM BUDGET SHUTDOWN"
    assert [(each.value, each.name) for each in Status] == list(enumerate(names.split()))
    assert issubclass(damacy.DamacyError, RuntimeError)


def test_default_device_without_a_context_is_refused():
    script = """
        import damacy
        try:
            damacy.Pipeline(damacy.Config(samples_per_batch=1, sample_shape=[1]))
        except damacy.InvalidArgument as error:
            print(error.what, error)
    """
    assert run_script(script).stdout.startswith("create device=None takes")


def test_gpu_that_does_not_exist_is_refused():
    with pytest.raises(damacy.InvalidArgument, match="device=99"):
        Pipeline(Config(samples_per_batch=1, sample_shape=[1], device=99))


def test_context_of_another_gpu_is_refused_or_warned_of(emulator, monkeypatch):
    monkeypatch.setattr(emulator, "gpus", 2)
    with context.primary(1):
        with pytest.raises(damacy.InvalidArgument, match="context is on GPU 1"):
            pipeline_for(EMULATED, [1])
        monkeypatch.setenv("LOCAL_RANK", "0")
        config = Config(samples_per_batch=1, sample_shape=[1], max_gpu_memory_bytes=MiB)
        with pytest.warns(UserWarning, match="LOCAL_RANK=0"), Pipeline(config) as pipeline:
            assert pipeline.device == 1
        monkeypatch.delenv("LOCAL_RANK")
        with pytest.warns(UserWarning, match="2 GPUs are visible") as caught:
            Pipeline(config).close()
        assert caught[0].filename == __file__


def test_auto_takes_the_local_ranks_gpu(emulator, monkeypatch):
    monkeypatch.setenv("LOCAL_RANK", "1")
    config = Config(samples_per_batch=1, sample_shape=[1], max_gpu_memory_bytes=MiB, device="auto")
    for gpus, expected in (2, 1), (0, "cpu"):
        monkeypatch.setattr(emulator, "gpus", gpus)
        with Pipeline(config) as pipeline:
            assert pipeline.device == expected


@pytest.mark.parametrize("variable", ["SLURM_LOCALID", "OMPI_COMM_WORLD_LOCAL_RANK"])
def test_auto_takes_the_local_ranks_gpu_under_srun_or_mpirun(emulator, monkeypatch, variable):
    monkeypatch.setattr(emulator, "gpus", 2)
    monkeypatch.delenv("LOCAL_RANK", raising=False)
    monkeypatch.setenv(variable, "1")
    config = Config(samples_per_batch=1, sample_shape=[1], max_gpu_memory_bytes=MiB, device="auto")
    with Pipeline(config) as pipeline:
        assert pipeline.device == 1


def test_host_cache_over_the_machine_is_out_of_memory():
    with pytest.raises(damacy.OutOfMemory, match="host_cache_bytes"):
        pipeline_for(CPU, [1], host_cache_bytes=2**60)


def test_batch_over_the_budget_is_refused(device):
    with pytest.raises(damacy.BudgetExceeded, match="2 x 67108864 for output") as caught:
        pipeline_for(device, (256, 256, 256))
    assert (caught.value.status, caught.value.what) == (Status.BUDGET, "create")


def test_budget_over_the_machine_is_out_of_memory(device):
    with pytest.raises(damacy.OutOfMemory, match="max_gpu_memory_bytes"):
        pipeline_for(device, (2**24, 2**24), max_gpu_memory_bytes=2**60)


@pytest.mark.parametrize(
    ("box", "error"), [([(0, 8)], damacy.RankMismatch), ([(0, 8), (0, 9)], damacy.InvalidArgument)]
)
def test_bad_box_drops_its_iterator_and_is_not_terminal(uri, box, error):
    with pipeline_for(CPU, (8, 8)) as pipeline:
        with pytest.raises(error) as caught:
            pipeline.push([Sample(uri, box), Sample(uri, BOX)])
        assert caught.value.what == "push"
        assert not pipeline.pending

        pipeline.push([*[Sample(uri, BOX)] * 200, Sample(uri, box), Sample(uri, BOX)])
        popped = 0
        with pytest.raises(error):
            while True:
                pipeline.pop().release()
                popped += 1
        assert popped + sum(1 for _ in pipeline) == 200


def terminal_cases(root):
    write(root / "cube", volume((8, 8, 8)), (8, 8, 8))
    write(root / "wide", volume(dtype="float64"), (32, 48))
    write(root / "short", volume(), (16, 16), [LITTLE])
    os.truncate(root / "short/c/0/0", 100)
    write(root / "folder", volume(), (16, 16), box=slice(16, None))
    (root / "folder/c/0/0").mkdir(parents=True)
    described(root / "text", v3_document(data_type="string"))
    return {
        "absent": (damacy.NotFound, "absent holds no zarr.json"),
        "cube": (damacy.RankMismatch, "cube has shape"),
        "text": (damacy.DtypeMismatch, "string"),
        "wide": (damacy.BudgetExceeded, "max_chunk_uncompressed_bytes=4096"),
        "short": (damacy.DecodeError, "short/c/0/0"),
        "folder": (damacy.StorageError, "folder/c/0/0"),
        "array": (damacy.InvalidArgument, "outside .*array, of shape"),
    }


@pytest.mark.parametrize("case", ["absent", "cube", "text", "wide", "short", "folder", "array"])
def test_terminal_error_follows_every_good_batch(device, uri, case):
    error, message = terminal_cases(uri.parent)[case]
    bad = Sample(uri.parent / case, [(25, 33), (0, 8)] if case == "array" else BOX)
    with pipeline_for(device, (8, 8), max_chunk_uncompressed_bytes=4096) as pipeline:
        pipeline.push([*[Sample(uri, BOX)] * 5, bad, Sample(uri, BOX)])
        for batch in pipeline.batches(5):
            with batch:
                assert_same_bits(to_numpy(device, batch)[0], volume()[:8, :8].astype(np.float32))
        for _ in range(2):
            with pytest.raises(error, match=message) as caught:
                pipeline.pop()
            assert caught.value.what == "pop"
        with pytest.raises(damacy.ShutdownError):
            pipeline.push([])


@pytest.mark.parametrize("start", [-1, 2**63, -(2**70)])
def test_box_far_outside_is_refused(uri, start):
    with pipeline_for(CPU, (8, 8)) as pipeline, pytest.raises(damacy.InvalidArgument):
        pipeline.push([Sample(uri, [(start, start + 8), (0, 8)])])
        pipeline.pop()


@pytest.mark.parametrize(
    ("document", "error", "name"),
    [
        (v3_document(data_type="complex64"), damacy.DtypeMismatch, "complex64"),
        (v2_document(dtype="<U4"), damacy.DtypeMismatch, "U4"),
        (v2_document(dtype=[["a", "<i4"]]), damacy.DtypeMismatch, "struct"),
        (v3_document(codecs=[LITTLE, codec("future")]), damacy.DecodeError, "future"),
        (v2_document(filters=[{"id": "pickle"}]), damacy.DecodeError, "pickle"),
    ],
)
def test_unsupported_is_refused_by_name(tmp_path, document, error, name):
    with pytest.raises(error, match=name):
        read_whole(CPU, described(tmp_path, document), (8, 12))


def test_unknown_scheme_is_refused():
    with pytest.raises(damacy.InvalidArgument, match="ftp://"):
        read_whole(CPU, "ftp://127.0.0.1/array", (8, 8))


def test_pop_without_a_whole_batch_says_why(device, uri):
    with pipeline_for(device, (8, 8), 2, pop_timeout_s=0.05) as pipeline:
        with pytest.raises(damacy.TryAgain):
            pipeline.pop()
        pipeline.push([Sample(uri, BOX)])
        with pytest.raises(damacy.PoolStarved, match="partial, with 1 of 2") as caught:
            pipeline.pop()
        assert caught.value.status == Status.SHUTDOWN
        pipeline.push([Sample(uri, BOX)])
        assert pop_patiently(pipeline).info.shape == (2, 8, 8)


def pop_patiently(pipeline):
    deadline = time.monotonic() + 60
    while True:
        try:
            return pipeline.pop()
        except damacy.PoolStarved as error:
            if "storage is slow" not in str(error) or time.monotonic() > deadline:
                raise


def test_starved_pop_names_held_slots(device, uri):
    with pipeline_for(device, (8, 8), pop_timeout_s=0.05) as pipeline:
        pipeline.push([Sample(uri, BOX)] * 20)
        held = []
        with pytest.raises(damacy.PoolStarved, match="slots are held"):
            while True:
                held.append(pop_patiently(pipeline))
        count = len(held)
        held.clear()
        assert pop_patiently(pipeline).info.batch_id == count


def test_starved_pop_names_slow_storage(uri):
    latency = damacy.LatencyModel(baseline_ns=10**12)
    with pipeline_for(CPU, (8, 8), pop_timeout_s=0.05, metadata_latency=latency) as pipeline:
        pipeline.push([Sample(uri, BOX)])
        with pytest.raises(damacy.PoolStarved, match="storage is slow"):
            pipeline.pop()


def test_closed_pipeline_gives_shutdown_errors(device):
    pipeline = pipeline_for(device, (8, 8))
    assert pipeline.device == device.setting
    pipeline.close()
    pipeline.close()
    calls = [pipeline.pop, pipeline.stats, pipeline.stats_reset, lambda: pipeline.device]
    for call in *calls, lambda: pipeline.push([]):
        with pytest.raises(damacy.ShutdownError, match="closed"):
            call()


def test_control_characters_in_a_path_stay_text(tmp_path):
    with pytest.raises(damacy.NotFound) as caught:
        read_whole(CPU, tmp_path / "a\x1b[2Jb", (8, 8))
    assert "a\\x1b[2Jb" in str(caught.value)
