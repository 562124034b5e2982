"""When a batch's memory may be written again, and what its consumers see."""

import ctypes
import gc
import threading

import numpy as np
import pytest
import torch
from format_helpers import LITTLE
from pipeline_helpers import CPU, EMULATED, GPU, MiB, pipeline_for, to_numpy, write

import damacy
from damacy import Dtype, Sample
from damacy.devices.cuda import context, driver

WIDTH = 1 << 18  # a batch of 1 MiB
TWO_SLOTS = 5 * MiB
SLOW_CYCLES = 10**8


@pytest.fixture(scope="module")
def rows(tmp_path_factory):
    """Sample i holds the number i."""
    root = tmp_path_factory.mktemp("rows")
    write(root, np.arange(24, dtype=np.uint8).repeat(WIDTH).reshape(24, -1), (1, 1 << 16), [LITTLE])
    return [Sample(root, [(i, i + 1), (0, WIDTH)]) for i in range(24)]


def started(device, rows, **fields):
    pipeline = pipeline_for(device, (1, WIDTH), **{"max_gpu_memory_bytes": TWO_SLOTS} | fields)
    pipeline.push(rows)
    return pipeline


def number_in(tensor):
    assert tensor.min() == tensor.max()
    return int(tensor.max())


def test_export_is_a_view(real_device, rows):
    with started(real_device, rows) as pipeline, pipeline.pop() as batch:
        tensor, info = torch.from_dlpack(batch), batch.info
        assert tensor.data_ptr() == info.device_ptr
        assert tensor.is_contiguous()
        assert tensor.is_cuda == (real_device is GPU)
        assert (info.shape, info.dtype, info.batch_id) == ((1, 1, WIDTH), Dtype.F32, 0)


@pytest.mark.parametrize("name", ["bfloat16", "float16", "int64", "uint16", "float64"])
def test_dtype_reaches_torch(real_device, rows, name):
    with started(real_device, rows[3:], dtype=name, max_gpu_memory_bytes=16 * MiB) as pipeline:
        tensor = torch.from_dlpack(pipeline.pop())
    assert tensor.dtype == getattr(torch, name)
    assert number_in(tensor.float()) == 3


def consumers(device):
    if device is CPU:
        return [np.from_dlpack, torch.from_dlpack]
    import cupy

    return [cupy.from_dlpack, torch.from_dlpack]


def test_tensor_holds_its_slot_past_release_and_close(real_device, rows):
    for consume in consumers(real_device):
        with started(real_device, rows[1:]) as pipeline:
            with pipeline.pop() as batch:
                view = consume(batch)[0, 0, 5:]
            assert [number_in(consume(pipeline.pop())) for _ in range(8)] == list(range(2, 10))
        del pipeline, batch
        gc.collect()
        assert number_in(view) == 1


def test_usual_loop_runs_on_two_slots(real_device, rows):
    with started(real_device, rows) as pipeline:
        addresses = set()
        for step in range(len(rows)):
            with pipeline.pop() as batch:
                x = torch.from_dlpack(batch)
            assert number_in(x) == step
            addresses.add(x.data_ptr())
        assert len(addresses) == 2


def test_unused_capsule_gives_the_slot_back(device, rows):
    with started(device, rows) as pipeline:
        for step, version in enumerate([None, (1, 0)] * 4):
            with pipeline.pop() as batch:
                name = "dltensor_versioned" if version else '"dltensor"'
                assert name in repr(batch.__dlpack__(max_version=version))
                assert number_in(to_numpy(device, batch)) == step


def test_copy_on_export_is_the_consumers_own(real_device, rows):
    """All are kept, which views of two slots could not be."""
    for consume in consumers(real_device):
        with started(real_device, rows[:6]) as pipeline:
            copies = [consume(batch, copy=True) for batch in pipeline]
        assert [number_in(copy) for copy in copies] == list(range(6))


def test_export_to_the_host_has_the_batchs_values(device, rows):
    with started(device, rows[:6]) as pipeline:
        for step, batch in enumerate(pipeline):
            with batch:
                assert number_in(np.from_dlpack(batch, device="cpu")) == step
                if device is not CPU:
                    with pytest.raises(BufferError):
                        np.from_dlpack(batch, device="cpu", copy=False)


