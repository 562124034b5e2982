"""On the emulator: which calls are made while the program captures a CUDA graph, and in what order.

test_streams.py has the same on a GPU, with the frameworks.
"""

import ctypes
import gc
import itertools
import sys
import types
import warnings

import numpy as np
import pytest
from emulator.driver import GLOBAL_MODE
from format_helpers import LITTLE, ZSTD
from pipeline_helpers import EMULATED, pipeline_for, write

import damacy
from damacy.devices.cuda import context, driver, program_streams

pytestmark = pytest.mark.filterwarnings("error")  # as pytest reports an error in a C callback

WIDTH, COUNT = 1 << 16, 12
TWO_SLOTS = 5 * 4 * WIDTH  # a budget of five batches


@pytest.fixture(scope="module")
def uri(tmp_path_factory):
    """Row i holds the number i."""
    values = np.arange(COUNT, dtype=np.uint8).repeat(WIDTH).reshape(COUNT, -1)
    write(root := tmp_path_factory.mktemp("rows"), values, (1, WIDTH // 4), [LITTLE, ZSTD])
    return root


@pytest.fixture
def new_stream(emulator):
    gpu = context.primary(0)

    def new_stream():
        with gpu:
            return driver.Stream(gpu)

    return new_stream


def on_two_slots(uri):
    pipeline = pipeline_for(EMULATED, (1, WIDTH), max_gpu_memory_bytes=TWO_SLOTS)
    pipeline.push(damacy.Sample(uri, [(i, i + 1), (0, WIDTH)]) for i in range(COUNT))
    return pipeline


def read_late(emulator, stream, batch, seen):
    voxel = ctypes.c_float.from_address(batch.info.device_ptr)
    emulator.streams[stream.handle].append(lambda: seen.append(voxel.value))


def test_the_emulator_notices_a_ruined_capture(emulator, new_stream):
    captured, other = new_stream(), new_stream()
    with pytest.raises(AssertionError, match="Synchronize"), emulator.capture(captured.handle):
        other.synchronize()


@pytest.mark.parametrize("names_stream", ["never", "on export", "on release"])
def test_a_pipelines_whole_life_spares_a_capture(emulator, new_stream, uri, names_stream):
    stream, seen, before = new_stream(), [], emulator.allocated_bytes
    torch_like = types.SimpleNamespace(cuda_stream=stream.handle)
    with emulator.capture(stream.handle):
        with on_two_slots(uri) as pipeline:
            for batch in pipeline:
                capsule = batch.__dlpack__(stream=stream.handle if "export" in names_stream else 1)
                seen.append(ctypes.c_float.from_address(batch.info.device_ptr).value)
                batch.release(torch_like if "release" in names_stream else None)
        del capsule
    assert seen == list(range(COUNT))
    assert (emulator.capture_mode, emulator.allocated_bytes) == (GLOBAL_MODE, before)


def test_a_loaders_whole_life_spares_a_capture(emulator, new_stream, uri):
    stream, settings = new_stream(), {"output": "numpy", "max_gpu_memory_bytes": TWO_SLOTS}
    tiles = damacy.Tiles(uri, (1, WIDTH))
    with emulator.capture(stream.handle), damacy.Loader(tiles, 1, device=0, **settings) as loader:
        assert [batch["image"].max() for batch in loader] == list(range(COUNT))


def test_reads_from_before_a_capture_on_their_stream_are_waited_for(emulator, new_stream, uri):
    stream, seen = new_stream(), []
    with on_two_slots(uri) as pipeline:
        batch = pipeline.pop()
        read_late(emulator, stream, batch, seen)
        with emulator.capture(stream.handle):
            batch.release(types.SimpleNamespace(cuda_stream=stream.handle))
            for batch in pipeline.batches(3):
                batch.release()
        stream.synchronize()
    assert seen == [0]


def test_a_destroyed_streams_handle_is_not_used(new_stream, uri):
    with on_two_slots(uri) as pipeline:
        for step, batch in enumerate(pipeline):
            with batch:
                batch.__dlpack__(stream=new_stream().handle)
                assert ctypes.c_float.from_address(batch.info.device_ptr).value == step


def test_streams_of_torchs_pool_are_waited_for(emulator, new_stream, uri, monkeypatch):
    pools = {priority: [new_stream() for _ in range(3)] for priority in (0, -1)}
    turns = {priority: itertools.cycle(pool) for priority, pool in pools.items()}

    class Stream:
        priority_range = staticmethod(lambda: (0, -1))

        def __init__(self, gpu, priority):
            self.cuda_stream, self.device_index = next(turns[priority]).handle, gpu

    cuda = types.SimpleNamespace(Stream=Stream, is_initialized=lambda: True)
    monkeypatch.setitem(sys.modules, "torch.cuda", cuda)
    monkeypatch.setattr(program_streams, "ignored", set())
    streams, seen = [*pools[0], *pools[-1]], []
    with on_two_slots(uri) as pipeline:
        for batch, stream in zip(pipeline, itertools.cycle(streams)):
            with batch:
                batch.__dlpack__(stream=1)
                read_late(emulator, stream, batch, seen)
    assert sorted(seen) == list(range(COUNT))
    assert next(turns[0]) is pools[0][0], "the program's next stream is another"


@pytest.mark.parametrize("kept", [True, False])
@pytest.mark.parametrize("wrapper", ["cupy", "cupy's ExternalStream", "torch"])
def test_a_stream_made_after_the_export_is_waited_for(
    emulator, new_stream, uri, monkeypatch, wrapper, kept
):
    cupy = pytest.importorskip("cupy")
    warnings.filterwarnings("ignore", "ExternalStream is deprecated")

    class OfTorch:
        def __new__(cls, stream):
            self = super().__new__(cls)
            self.cuda_stream, self.device_index = stream.handle, 0
            return self

    cuda = types.SimpleNamespace(Stream=OfTorch, is_initialized=lambda: False)
    monkeypatch.setitem(sys.modules, "torch.cuda", cuda)
    wrap = {
        "cupy": cupy.cuda.Stream.from_external,
        "cupy's ExternalStream": lambda stream: cupy.cuda.ExternalStream(stream.handle),
        "torch": OfTorch,
    }[wrapper]
    stream, wrappers, seen = new_stream(), [], []
    with on_two_slots(uri) as pipeline:
        for batch in pipeline:
            with batch:
                batch.__dlpack__(stream=1)
                wrappers += [wrap(stream)] * kept
                read_late(emulator, stream, batch, seen)
    wrappers.clear()
    assert sorted(seen) == list(range(COUNT))


def test_a_kept_cupy_stream_needs_no_wait_for_the_whole_gpu(emulator, new_stream, uri, monkeypatch):
    stream, seen = new_stream(), []
    wrapper = pytest.importorskip("cupy").cuda.Stream.from_external(stream)
    gc.collect()  # earlier tests' streams
    monkeypatch.delattr("damacy.devices.cuda.readers.wait_for_everything")
    with on_two_slots(uri) as pipeline:
        for batch in pipeline:
            with batch:
                batch.__dlpack__(stream=1)
                read_late(emulator, stream, batch, seen)
    del wrapper
    assert seen == list(range(COUNT))


def test_jaxs_hidden_stream_is_waited_for(emulator, new_stream, uri, monkeypatch):
    """It names other streams, in turn, than the one on which it computes."""
    hidden, named, seen = new_stream(), itertools.cycle([7001, 7002, 7003, 7004]), []

    class Device:
        platform, local_hardware_id = "gpu", 0
        get_stream_for_external_ready_events = named.__next__

    class Array:
        def __neg__(self):
            self.computed = hidden.record()
            return self

        def __dlpack__(self, stream):
            driver.call("cuStreamWaitEvent", stream, self.computed.handle, 0)

    device = Device()
    jax = types.SimpleNamespace(local_devices=lambda: [device], device_put=lambda *_: Array())
    bridge = types.SimpleNamespace(backends_are_initialized=lambda: True)
    gc.collect()  # earlier tests' streams
    monkeypatch.setitem(sys.modules, "jax", jax)
    monkeypatch.setitem(sys.modules, "jax._src.xla_bridge", bridge)
    monkeypatch.delattr("damacy.devices.cuda.readers.wait_for_everything")
    with on_two_slots(uri) as pipeline:
        for batch in pipeline:
            with batch:
                batch.__dlpack__(stream=next(named))
                read_late(emulator, hidden, batch, seen)
    assert seen == list(range(COUNT))


def test_jax_still_tells_whether_it_has_started():
    """We ask it through a private module."""
    jax = pytest.importorskip("jax")
    jax.devices("cpu")
    assert sys.modules["jax._src.xla_bridge"].backends_are_initialized()
