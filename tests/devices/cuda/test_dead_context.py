"""After an illegal access on the GPU: one error that explains, and silence."""

import gc
import itertools
import re
import threading
from pathlib import Path

import pytest
from dying_gpu import DyingDriver
from format_helpers import LITTLE, ZSTD
from pipeline_helpers import (
    CPU,
    EMULATED,
    MiB,
    check_crops,
    pipeline_for,
    run_script,
    volume,
    write,
)

import damacy
from damacy.devices.cuda import dead_context, driver

BOX = [(0, 16), (0, 16)]
pytestmark = pytest.mark.filterwarnings("error")  # as pytest reports finalizers and threads


@pytest.fixture(params=[False, True], ids=["", "even pushing the context fails"])
def gpu(request, emulator, monkeypatch, caplog):
    dying = DyingDriver(emulator, request.param)
    monkeypatch.setattr(driver, "_libraries", lambda: (dying, dying))
    monkeypatch.setattr(dead_context, "sightings", [])
    before = set(threading.enumerate())
    yield dying
    for queue in emulator.streams.values():
        queue.clear()
    gc.collect()
    assert not [each for each in set(threading.enumerate()) - before if "damacy" in each.name]
    assert not caplog.get_records("call")


@pytest.fixture(scope="module")
def uri(tmp_path_factory):
    write(root := tmp_path_factory.mktemp("array"), volume((16, 16)), (16, 16))
    return root


def endless(uri):
    return itertools.repeat(damacy.Sample(uri, BOX))


def loader_for(uri, **settings):
    crops = damacy.RandomCrops([uri], shape=(16, 16), n=1000)
    settings |= {"device": 0, "output": "numpy", "max_gpu_memory_bytes": 32 * MiB}
    return damacy.Loader(crops, 1, **settings)


def check_message(text, first_batch=r"\d+"):
    assert text.count("the CUDA context is dead") == 1
    assert re.search(r"CUDA error 700 .*first seen by (damacy's \w+ stage|the thread)", text)
    assert re.search(rf"Batch(es)? {first_batch} (to \d+ were|was) in flight", text)
    assert "must restart" in text
    assert "compute-sanitizer --tool memcheck" in text


def nth_call(wanted, n):
    calls = itertools.count(1)
    return lambda name, arguments: name.startswith(wanted) and next(calls) == n


@pytest.mark.parametrize("call", ["cuMemcpyHtoD", "cuMemcpyDtoH", "cuEventElapsedTime"])
def test_a_dead_context_is_one_error_whichever_stage_meets_it(gpu, uri, call):
    gpu.dies_after = nth_call(call, 3)
    with pipeline_for(EMULATED, (16, 16)) as pipeline:
        pipeline.push(endless(uri))
        delivered = 0
        with pytest.raises(damacy.NativeCudaError) as caught:
            for batch in pipeline:
                batch.release()
                delivered += 1
        check_message(str(caught.value), delivered)
        assert "damacy's" in str(caught.value).splitlines()[0]
        assert caught.value.__cause__ is caught.value.__context__ is None
        with pytest.raises(damacy.NativeCudaError, match="must restart"):
            pipeline.pop()
        with pytest.raises(damacy.ShutdownError):
            pipeline.push([])
    with pytest.raises(damacy.NativeCudaError, match="must restart") as caught:
        pipeline_for(EMULATED, (16, 16))
    assert caught.value.what == "create"


def test_finished_batches_are_not_handed_out_of_a_dead_context(gpu, uri):
    with pipeline_for(EMULATED, (16, 16), 1) as pipeline:
        pipeline.push([damacy.Sample(uri, BOX)] * 3)
        batch = pipeline.pop()
        while pipeline.stats().assemble.count < 3:
            threading.Event().wait(0.001)
        batch.__dlpack__()
        gpu.only_for = threading.current_thread()  # a stage may be in its last call
        gpu.dead = True
        batch.release(5)
        with pytest.raises(damacy.NativeCudaError, match="the thread MainThread") as caught:
            pipeline.pop()
    check_message(str(caught.value), 1)


def test_an_error_that_a_dead_context_causes_elsewhere_is_traced_back(gpu, uri):
    """As when cuFile or nvCOMP fails, which do not say that the context is dead."""
    with pipeline_for(EMULATED, (16, 16)) as pipeline:
        gpu.dead = True
        pipeline.push([damacy.Sample(uri / "absent", BOX)])
        with pytest.raises(damacy.NativeCudaError) as caught:
            pipeline.pop()
    check_message(str(caught.value), 0)


def test_the_frameworks_own_error_gets_the_explanation(gpu, uri):
    for dies in False, True:
        with pytest.raises(KeyError) as caught, loader_for(uri) as loader:
            next(iter(loader))
            gpu.dead = dies
            raise KeyError
        assert hasattr(caught.value, "__notes__") == dies
    check_message(caught.value.__notes__[0], 1)


def test_a_loader_does_not_skip_a_dead_context_and_a_cpu_pipeline_goes_on(gpu, uri):
    with loader_for(uri, on_error="skip") as loader:
        batches = iter(loader)
        next(batches)
        gpu.dead = True
        with pytest.raises(damacy.NativeCudaError) as caught:
            next(batches)
    check_message(str(caught.value), 1)
    with pipeline_for(CPU, (16, 16)) as pipeline:
        pipeline.push(endless(uri))
        assert pipeline.pop().info.batch_id == 0


