"""Checks torch, whose tensors a Loader gives by default. Without its GPU, a Loader takes none."""

from __future__ import annotations

import warnings
from collections.abc import Iterator

from damacy.cli.doctor import gpu
from damacy.cli.doctor.check import Case, Check, Severity
from damacy.cli.isolation import call_isolated
from damacy.cli.terminal import CommandError
from damacy.version import installed


def torch_build(case: Case) -> Iterator[Check]:
    version = installed("torch").get("torch")
    if not version or not gpu.uses_gpu(case):
        yield Check("torch", Severity.UNUSED, version or "not installed")
        return
    major, minor = gpu.cuda_version()
    try:  # apart, since it would meet the CUDA libraries that other probes have loaded
        problem = call_isolated(_why_no_gpu, major)
    except CommandError as error:
        problem = f"does not load ({error})"
    if not problem:
        yield Check("torch", Severity.OK, f"{version}; it can use the GPU")
        return
    fix = (
        f"install a build of torch for CUDA {major}.{minor} or older (see pytorch.org), or give"
        ' the Loader output="cupy"'
    )
    yield Check("torch", Severity.WARNING, f"{version} {problem}", fix)


def _why_no_gpu(driver_major: int) -> str | None:
    try:
        import torch
    except Exception as error:  # its native libraries fail in many ways
        return f"does not load ({error})"
    with warnings.catch_warnings(record=True) as remarks:
        warnings.simplefilter("always")
        if torch.cuda.is_available():
            return None
    if not (built_for := torch.version.cuda):
        cause = "is built without CUDA"
    elif int(built_for.partition(".")[0]) > driver_major:
        cause = f"is built for CUDA {built_for}, which is newer than the driver"
    else:
        cause = "finds no GPU" + "".join(f" ({each.message})" for each in remarks[:1])
    return f'{cause}, so a Loader with device="auto" uses the CPU'
