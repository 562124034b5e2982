"""What is known of the fault that ended the CUDA context, and the one message that says it.

After an illegal access, every CUDA call of the process fails alike. Only the first to fail says
anything about the cause, so that one is kept, for the whole process.
"""

from __future__ import annotations

import threading
from dataclasses import dataclass

from damacy.devices.interface import Device
from damacy.errors import NativeCudaError

# The errors that cuda.h says leave the context unusable.
STICKY = frozenset({226, 700, 702, 710, 714, 715, 716, 717, 718, 719, 721, 810, 911})


@dataclass
class Sighting:
    problem: str
    thread: str
    placing: str = ""  # what debug_sync found


sightings: list[Sighting] = []  # the first counts; a list, as finalizers add to it without a lock


def note(problem: str) -> None:
    if not sightings:
        sightings.append(Sighting(problem, threading.current_thread().name))


def place(placing: str) -> None:
    if sightings:
        sightings[0].placing = sightings[0].placing or placing


def error(in_flight: range | None = None) -> NativeCudaError:
    first = sightings[0]
    stage = first.thread.removeprefix("damacy-")
    seen_by = f"damacy's {stage} stage" if stage != first.thread else f"the thread {stage}"
    lines = [f"the CUDA context is dead: {first.problem}, first seen by {seen_by}."]
    if in_flight is not None:
        lines.append(_name_batches(in_flight))
    lines += [
        first.placing
        or "CUDA reports a fault late, so any kernel of this process may have caused it, damacy's"
        " or yours; debug_sync=True tells which.",
        "The process must restart: no CUDA call can succeed in it again.",
        "To find the kernel, run: compute-sanitizer --tool memcheck python YOUR_SCRIPT.py",
    ]
    return NativeCudaError("\n".join(lines))


def explain_if_dead(raised: BaseException, device: Device, in_flight: range) -> None:
    """Add our text as a note to the error of a framework that met the dead context first."""
    if not isinstance(raised, NativeCudaError) and (dead := device.fatal_error(in_flight, True)):
        raised.add_note(f"damacy: {dead}")


def _name_batches(ids: range) -> str:
    if not ids:
        return "No batch was in flight."
    which = f"Batch {ids[0]} was" if len(ids) == 1 else f"Batches {ids[0]} to {ids[-1]} were"
    return f"{which} in flight (counting from 0)."
