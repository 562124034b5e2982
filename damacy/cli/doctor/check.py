"""What a probe is given, and what it finds."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping
from enum import StrEnum
from typing import Any, NamedTuple

from damacy.cli.options import DeviceChoice


class Severity(StrEnum):
    OK = "ok"
    UNUSED = "unused"  # absent or broken, but nothing that is configured needs it
    WARNING = "warning"  # it works, but slower or with a smaller limit
    FAILED = "failed"


class Check(NamedTuple):
    name: str
    level: Severity
    detail: str
    fix: str = ""


def failure(name: str, error: Exception, general_fix: str) -> Check:
    """Our errors end in their fix."""
    detail, _, fix = str(error).partition("; ")
    return Check(name, Severity.FAILED, detail, fix or general_fix)


class Case(NamedTuple):
    uri: str | None
    device: DeviceChoice
    gds: bool  # it is demanded
    storage_options: Mapping[str, Any]
    timeout_s: float
    disk_cache: str | None = None


class Probe(NamedTuple):
    name: str
    run: Callable[[Case], Iterator[Check]]
    fix_if_stuck: str = ""
    needed: Callable[[Case], bool] = lambda case: True  # if not, a hang or crash only warns
    patience: int = 1  # times the time limit
    after: str = ""  # a probe that it would hang with