@pytest.mark.parametrize("copy", [None, True])
def test_capsule_says_whether_it_is_a_copy(safe_device, rows, copy):
    get_pointer = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
        ("PyCapsule_GetPointer", ctypes.pythonapi)
    )
    with started(safe_device, rows[3:]) as pipeline, pipeline.pop() as batch:
        capsule = batch.__dlpack__(max_version=(1, 0), copy=copy)
        words = (ctypes.c_uint64 * 5).from_address(get_pointer(capsule, b"dltensor_versioned"))
        flags, data = words[3:]
        assert (flags, data != batch.info.device_ptr) == ((2, True) if copy else (0, False))
        assert ctypes.c_float.from_address(data + 4 * (WIDTH - 1)).value == 3


def test_released_batch_refuses_an_export(device, rows):
    with started(device, rows) as pipeline:
        batch = pipeline.pop()
        assert batch.__dlpack_device__() == ((1, 0) if device is CPU else (2, 0))
        with pytest.raises(BufferError):
            batch.__dlpack__(dl_device=(2, 7))
        with pytest.raises(TypeError, match="event"):
            batch.release("later")
        batch.release()
        batch.release()
        for use in lambda: batch.info, batch.__dlpack__, batch.__dlpack_device__:
            with pytest.raises(RuntimeError, match="released"):
                use()


def test_one_thread_holds_a_batch_while_another_pops(device, rows):
    with started(device, rows) as pipeline, pipeline.pop() as held:
        seen = []

        def pop_some():
            for batch in pipeline.batches(4):
                with batch:
                    seen.append(number_in(to_numpy(device, batch)))

        thread = threading.Thread(target=pop_some)
        thread.start()
        thread.join()
        assert (number_in(to_numpy(device, held)), seen) == (0, [1, 2, 3, 4])


@pytest.mark.parametrize("how", ["event", "exported stream", "default stream"])
def test_slot_waits_for_its_reader_in_the_emulator(emulator, rows, how):
    gpu, seen = context.primary(0), []
    with gpu, started(EMULATED, rows) as pipeline:
        reader = driver.Stream(gpu)
        handle = 1 if how == "default stream" else reader.handle
        for batch in pipeline:
            voxel = ctypes.c_float.from_address(batch.info.device_ptr)
            emulator.enqueue(handle, lambda voxel=voxel: seen.append(voxel.value))
            if how == "event":
                event = reader.record()
                batch.release(event.handle)
            else:
                batch.__dlpack__(stream=0 if handle == 1 else handle)
                batch.release()
        driver.call("cuStreamSynchronize", handle)
    assert seen == list(range(len(rows)))


@pytest.mark.gpu
@pytest.mark.parametrize("how", ["nothing", "default stream", "event", "stream", "handle"])
def test_slot_waits_for_a_slow_torch_reader(rows, how):
    stream = torch.cuda.default_stream() if how == "default stream" else torch.cuda.Stream()
    copies = torch.empty(8, WIDTH, device="cuda")
    with started(GPU, rows) as pipeline:
        for step, batch in enumerate(pipeline.batches(8)):
            # Where the release names what to wait for, the export names another stream.
            with torch.cuda.stream(stream if how == "nothing" else None):
                x = torch.from_dlpack(batch)
            with torch.cuda.stream(stream):
                torch.cuda._sleep(SLOW_CYCLES)
                copies[step].copy_(x.view(-1))
                event = stream.record_event()
            batch.release({"event": event, "stream": stream, "handle": event.cuda_event}.get(how))
            del x
        torch.cuda.synchronize()
    assert [number_in(copy) for copy in copies] == list(range(8))


@pytest.mark.gpu
@pytest.mark.parametrize("how", ["nothing", "event", "stream"])
def test_slot_waits_for_a_slow_cupy_reader(rows, how):
    import cupy

    stream, copies = cupy.cuda.Stream(non_blocking=True), []
    with started(GPU, rows) as pipeline, stream:
        for batch in pipeline.batches(8):
            with torch.cuda.stream(torch.cuda.ExternalStream(stream.ptr)):
                torch.cuda._sleep(SLOW_CYCLES)
            copies.append(cupy.from_dlpack(batch).copy())
            batch.release({"event": stream.record(), "stream": stream}.get(how))
        assert [number_in(copy) for copy in copies] == list(range(8))


@pytest.mark.gpu
def test_current_context_is_the_default_device(rows):
    torch.zeros(1, device="cuda")
    config = damacy.Config(samples_per_batch=1, sample_shape=(1, WIDTH))
    with damacy.Pipeline(config) as pipeline:
        pipeline.push(rows[5:])
        assert (pipeline.device, number_in(torch.from_dlpack(pipeline.pop()))) == (0, 5)