@pytest.mark.parametrize(
    ("call", "stage"),
    [("cuMemcpyHtoD", "upload"), ("cuMemcpyDtoH", "decode"), ("cuLaunchKernel", "assemble")],
)
def test_debug_sync_names_the_stage(gpu, tmp_path, call, stage):
    codecs = [LITTLE] if stage == "assemble" else [LITTLE, ZSTD]  # raw chunks take one kernel
    write(tmp_path, volume((16, 16)), (16, 16), codecs)
    faulted = []

    def dies_after(name, arguments):  # the fault shows only when the host waits, as on a GPU
        if name.startswith(call):
            faulted.append(name)
        return False

    synchronize = gpu.cuCtxSynchronize

    def late_report():
        gpu.dead = bool(faulted)
        return synchronize()

    gpu.dies_after, gpu.cuCtxSynchronize = dies_after, late_report
    with pipeline_for(EMULATED, (16, 16), debug_sync=True) as pipeline:
        pipeline.push(endless(tmp_path))
        with pytest.raises(damacy.NativeCudaError, match=f"died during the {stage} stage"):
            pipeline.pop()


def test_debug_sync_changes_no_voxel(device, tmp_path):
    values = write(tmp_path, volume((32, 48)), (16, 16))
    boxes = [[(row, row + 9), (5, 40)] for row in range(12)]
    check_crops(device, tmp_path, values, boxes, batch=2, debug_sync=True)


def test_debug_sync_clears_damacy_of_a_fault_between_its_stages(gpu, uri):
    with pipeline_for(EMULATED, (16, 16), debug_sync=True) as pipeline:
        pipeline.push([damacy.Sample(uri, BOX)])
        pipeline.pop().release()
        gpu.dead = True
        pipeline.push([damacy.Sample(uri, BOX)])
        with pytest.raises(damacy.NativeCudaError, match="the fault is outside damacy"):
            pipeline.pop()


SCRIPT = """
    import itertools, sys
    import damacy
    {set_up}
    uri, settings = sys.argv[1], dict(device=0, max_gpu_memory_bytes=64 << 20)
    loader = damacy.Loader(damacy.RandomCrops([uri], (16, 16), n=999), 2, output=OUTPUT, **settings)
    kept = next(epoch := iter(loader))  # this one is left open, for the exit handlers
    config = damacy.Config(samples_per_batch=2, sample_shape=(16, 16), **settings)
    with damacy.Pipeline(config) as pipeline:
        pipeline.push(itertools.repeat(damacy.Sample(uri, [(0, 16), (0, 16)])))
        held = export(pipeline.pop())
        for batch in pipeline.batches(500):
            with batch:
                tensor = export(batch)
                if batch.info.batch_id == 3:
                    illegal_access()
"""
EMULATED_SET_UP = """
    sys.path.insert(0, sys.argv[2])
    from dying_gpu import DyingDriver
    from emulator.driver import Driver
    from emulator.nvcomp import Nvcomp
    from damacy.devices.cuda import driver, kernels, nvcomp
    from damacy.devices.cuda.lz4 import program as lz4
    from damacy.devices.cuda.zstd import program
    fake = Driver()
    gpu, decoder = DyingDriver(fake), Nvcomp(nvcomp._library(), fake)
    driver._libraries, nvcomp._library = lambda: (gpu, gpu), lambda: decoder
    kernels.compile_for = program.compile_for = lz4.compile_for = lambda *arguments: b""
    OUTPUT, export = "numpy", damacy.Batch.__dlpack__
    def illegal_access():
        gpu.dead = True
"""
GPU_SET_UP = """
    import torch
    from damacy.devices.cuda import context, driver, kernels
    OUTPUT, export, gpu = "torch", torch.from_dlpack, context.primary(0)
    source = 'extern "C" __global__ void stray(int* address) { *address = 1; }'
    with gpu:
        image = kernels.compile_source(source, context.architecture(gpu))
        module, stream = driver.result_of("cuModuleLoadData", image), driver.Stream(gpu)
        kernel = driver.result_of("cuModuleGetFunction", module, b"stray")
    def illegal_access():
        with gpu:
            stream.launch(kernel, (1, 1), 1, 8)
"""


def check_one_traceback(finished):
    assert finished.returncode == 1, finished.stderr
    assert finished.stderr.startswith("Traceback"), finished.stderr
    assert finished.stderr.count("Traceback") == 1, finished.stderr
    assert finished.stderr.endswith("python YOUR_SCRIPT.py\n"), finished.stderr
    check_message(finished.stderr)


def test_stderr_holds_one_traceback(emulated_libraries, uri):
    script = SCRIPT.format(set_up=EMULATED_SET_UP)
    check_one_traceback(run_script(script, uri, Path(__file__).parents[2]))


@pytest.mark.gpu
def test_stderr_holds_one_traceback_after_a_real_illegal_access(uri):
    finished = run_script(SCRIPT.format(set_up=GPU_SET_UP), uri)
    print(finished.stderr)
    check_one_traceback(finished)
