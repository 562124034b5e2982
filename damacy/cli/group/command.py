"""damacy group: the live members of a rank group, or a whole group on this machine."""

from __future__ import annotations

import json
import os
import signal
import subprocess
import tempfile
import time
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import asdict
from pathlib import Path
from typing import Annotated, Any

import typer
from rich import box
from rich.table import Table

from damacy.agent.group.records import FORMAT, LAYOUT, STATE, GroupKeys, Member
from damacy.cli.group.etcd_server import find_server, local_etcd, without_etcd_settings
from damacy.cli.terminal import CommandError, bytes_text, console, plain, print_line, spinner
from damacy.distributed.rank_group import check_name, find_endpoints, find_namespace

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
        typer.Option(min=1, max=64, metavar="RANKS", help="Start etcd and so many ranks here."),
    ] = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print the members as JSON.")] = False,
) -> None:
    """Show the live members of a rank group, or with --local run one on this machine."""
    try:
        check_name("the group's name", name)
    except ValueError as error:
        raise CommandError(str(error)) from None
    if local and (endpoints or as_json):
        raise CommandError("--local starts its own etcd, and takes neither --endpoints nor --json")
    if command and not local:
        raise CommandError("a command needs --local, with the number of ranks that run it")
    if not local:
        return _show(name, _members(name, endpoints), as_json)
    etcd = find_server("etcd")
    with (
        tempfile.TemporaryDirectory(prefix="damacy-group-") as temporary,
        local_etcd(etcd, Path(temporary)) as endpoint,
    ):
        print_line(f"etcd is at {endpoint}", stderr=True)
        if command:
            return _run_ranks(command, local, endpoint)
        return _demonstrate(name, local, endpoint, Path(temporary))


def _members(name: str, endpoints: str | None) -> list[dict[str, Any]]:
    from damacy.plugins.cluster.etcd import Etcd

    keys = GroupKeys(find_namespace(), name)
    entries, _ = Etcd(find_endpoints(endpoints)).snapshot(keys.of_all_jobs)
    values = {place: entry.value or b"" for entry in entries if (place := keys.parse(entry.key))}
    members = []
    for place in sorted(place for place in values if place.kind == LAYOUT):
        if not (member := Member.decode(values[place])):
            raise CommandError(f"rank {place.rank} runs another version of damacy; use that one")
        state = values.get(place._replace(kind=STATE), b"").decode(errors="replace")
        members.append({"job": place.job, "state": state, **asdict(member)})
    return members


def _show(name: str, members: list[dict[str, Any]], as_json: bool) -> None:
    if as_json:
        print(json.dumps({"version": FORMAT, "members": members}, indent=1))
        return
    if not members:
        raise CommandError(f"no rank is in the group {name!r} under {find_namespace()}")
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


def _demonstrate(name: str, count: int, endpoint: str, folder: Path) -> None:
    from damacy.cli.group.local_ranks import GroupTrial, epochs_table, run_ranks, write_data

    with spinner("Writing an array"):
        data = write_data(folder, depth=32)
    cache_bytes = data.stored_bytes * 4 // (3 * count)
    with spinner(f"Reading it with {count} ranks"):
        epochs = run_ranks(GroupTrial(str(data.path), data, count, cache_bytes, name, endpoint))
    print_line(
        f"{count} ranks, each with a cache of {bytes_text(cache_bytes)}, read"
        f" {bytes_text(data.stored_bytes)} of chunks in each epoch. Every sample was checked."
    )
    console().print(epochs_table(epochs))
