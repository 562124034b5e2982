"""damacy group: the live members of a rank group, or a whole group on this machine."""

from __future__ import annotations

import json
import os
import signal
import subprocess
import tempfile
import time
from collections.abc import Sequence
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import Annotated

import typer
from rich import box
from rich.table import Table

from damacy.cli.group.etcd_server import installed_server, local_etcd, without_etcd_settings
from damacy.cli.group.members import members_in_etcd, members_on_node
from damacy.cli.terminal import CommandError, bytes_text, console, plain, print_line, spinner
from damacy.distributed.rank_group import SET_ENDPOINTS, check_name, find_endpoints, find_namespace

REPORT_VERSION = 1

_GRACE_S = 5


def group(
    name: Annotated[str, typer.Argument(help="As given to RankGroup.")],
    command: Annotated[
        list[str] | None,
        typer.Argument(help="With --local: what each rank runs, after `--`.", show_default=False),
    ] = None,
    endpoints: Annotated[
        str | None, typer.Option(help="Of etcd.", show_default="NIXL_ETCD_ENDPOINTS")
    ] = None,
    local: Annotated[
        int | None,
        typer.Option(min=1, max=64, metavar="RANKS", help="Start so many ranks here."),
    ] = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print the members as JSON.")] = False,
) -> None:
    """Show the live members of a rank group, or with --local run one on this machine."""
    try:
        check_name("the group's name", name)
    except ValueError as error:
        raise CommandError(str(error)) from None
    if local and (endpoints or as_json):
        raise CommandError("--local runs on this machine, and takes neither --endpoints nor --json")
    if command and not local:
        raise CommandError("a command needs --local, with the number of ranks that run it")
    if not local:
        return _show(name, find_endpoints(endpoints), as_json)
    with tempfile.TemporaryDirectory(prefix="damacy-group-") as temporary, ExitStack() as servers:
        if not command:
            return _demonstrate(name, local, Path(temporary))
        endpoint = ""
        if etcd := installed_server("etcd"):  # only ranks with exports need it
            endpoint = servers.enter_context(local_etcd(etcd, Path(temporary)))
            print_line(f"etcd is at {endpoint}", stderr=True)
        return _run_ranks(command, local, endpoint)


def _show(name: str, endpoints: Sequence[str], as_json: bool) -> None:
    members = members_in_etcd(name, endpoints) if endpoints else members_on_node(name)
    if as_json:
        print(json.dumps({"version": REPORT_VERSION, "members": members}, indent=1))
        return
    if not members:
        elsewhere = f"on this node; if it has etcd, {SET_ENDPOINTS}"
        where = f"under {find_namespace()}" if endpoints else elsewhere
        raise CommandError(f"no rank is in the group {name!r} {where}")
    for job in dict.fromkeys(member["job"] for member in members):
        ranks = [member for member in members if member["job"] == job]
        title = f"{name}, job {job}" if job else name
        print_line(f"{title}: {len(ranks)} of {ranks[0]['world_size']} ranks")
        table = Table("rank", "host", "process", "state", "cache", "exports", box=box.SIMPLE_HEAD)
        for member in ranks:
            cells = [member[column] for column in ("rank", "host", "pid", "state")]
            cells.append(bytes_text(member["pools"].get("cache", 0)))
            cells.append(", ".join(f"{key}={path}" for key, path in member["exports"].items()))
            table.add_row(*(plain(str(cell)) for cell in cells))
        console().print(table)


def _run_ranks(command: Sequence[str], count: int, endpoint: str) -> None:
    """The first that fails ends the others."""
    shared = without_etcd_settings() | {"NIXL_ETCD_ENDPOINTS": endpoint, "WORLD_SIZE": str(count)}
    shared["LOCAL_WORLD_SIZE"] = str(count)
    shared.setdefault("UCX_NET_DEVICES", "lo")
    ranks: list[subprocess.Popen[bytes]] = []
    try:
        for rank in range(count):
            variables = shared | {"RANK": str(rank), "LOCAL_RANK": str(rank)}
            ranks.append(subprocess.Popen(command, env=variables))
        while True:
            statuses = [process.poll() for process in ranks]
            for rank, status in enumerate(statuses):
                if status:
                    raise CommandError(f"rank {rank} ended with status {status}")
            if None not in statuses:
                return
            os.waitid(os.P_ALL, 0, os.WEXITED | os.WNOWAIT)
            time.sleep(0.05)  # in case it was etcd that ended
    finally:
        for process in ranks:
            process.send_signal(signal.SIGTERM)
        for process in ranks:
            with suppress(subprocess.TimeoutExpired):
                process.wait(_GRACE_S)
            process.kill()


def _demonstrate(name: str, count: int, folder: Path) -> None:
    from damacy.cli.group.local_ranks import GroupTrial, epochs_table, run_ranks, write_data

    with spinner("Writing an array"):
        data = write_data(folder, depth=32)
    cache_bytes = data.stored_bytes * 4 // (3 * count)
    with spinner(f"Reading it with {count} ranks"):
        epochs = run_ranks(
            GroupTrial(str(data.path), data, count, cache_bytes, f"{name[:100]}-{os.getpid()}")
        )
    print_line(
        f"{count} ranks, each with a cache of {bytes_text(cache_bytes)}, read"
        f" {bytes_text(data.stored_bytes)} of chunks in each epoch. Every sample was checked."
    )
    console().print(epochs_table(epochs))
