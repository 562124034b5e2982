"""Options that several commands take."""

from __future__ import annotations

import math
from typing import Annotated, Literal

import typer

DeviceChoice = int | Literal["cpu", "auto"]
DeviceOption = Annotated[
    str,
    typer.Option(metavar="auto|cpu|INDEX", help="Where batches go; auto is a GPU if there is one."),
]


def parse_device(text: str) -> DeviceChoice:
    match text.strip().lower().removeprefix("cuda:"):  # as torch spells it
        case "auto":
            return "auto"
        case "cpu":
            return "cpu"
        case "cuda" | "gpu":
            return 0
        case index if index.isdecimal() and len(index) <= 4:
            return int(index)
    raise typer.BadParameter(f"{text!r} is not auto, cpu or a GPU index", param_hint="--device")


def check_seconds(seconds: float | None) -> float | None:
    if seconds is not None and not 0 < seconds < math.inf:
        raise typer.BadParameter(f"{seconds} is not a positive number")
    return seconds
