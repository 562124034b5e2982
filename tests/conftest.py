import os
import shutil
import signal
import subprocess
import sys
import tarfile
from pathlib import Path

import pytest
from cli_support import environment
from pipeline_helpers import CPU, EMULATED, GPU, unavailable

import damacy
from damacy.devices.cuda import context, driver

GPU_PARAMETER = pytest.param(GPU, marks=pytest.mark.gpu, id="gpu")


def pytest_addoption(parser):
    parser.addoption(
        "--jax-on-gpu", action="store_true", help="let JAX use the GPU in this process"
    )


def pytest_configure(config):
    # Once JAX has started on a GPU, a thread of its own polls its streams for good, and now and
    # then ruins a global graph capture. So the tests that need it there get a process each.
    os.environ["JAX_PLATFORMS"] = "" if config.option.jax_on_gpu else "cpu"
    os.environ["XLA_PYTHON_CLIENT_PREALLOCATE"] = "false"  # else JAX takes most of the GPU's memory
    # A shell starts background jobs with SIGINT ignored, and our subprocesses would inherit that.
    if signal.getsignal(signal.SIGINT) is signal.SIG_IGN:
        signal.signal(signal.SIGINT, signal.default_int_handler)


def pytest_collection_modifyitems(items):
    if not context.gpu_count():
        for item in items:
            if item.get_closest_marker("gpu"):
                item.add_marker(pytest.mark.skip(reason="there is no GPU"))


def pytest_pyfunc_call(pyfuncitem):
    config, uses_jax = pyfuncitem.config, pyfuncitem.get_closest_marker("jax")
    if config.option.jax_on_gpu or not (uses_jax and context.gpu_count()):
        return None
    command = [sys.executable, "-m", "pytest", pyfuncitem.nodeid, "--jax-on-gpu", "-qrs"]
    finished = subprocess.run(
        command, cwd=config.rootpath, env=environment(), capture_output=True, text=True
    )
    assert finished.returncode == 0, finished.stdout + finished.stderr
    for line in finished.stdout.splitlines():
        if line.startswith("SKIPPED"):
            pytest.skip(line.partition(": ")[2])
    return True


@pytest.fixture(scope="session")
def host_compiler():
    if not shutil.which("g++"):
        unavailable("the GPU emulator needs g++")


@pytest.fixture(scope="session")
def emulated_libraries(request):
    from emulator.driver import Driver
    from emulator.nvcomp import Nvcomp

    from damacy.devices.cuda import nvcomp

    if context.gpu_count():
        pytest.skip("the real driver must never be handed the emulator's handles")
    request.getfixturevalue("host_compiler")
    try:
        library = nvcomp._library()
    except damacy.InvalidArgument:
        unavailable("the GPU emulator needs nvCOMP: make install-cu13")
    fake = Driver()
    return fake, Nvcomp(library, fake)


@pytest.fixture
def emulator(emulated_libraries, monkeypatch):
    """For this test, GPU 0 is the emulated one."""
    from damacy.devices.cuda import kernels, nvcomp
    from damacy.devices.cuda.inflate import program as inflate_program
    from damacy.devices.cuda.lz4 import program as lz4_program
    from damacy.devices.cuda.zstd import program

    fake, decoder = emulated_libraries
    monkeypatch.setattr(driver, "_libraries", lambda: (fake, fake))
    monkeypatch.setattr(nvcomp, "_library", lambda: decoder)
    monkeypatch.setattr(kernels, "compile_for", lambda sm: b"")
    monkeypatch.setattr(program, "compile_for", lambda sm, tuning: b"")
    monkeypatch.setattr(inflate_program, "compile_for", lambda sm, tuning: b"")
    monkeypatch.setattr(lz4_program, "compile_for", lambda sm: b"")
    return fake


def _selected(request):
    if request.param is EMULATED:
        request.getfixturevalue("emulator")
    return request.param


@pytest.fixture(params=[CPU, EMULATED, GPU_PARAMETER], ids=str)
def device(request):
    return _selected(request)


@pytest.fixture(params=[CPU, GPU_PARAMETER], ids=str)
def real_device(request):
    """For tests that hand batches to a framework, or that are too large to emulate."""
    return request.param


@pytest.fixture(params=[CPU, EMULATED], ids=str)
def safe_device(request):
    """For damage that could reach nvCOMP, which is undefined on it."""
    return _selected(request)


@pytest.fixture(scope="session")
def udev_record(tmp_path_factory):
    """For tests that read their files through cuFile."""
    from udev import make_record, record_of

    folder = tmp_path_factory.getbasetemp()
    if not record_of(folder).exists():
        try:
            make_record(folder)
        except OSError as error:
            pytest.skip(f"udev has no record of this disk, and none can be made ({error})")


@pytest.fixture(scope="session")
def s3_server(tmp_path_factory):
    from benchmarks.s3_server import seaweedfs
    from stores import program  # most tests run without obstore

    with seaweedfs(program("weed", "conda/bin"), tmp_path_factory.mktemp("s3")) as server:
        yield server


@pytest.fixture(scope="session")
def corpus(tmp_path_factory):
    """Arrays by many writers, with a manifest. DAMACY_TEST_CORPUS names the archive."""
    beside = Path(__file__).parents[2] / "shared/corpus.tar.xz"
    archive = Path(os.environ.get("DAMACY_TEST_CORPUS", beside))
    if not archive.exists():
        pytest.skip("DAMACY_TEST_CORPUS does not name the corpus archive")
    folder = tmp_path_factory.mktemp("corpus")
    with tarfile.open(archive) as tar:
        tar.extractall(folder, filter="tar")
    return folder / "corpus"
