"""Finds the live members of a rank group, as the rows that `damacy group --json` prints."""

from __future__ import annotations

import socket
from collections.abc import Sequence
from contextlib import closing
from dataclasses import asdict
from typing import Any

from damacy.agent.group.node.meeting import visit_all
from damacy.agent.group.node.rank_table import RankTable
from damacy.agent.group.records import JOINING, LAYOUT, READING, STATE, GroupKeys, Member
from damacy.cli.terminal import CommandError
from damacy.distributed.rank_group import find_namespace


def members_in_etcd(name: str, endpoints: Sequence[str]) -> list[dict[str, Any]]:
    from damacy.plugins.cluster.etcd import Etcd

    keys = GroupKeys(find_namespace(), name)
    entries, _ = Etcd(endpoints).snapshot(keys.of_all_jobs)
    values = {place: entry.value or b"" for entry in entries if (place := keys.parse(entry.key))}
    members = []
    for place in sorted(place for place in values if place.kind == LAYOUT):
        if not (member := Member.decode(values[place])):
            raise CommandError(f"rank {place.rank} runs another version of damacy; use that one")
        state = values.get(place._replace(kind=STATE), b"").decode(errors="replace")
        members.append({"job": place.job, "state": state, **asdict(member)})
    return members


def members_on_node(name: str) -> list[dict[str, Any]]:
    """Of this user's groups that have no etcd."""
    members: list[dict[str, Any]] = []
    for meeting in visit_all(name):
        with closing(meeting):
            table = RankTable(meeting)
            for rank, record in table.others().items():
                member = Member(
                    agent="",
                    rank=rank,
                    world_size=meeting.world_size,
                    host=socket.gethostname(),
                    pid=record.pid,
                    transport="",
                    node=meeting.node.hex(),
                    pools={"cache": record.cache_bytes},
                    data=[],
                    exports={},
                )
                state = READING if table.is_settled else JOINING
                members.append({"job": meeting.job, "state": state.decode(), **asdict(member)})
    return sorted(members, key=lambda member: (member["job"], member["rank"]))
