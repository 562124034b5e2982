"""damacy cache: show or clear a disk cache."""

from __future__ import annotations

import json
import os
from datetime import datetime
from typing import Annotated

import typer

from damacy.agent.uris import normalize
from damacy.cli.terminal import CommandError, bytes_text, counted, print_line
from damacy.plugins.disk.folder import CacheFolder
from damacy.plugins.disk.space import default_bytes


def cache(
    folder: Annotated[str, typer.Argument(help="The folder that jobs are given as disk_cache.")],
    clear: Annotated[
        bool, typer.Option("--clear", help="Empty it. Running jobs go on, and fill it again.")
    ] = False,
    as_json: Annotated[bool, typer.Option("--json", help="Print one JSON object.")] = False,
) -> None:
    """Show what a disk cache holds of yours, or clear it. Other files in the folder are left."""
    own = CacheFolder(normalize(folder))
    if not os.path.isdir(own.parent):
        raise CommandError(f"{own.parent} is no folder; give the path that jobs have as disk_cache")
    exists = os.path.isdir(own.path)
    segments = own.sizes() if exists else []
    nbytes, ranges = sum(each.nbytes for each in segments), sum(each.records for each in segments)
    if clear and exists:
        own.clear()
    latest = max((each.used_at for each in segments), default=None)
    used = latest and datetime.fromtimestamp(latest / 1e9).astimezone().isoformat(" ", "seconds")
    if as_json:
        found = {"path": own.path, "bytes": nbytes, "ranges": ranges, "last_used": used}
        print(json.dumps({**found, "cleared": clear}))
    elif clear:
        print_line(f"Removed {bytes_text(nbytes)} from {own.parent}")
    elif not segments:
        print_line(f"{own.parent} holds no chunks of yours")
    else:
        print_line(f"{own.path} holds {bytes_text(nbytes)} in {counted(ranges, 'range')}")
        print_line(f"Last used: {used}")
        print_line(f"Without disk_cache_bytes, it may grow to {bytes_text(default_bytes(own))}")
