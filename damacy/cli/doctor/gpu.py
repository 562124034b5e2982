"""Checks the driver and what runs on it. With no GPU to use, none of it is needed."""

from __future__ import annotations

import ctypes
import os
from collections.abc import Iterator
from pathlib import Path

from damacy.agent import Agent, AgentError, MemoryKind, Region, Settings
from damacy.agent.uris import normalize, scheme_of
from damacy.cli.doctor.check import Case, Check, Severity
from damacy.cli.doctor.machine import filesystem_of
from damacy.cli.doctor.runner import last_logged
from damacy.cli.terminal import bytes_text
from damacy.devices.cuda import context, driver
from damacy.errors import DamacyError
from damacy.plugins import select_backend
from damacy.plugins.files import cufile
from damacy.version import installed

DRIVER_MODULE, UDEV = Path("/proc/driver/nvidia"), Path("/run/udev/data")
_EMPTY_KERNEL = 'extern "C" __global__ void probe() {}'
_PROBE_BYTES = 4096


def uses_gpu(case: Case) -> bool:
    return case.device != "cpu" and context.gpu_count() > _index(case)


def _index(case: Case) -> int:
    return case.device if isinstance(case.device, int) else 0


def _listed(packages: dict[str, str]) -> str:
    return ", ".join(f"{name} {version}" for name, version in packages.items())


def cuda_version() -> tuple[int, int]:
    version = driver.result_of("cuDriverGetVersion")
    return version // 1000, version % 1000 // 10


def _extra() -> str:
    return f"install damacy with the extra cu{min(max(cuda_version()[0], 12), 13)}"


def gpu_driver(case: Case) -> Iterator[Check]:
    name, demanded = "GPU driver", isinstance(case.device, int)
    if case.device == "cpu":
        yield Check(name, Severity.UNUSED, "the device is the CPU")
        return
    try:
        driver.call("cuInit", 0, waits=True)
        gpu = context.primary(_index(case))
    except DamacyError as error:
        problem, hidden = str(error).partition("; ")[0], os.environ.get("CUDA_VISIBLE_DEVICES")
        if hidden is not None:
            problem += f", with CUDA_VISIBLE_DEVICES={hidden!r}"
        expected = demanded or (DRIVER_MODULE.exists() and hidden not in ("", "-1"))
        fix = "check nvidia-smi and CUDA_VISIBLE_DEVICES; in Docker, pass --gpus all"
        if expected:
            yield Check(name, Severity.FAILED, problem, fix)
        else:
            yield Check(name, Severity.UNUSED, f'device="auto" uses the CPU: {problem}')
        return
    model, free, total = ctypes.create_string_buffer(256), ctypes.c_size_t(), ctypes.c_size_t()
    driver.call("cuDeviceGetName", model, len(model), gpu.index)
    with gpu:
        driver.call("cuMemGetInfo_v2", ctypes.byref(free), ctypes.byref(total))
    major, minor = cuda_version()
    detail = (
        f"CUDA {major}.{minor}; GPU {gpu.index} of {context.gpu_count()} is {model.value.decode()},"
        f" sm_{context.architecture(gpu)}, {bytes_text(free.value)} free"
    )
    if major < 12:
        yield Check(name, Severity.FAILED, detail, "install a driver for CUDA 12 or newer")
    else:
        yield Check(name, Severity.OK, detail)


def cupy(case: Case) -> Iterator[Check]:
    packages = installed("cupy-cuda12x", "cupy-cuda13x", "cupy")
    if not uses_gpu(case):
        yield Check("CuPy", Severity.UNUSED, _listed(packages) or "not installed")
        return
    if len(packages) > 1:
        detail = f"{_listed(packages)} overwrite each other"
        yield Check("CuPy", Severity.FAILED, detail, f"uninstall them all, and {_extra()}")
        return
    from damacy.devices.cuda.kernels import compile_source

    try:
        with (gpu := context.primary(_index(case))):
            image = compile_source(_EMPTY_KERNEL, context.architecture(gpu))
            module = driver.result_of("cuModuleLoadData", image, waits=True)
            kernel = driver.result_of("cuModuleGetFunction", module, b"probe", waits=True)
            stream = driver.Stream(gpu)
            stream.launch(kernel, (1, 1), 1)
            stream.synchronize()
    except DamacyError as error:
        yield Check("CuPy", Severity.FAILED, str(error).partition("; install")[0], _extra())
    else:
        yield Check("CuPy", Severity.OK, f"{_listed(packages)}; a kernel compiles and runs")


