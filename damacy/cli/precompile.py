"""damacy precompile: compile the GPU's kernels now, as when an image is built."""

from __future__ import annotations

import re
from typing import Annotated

import typer

from damacy.cli.terminal import CommandError, print_line, spinner

_ARCHITECTURE = re.compile(r"(?:sm_?)?([1-9][0-9]?)\.?([0-9])")


def precompile(
    architectures: Annotated[
        list[str] | None,
        typer.Argument(
            help="Such as sm_90 or 9.0 for an H100. By default, those of this machine's GPUs.",
            show_default=False,
        ),
    ] = None,
) -> None:
    """Compile the GPU's kernels, so that no later run has to. It needs no GPU and no data.

    For an image, run it as the user and with the XDG_CACHE_HOME that the image runs with.
    """
    from damacy.devices.cuda import context, image_cache
    from damacy.devices.cuda.decoders import decoder_types
    from damacy.devices.cuda.programs import compile_programs

    wanted = set(map(_number_of, architectures)) if architectures else context.architectures()
    if not wanted:
        print_line("There is no GPU here, and the CPU needs nothing compiled.")
        print_line("For another machine, name its GPU's architecture: damacy precompile sm_90")
        return
    if not image_cache.is_writable():
        raise CommandError(
            f"kernels cannot be kept in {image_cache.folder()}; set XDG_CACHE_HOME to a writable"
            " folder"
        )
    for sm in sorted(wanted):
        with spinner(f"Compiling for sm_{sm}"):
            compile_programs(sm, decoder_types().values())
    print_line(f"The kernels are kept in {image_cache.folder()}")


def _number_of(architecture: str) -> int:
    if not (match := _ARCHITECTURE.fullmatch(architecture.strip().lower())):
        raise CommandError(
            f"{architecture} is no GPU architecture; give one such as sm_90, or what"
            " `nvidia-smi --query-gpu=compute_cap --format=csv` shows"
        )
    return int(match[1] + match[2])
