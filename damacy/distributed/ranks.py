"""Which rank this is, and its share of each step. No rank talks to another."""

from __future__ import annotations

import os
import sys
from dataclasses import dataclass

from damacy.errors import InvalidArgument

_FIRST_SPECIAL_STEP = 0xFFFF_FFF0  # Slurm numbers a batch script and salloc's shell above this


def find_rank() -> tuple[int, int]:
    """The global rank and the world size. A launcher comes before those that it may run under."""
    distributed = sys.modules.get("torch.distributed")
    if distributed and distributed.is_available() and distributed.is_initialized():
        return distributed.get_rank(), distributed.get_world_size()
    jax = sys.modules.get("jax")  # its older releases have no is_initialized
    if jax and hasattr(jax.distributed, "is_initialized") and jax.distributed.is_initialized():
        return jax.process_index(), jax.process_count()
    variables = os.environ
    if "RANK" in variables:
        return _from_variables("RANK", "WORLD_SIZE")
    rank, size = _from_mpi_or_slurm()
    # Job scripts export WORLD_SIZE for torch, and leave the rank to the launcher.
    if variables.get("WORLD_SIZE", "1") not in ("1", str(size)) and not _is_started_by_lightning():
        return _from_variables("RANK", "WORLD_SIZE")
    return rank, size


def _is_started_by_lightning() -> bool:
    """Until `fit` starts the process group, its copies of a script see what the first one saw."""
    has_lightning = "lightning" in sys.modules or "pytorch_lightning" in sys.modules
    return has_lightning and os.environ.keys() >= {"NODE_RANK", "LOCAL_RANK"}


def _from_mpi_or_slurm() -> tuple[int, int]:
    variables = os.environ
    for mpi in "OMPI_COMM_WORLD", "MV2_COMM_WORLD":
        if f"{mpi}_RANK" in variables:
            return _from_variables(f"{mpi}_RANK", f"{mpi}_SIZE")
    # srun sets PMI's variables too, even for a shell. MPI_LOCALRANKID is from mpiexec alone.
    is_from_srun = "SLURM_STEP_ID" in variables and "MPI_LOCALRANKID" not in variables
    if "PMI_RANK" in variables and "PMI_SIZE" in variables and not is_from_srun:
        return _from_variables("PMI_RANK", "PMI_SIZE")
    if "SLURM_PROCID" in variables and _is_slurm_task():
        of_step = "SLURM_STEP_NUM_TASKS" in variables
        return _from_variables(
            "SLURM_PROCID", "SLURM_STEP_NUM_TASKS" if of_step else "SLURM_NTASKS"
        )
    return 0, 1


def _is_slurm_task() -> bool:
    """A batch script and an interactive shell have a task's variables, but are one process."""
    variables = os.environ
    step = variables.get("SLURM_STEP_ID")
    if step is None and "SLURM_JOB_ID" in variables:
        return False
    if step and step.isdecimal() and int(step) >= _FIRST_SPECIAL_STEP:
        return False
    if "SLURM_PTY_PORT" not in variables or variables["SLURM_PROCID"].strip() != "0":
        return True
    # An srun that is typed into the shell inherits SLURM_PTY_PORT, but its tasks have no terminal.
    import psutil

    try:
        task = psutil.Process(int(variables.get("SLURM_TASK_PID", "")))
        is_this_script = task.pid == os.getpid() and not hasattr(sys, "ps1")
        return is_this_script or task.terminal() is None
    except (ValueError, psutil.Error):
        return False


def _from_variables(*names: str) -> tuple[int, int]:
    texts = [os.environ.get(name, "").strip() for name in names]
    rank, size = (int(text) if text.isascii() and text.isdigit() else -1 for text in texts)
    if not 0 <= rank < size:
        raise InvalidArgument(
            f"{names[0]}={texts[0]!r} and {names[1]}={texts[1]!r} do not name a rank; correct them,"
            " start torch.distributed first, or give the Loader rank= and world_size="
        )
    return rank, size


@dataclass(frozen=True)
class Schedule:
    """Each step takes the next samples of the epoch, and divides them among the ranks.

    So one number, the samples taken so far, says where all ranks are, however many they were.
    """

    rank: int
    world_size: int
    batch_size: int
    drop_last: bool
    equal_steps: bool
    pad_last: bool = False  # every rank has a whole batch in every step, if only of repeats

    @property
    def horizon(self) -> int:
        """`take` need not know of more samples than this."""
        return self.world_size * (self.batch_size + 1)

    def take(self, left: int) -> int:
        """The samples of the next step, over all ranks; 0 ends the epoch."""
        ranks, whole = self.world_size, self.world_size * self.batch_size
        if self.pad_last:
            return min(left, whole)
        if left < (whole if self.drop_last else ranks if self.equal_steps else 0):
            return 0
        if whole < left < whole + ranks and left >= 2 * ranks and not self.drop_last:
            return left - ranks  # leaves each rank a sample for the last step
        return min(left, whole)

    def share(self, position: int, taken: int) -> range:
        start, stop = (-(-taken * rank // self.world_size) for rank in (self.rank, self.rank + 1))
        return range(position + start, position + stop)

    def steps(self, total: int) -> int:
        whole = self.world_size * self.batch_size
        steps = max(total // whole - 1, 0)
        left = total - steps * whole
        while taken := self.take(left):
            steps += self.pad_last or bool(self.share(0, taken))
            left -= taken
        return steps
