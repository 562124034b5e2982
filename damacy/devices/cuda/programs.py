"""Compiles the CUDA programs that a job needs, side by side. NVRTC gives up the GIL."""

from __future__ import annotations

import sys
from collections.abc import Iterable
from concurrent.futures import Future, ThreadPoolExecutor, wait
from typing import Any

from damacy.devices.cuda import kernels
from damacy.devices.cuda.decoder import Decoder

_QUIET_S = 2.0  # reading them from the cache takes less


def compile_programs(sm: int, decoders: Iterable[type[Decoder]]) -> None:
    """Compile the kernels side by side, so that each `compile_for` then answers at once."""
    pool = ThreadPoolExecutor(thread_name_prefix="damacy-nvrtc")
    jobs: list[Future[Any]] = [pool.submit(kernels.compile_for, sm)]
    jobs += [pool.submit(decoder.compile, sm) for decoder in decoders]
    pool.shutdown(wait=False)  # so that Ctrl-C need not wait
    if wait(jobs, _QUIET_S).not_done and sys.stderr and sys.stderr.isatty():
        print(f"damacy: compiling the GPU's kernels for sm_{sm}, once", file=sys.stderr, flush=True)
    pool.shutdown()
    for job in jobs:
        job.result()
