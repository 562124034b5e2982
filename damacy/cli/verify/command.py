"""damacy verify: decode every chunk of an array, and name those that are damaged."""

from __future__ import annotations

import math
import time
from collections.abc import Sequence
from typing import Annotated

import typer

from damacy.agent import AgentError
from damacy.agent.uris import normalize
from damacy.cli.storage import StorageOption, parse_storage_options
from damacy.cli.terminal import (
    CommandError,
    bytes_text,
    console,
    counted,
    print_line,
    progress_bar,
    spinner,
)
from damacy.cli.verify import chunks
from damacy.cli.verify.members import NotChecked, arrays_under
from damacy.errors import DamacyError, DtypeMismatch, RankMismatch
from damacy.store.catalog.arrays import grid_of
from damacy.store.connection import open_requests
from damacy.store.lookup import read_array_node, read_root
from damacy.store.nodes import Node, node_uri, read_attributes
from damacy.store.requests import Requests

_MAX_READ_FAILURES = 32
_PROGRESS_LINE_PERIOD_S = 10.0


def verify(
    uri: Annotated[str, typer.Argument(help="A Zarr array, or a group or folder of arrays.")],
    storage_options: StorageOption = None,
) -> None:
    """Decode every chunk on the CPU, and name those that are damaged.

    Exits with 1 if something is damaged, missing or could not be checked, and else with 0.
    """
    arrays = faulty = unchecked = 0
    with open_requests(parse_storage_options(storage_options)) as requests:
        for found in _arrays(requests, node_uri(normalize(uri))):
            arrays += 1
            try:
                if not isinstance(found, Node):
                    raise found
                is_sound = _verify_array(requests, found)
                read_attributes(requests, found)  # they must parse, or it cannot be opened
                faulty += not is_sound
            except (NotChecked, DtypeMismatch, RankMismatch) as error:  # it may well be sound
                unchecked += 1
                print_line(f"not checked: {error}")
            except (DamacyError, AgentError, OSError) as error:
                faulty += 1
                print_line(f"FAULT: {error}")
    if arrays > 1:
        rest = f", and {unchecked} could not be checked" if unchecked else ""
        print_line(f"{faulty} of {arrays} arrays have faults{rest}")
    if faulty or unchecked:
        raise typer.Exit(1)


def _arrays(requests: Requests, root: str) -> Sequence[Node | Exception]:
    root, top = read_root(requests, root)
    if top and not top.is_group:
        return [top]
    with spinner(f"Listing {root}"):
        arrays = arrays_under(requests, root, top)
    if top and not arrays:
        raise CommandError(f"{root} holds no array; check the path")
    if top and not requests.has_listings(root):
        print_line("A web server has no listings: members are found by the metadata", stderr=True)
    return arrays or [read_array_node(requests, root)]  # which says what is there


def _verify_array(requests: Requests, node: Node) -> bool:
    array = chunks.array_of(node)
    metadata = array.metadata
    files = math.prod(array.file_grid)
    count = math.prod(grid_of(metadata.shape, metadata.chunk_shape))
    total, read_failures, previous = chunks.ChunkTally(), 0, ""
    with _VerifyProgress(count) as progress:
        for tally in chunks.check(requests, array, ((number, None) for number in range(files))):
            total.add_counts(tally)
            for fault in tally.faults:
                if str(fault) != previous:  # one cause may fail many files
                    progress.print(previous := str(fault))
                read_failures += isinstance(fault, AgentError)
            if read_failures >= _MAX_READ_FAILURES:
                raise CommandError(f"stopped after {read_failures} failed reads of {array.uri}")
            progress.show(total.chunks)
    parts = [f"{total.sound:,} sound ({bytes_text(total.stored_bytes)})"]
    parts += [f"{total.absent:,} absent (the fill value)"] if total.absent else []
    parts += [f"{total.failed:,} DAMAGED or unreadable"] if total.failed else []
    print_line(f"{array.uri}: {counted(count, 'chunk')}: {', '.join(parts)}")
    return not total.failed


class _VerifyProgress:
    """A bar on a terminal, and in a job's log a line now and then."""

    def __init__(self, count: int) -> None:
        self._count = count
        self._bar = progress_bar()
        self._task = self._bar.add_task("", total=count)
        self._on_terminal = console(stderr=True).is_terminal
        self._line_at = time.monotonic() + _PROGRESS_LINE_PERIOD_S

    def show(self, done: int) -> None:
        text = f"{done:,} of {self._count:,} chunks"
        self._bar.update(self._task, completed=done, description=text)
        if not self._on_terminal and time.monotonic() >= self._line_at:
            self._line_at = time.monotonic() + _PROGRESS_LINE_PERIOD_S
            print_line(text, stderr=True)

    def print(self, result: str) -> None:
        """While the bar runs, rich would send this to stderr."""
        self._pause()
        print_line(result)
        self.__enter__()

    def __enter__(self) -> _VerifyProgress:
        if self._on_terminal:
            self._bar.start()
        return self

    def __exit__(self, *exception: object) -> None:
        self._pause()

    def _pause(self) -> None:
        if self._on_terminal:
            self._bar.stop()
