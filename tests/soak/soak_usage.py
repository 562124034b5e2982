"""What the process holds over time, and whether that is flat."""

import statistics
import time

import psutil

# Pools of threads and connections start theirs as they are needed, and a stall holds one more.
TOLERANCES = {"memory (MiB)": 16, "threads": 4, "descriptors": 6, "GPU memory (MiB)": 8}
SETTLE_S = 15  # the clients' idle threads end after 10 s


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
            if process.num_threads() <= most_threads and process.num_fds() <= most_descriptors:
                return
            time.sleep(0.05)

    def sample(self):
        process = psutil.Process()
        held = [process.memory_info().rss / 2**20, process.num_threads(), process.num_fds()]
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