def nvcomp_library(case: Case) -> Iterator[Check]:
    packages = installed("nvidia-libnvcomp-cu12", "nvidia-libnvcomp-cu13")
    if not uses_gpu(case):
        yield Check("nvCOMP", Severity.UNUSED, _listed(packages) or "not installed")
        return
    only_for = 'only zstd_decoder="nvcomp" needs it'
    if "nvidia-libnvcomp-cu13" in packages and cuda_version()[0] < 13:
        detail = f"{_listed(packages)} needs a driver for CUDA 13; {only_for}"
        yield Check("nvCOMP", Severity.UNUSED, detail, f"uninstall it, and {_extra()}")
        return
    from damacy.devices.cuda import nvcomp

    try:
        with (gpu := context.primary(_index(case))):
            nvcomp.NvcompZstd(gpu).scratch_bytes(1, _PROBE_BYTES, _PROBE_BYTES)
    except (DamacyError, AttributeError) as error:
        detail = f"{str(error).partition('; install')[0]}; {only_for}"
        yield Check("nvCOMP", Severity.UNUSED, detail, _extra())
    else:
        yield Check("nvCOMP", Severity.OK, _listed(packages) or "the system's library")


def gds_settings(case: Case) -> Iterator[Check]:
    from damacy.plugins.files import gds

    bad, has_module = Severity.FAILED if case.gds else Severity.UNUSED, gds.KERNEL_MODULE.exists()
    if gds.mode() == gds.DMA:
        yield Check("GDS module", Severity.OK, "nvidia_fs is loaded")
    else:
        why = "CUFILE_FORCE_COMPAT_MODE is set" if has_module else "nvidia_fs is not loaded"
        fix = "unset it" if has_module else "install nvidia-gds, and run: modprobe nvidia_fs"
        level = Severity.WARNING if case.gds else Severity.UNUSED
        yield Check("GDS module", level, f"{why}, so GDS would be slower than POSIX", fix)

    name, path = "GDS config", cufile.config_path()
    try:
        cufile.read_config()
    except (OSError, ValueError) as error:
        if isinstance(error, FileNotFoundError) and not os.environ.get("CUFILE_ENV_PATH_JSON"):
            yield Check(name, Severity.OK, f"there is no {path}, so cuFile has its defaults")
        else:
            problem = error.strerror if isinstance(error, OSError) else error
            yield Check(name, bad, f"{path}: {problem}", "correct it, or CUFILE_ENV_PATH_JSON")
        return
    if cufile.setting("properties", "allow_compat_mode") is False and not has_module:
        detail = f"{path} forbids the compatibility mode, and nvidia_fs is not loaded"
        yield Check(name, bad, detail, "load the module, or set properties.allow_compat_mode")
    else:
        yield Check(name, Severity.OK, str(path))


def gds_read(case: Case) -> Iterator[Check]:
    """Only a read tells for sure whether cuFile takes a filesystem."""
    name, bad = "NIXL GDS_MT", Severity.FAILED if case.gds else Severity.UNUSED
    if not uses_gpu(case):
        fix = "use a GPU, or leave GDS off" if case.gds else ""
        yield Check(name, bad, "GPUDirect Storage needs a GPU", fix)
        return
    with (gpu := context.primary(_index(case))), Agent(select_backend, Settings(gds=True)) as agent:
        try:
            agent.backend("/")
        except AgentError as error:
            yield Check(name, bad, f"{error} {last_logged(count=2)}".strip(), "see docs/storage.md")
            return
        yield Check(name, Severity.OK, "starts")
        file = _file_at(case.uri)
        if not file:
            yield Check("GDS filesystem", Severity.UNUSED, "give the path of an array to check it")
            return
        memory = driver.DeviceMemory(gpu, _PROBE_BYTES)
        region = Region(memory.address, _PROBE_BYTES, MemoryKind.GPU, memory, gpu.index)
        length = min(os.path.getsize(file), _PROBE_BYTES)
        try:
            transfer = agent.read(file, [(0, length, 0)], agent.register(region))
            transfer.wait()
        except AgentError as error:
            yield Check("GDS filesystem", bad, f"{filesystem_of(file)}: {error}", _fix_for(file))
        else:
            movers = ", ".join(transfer.bytes_by_backend)
            yield Check("GDS filesystem", Severity.OK, f"{filesystem_of(file)} is read by {movers}")


def _file_at(uri: str | None) -> str | None:
    try:
        path = normalize(uri or "")
    except AgentError:
        return None
    names = "", "/zarr.json", "/.zarray", "/.zgroup"
    files = (path + name for name in names if not scheme_of(path))
    return next((each for each in files if os.path.isfile(each) and os.path.getsize(each)), None)


def _fix_for(file: str) -> str:
    disk = os.stat(file).st_dev
    if os.major(disk) and not (UDEV / f"b{os.major(disk)}:{os.minor(disk)}").exists():
        return "udev has no record of this disk; in a container, mount /run/udev"
    return "keep the data on a filesystem that `gdscheck -p` lists, or leave GDS off"
