"""Which rank this is, and its share of each step. No rank talks to another."""

from __future__ import annotations

import os
import sys
from dataclasses import dataclass

from damacy.errors import InvalidArgument


def find_rank() -> tuple[int, int]:
    """The global rank and the world size."""
    distributed = sys.modules.get("torch.distributed")
    if distributed and distributed.is_available() and distributed.is_initialized():
        return distributed.get_rank(), distributed.get_world_size()
    variables = os.environ
    if "RANK" in variables or variables.get("WORLD_SIZE", "1") != "1":
        return _from_variables("RANK", "WORLD_SIZE")
    # A batch script has these variables too, but is one process: only srun starts a step.
    is_batch_script = "SLURM_JOB_ID" in variables and "SLURM_STEP_ID" not in variables
    if "SLURM_PROCID" in variables and not is_batch_script:
        of_step = "SLURM_STEP_NUM_TASKS" in variables
        return _from_variables(
            "SLURM_PROCID", "SLURM_STEP_NUM_TASKS" if of_step else "SLURM_NTASKS"
        )
    return 0, 1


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

    @property
    def horizon(self) -> int:
        """`take` need not know of more samples than this."""
        return self.world_size * (self.batch_size + 1)

    def take(self, left: int) -> int:
        """The samples of the next step, over all ranks; 0 ends the epoch."""
        ranks, whole = self.world_size, self.world_size * self.batch_size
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
            steps += bool(self.share(0, taken))
            left -= taken
        return steps
