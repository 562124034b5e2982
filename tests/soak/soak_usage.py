"""What the process holds over time, and whether that is flat."""

import statistics
import time
from contextlib import suppress
from pathlib import Path

import psutil

from damacy.agent.workers import usable_cores

# Pools of threads and connections start theirs as they are needed, and a stall holds one more.
TOLERANCES = {"memory (MiB)": 16, "threads": 4, "descriptors": 6, "GPU memory (MiB)": 8}
SETTLE_S = 15  # the clients' idle threads end after 10 s


def thread_counts():
    """obstore's threads, and all others."""
    names = []
    for task in Path("/proc/self/task").iterdir():
        with suppress(OSError):  # it has just ended
            names.append((task / "comm").read_text())
    of_obstore = sum(name.startswith("tokio-") for name in names)
    return of_obstore, len(names) - of_obstore


def obstore_threads_end():
    """It starts one for each reply that waits for the GIL, and keeps them while requests go on.

    So their number is that of the largest burst so far. Only a rest tells that from a leak.
    """
    deadline = time.monotonic() + SETTLE_S
    while thread_counts()[0] > usable_cores():
        if time.monotonic() > deadline:
            return False
        time.sleep(0.05)
    return True


class Usage:
    def __init__(self, gpu=False):
        self._gpu = gpu
        self._samples = []

    def __len__(self):
        return len(self._samples)

    def settle(self):
        """A stalled request's threads and connections outlive its pipeline. Only a leak stays."""
        if not self._samples:
            return
        most_threads = min(sample[1] for sample in self._samples) + TOLERANCES["threads"]
        most_descriptors = min(sample[2] for sample in self._samples) + TOLERANCES["descriptors"]
        process, deadline = psutil.Process(), time.monotonic() + SETTLE_S
        while time.monotonic() < deadline:
            if thread_counts()[1] <= most_threads and process.num_fds() <= most_descriptors:
                return
            time.sleep(0.05)

    def sample(self):
        process = psutil.Process()
        held = [process.memory_info().rss / 2**20, thread_counts()[1], process.num_fds()]
        if self._gpu:
            import torch

            free, total = torch.cuda.mem_get_info()
            held.append((total - free - torch.cuda.memory_reserved()) / 2**20)
        self._samples.append(held)

    def quarters(self):
        """Each measure's median in each quarter of the run."""
        cuts = [len(self) * quarter // 4 for quarter in range(5)]
        return {
            name: [statistics.median(values[cuts[i] : cuts[i + 1]]) for i in range(4)]
            for name, values in zip(TOLERANCES, zip(*self._samples, strict=True), strict=False)
        }

    def grown(self, slack=1):
        """From the second quarter to the last; the first warms up."""
        return [
            name
            for name, (_, second, _, last) in self.quarters().items()
            if last - second > slack * TOLERANCES[name]
        ]

    def __str__(self):
        return "\n".join(
            f"  {name}, by quarter: " + ", ".join(f"{each:.1f}" for each in medians)
            for name, medians in self.quarters().items()
        )
