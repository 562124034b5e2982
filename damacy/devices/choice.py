"""Picks the device that a Config asks for."""

from __future__ import annotations

import importlib.util
import os
import warnings

from damacy.agent.workers import ThreadRefused
from damacy.config import Config, wants_gds
from damacy.devices.budget import Budget, divide_budget, divide_budget_with_boxes
from damacy.devices.cuda import context
from damacy.devices.cuda.debug_sync import SynchronousContext
from damacy.devices.interface import Device
from damacy.diagnostics.log import log
from damacy.diagnostics.stats import Recorder
from damacy.errors import DamacyError, InvalidArgument, OutOfMemory

_USER_FRAME = 5  # calls from here up to `Pipeline(...)`
# Slurm's comes last, since mpirun may run within srun.
_LAUNCHERS_LOCAL_RANKS = (
    "OMPI_COMM_WORLD_LOCAL_RANK",
    "MV2_COMM_WORLD_LOCAL_RANK",
    "MPI_LOCALRANKID",
    "SLURM_LOCALID",
)


def budget_of(config: Config, batch_bytes: int, box_bytes: int) -> Budget:
    sizes = config.gpu_cache_bytes, config.max_gpu_memory_bytes
    if box_bytes:
        return divide_budget_with_boxes(batch_bytes, box_bytes, *sizes)
    return divide_budget(batch_bytes, *sizes)


def open_device(config: Config, batch_bytes: int, recorder: Recorder, box_bytes: int = 0) -> Device:
    budget = budget_of(config, batch_bytes, box_bytes)
    if config.max_gpu_memory_bytes is None:
        log.info("max_gpu_memory_bytes is not set; using %d", budget.total_bytes)
    choice = _automatic_choice() if config.device == "auto" else config.device
    try:
        if isinstance(choice, str):
            _refuse_gds_on_the_cpu(config)
            from damacy.devices.cpu.device import CpuDevice

            return CpuDevice(config, budget, recorder)
        return _open_gpu(choice, config, budget, recorder)
    except (OSError, OverflowError) as error:
        raise OutOfMemory(
            f"cannot allocate host memory ({error}); lower max_gpu_memory_bytes or"
            " samples_per_batch",
            "create",
        ) from error
    except ThreadRefused as error:
        raise OutOfMemory(str(error), "create") from error
    except DamacyError as error:
        error.what = "create"
        raise


def _open_gpu(index: int | None, config: Config, budget: Budget, recorder: Recorder) -> Device:
    gpu = context.current() if index is None else context.primary(index)
    if index is None:
        _warn_if_surprising(gpu.index)
    if config.debug_sync:
        gpu = SynchronousContext(gpu.handle, gpu.index)
    from damacy.devices.cuda.device import CudaDevice

    with gpu:
        return CudaDevice(gpu, config, budget, wants_gds(config.enable_gds), recorder)


def _refuse_gds_on_the_cpu(config: Config) -> None:
    if wants_gds(config.enable_gds):
        fix = "set enable_gds=False" if config.enable_gds else "unset DAMACY_GDS_ENABLE"
        raise InvalidArgument(f"GPUDirect Storage needs a GPU, and the device is the CPU; {fix}")


def _local_rank(variable: str = "LOCAL_RANK") -> int | None:
    text = os.environ.get(variable, "").strip()
    return int(text) if text.isascii() and text.isdigit() else None


def _automatic_choice() -> int | str:
    count = context.gpu_count()
    if not count:
        log.info('device="auto" found no GPU, and uses the CPU')
        return "cpu"
    if importlib.util.find_spec("cupy") is None:
        log.warning('device="auto" uses the CPU: the GPU needs the extra cu12 or cu13 of damacy')
        return "cpu"
    rank = _local_rank()
    if rank is None:
        if (current := context.current_index()) is not None:
            return current
        ranks = map(_local_rank, _LAUNCHERS_LOCAL_RANKS)
        rank = next((each for each in ranks if each is not None), 0)
    return rank % count  # a launcher may show each rank only its own GPU


def _warn_if_surprising(index: int) -> None:
    """Warn of a choice of GPU that may not be meant. Python shows each warning once."""
    rank, count = _local_rank(), context.gpu_count()
    fix = "pass device=, or call torch.cuda.set_device first"
    if rank is not None and rank != index:
        message = f"the current CUDA context is on GPU {index}, but LOCAL_RANK={rank}; {fix}"
    elif rank is None and count > 1:
        message = f"{count} GPUs are visible, and the current context picks GPU {index}; {fix}"
    else:
        return
    warnings.warn(message, stacklevel=_USER_FRAME + 1)
