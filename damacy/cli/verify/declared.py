"""The members that a group's own metadata promises, and whether they are what it says."""

from __future__ import annotations

from enum import Enum, auto
from typing import NamedTuple

from damacy.errors import DecodeError, NotFound
from damacy.formats.ome import SERIES_AHEAD, Ome, is_inner_path
from damacy.store.nodes import Node, consolidated_paths, read_attributes, read_node
from damacy.store.requests import Requests


class Role(Enum):
    OPTIONAL = auto()
    MEMBER = auto()
    ARRAY = auto()
    WELL = auto()
    IMAGE = auto()


class DeclaredMembers(NamedTuple):
    roles: dict[str, Role]  # by path from the group
    copied: list[str]  # the paths in its consolidated metadata
    names_all: bool  # as far as metadata can
    faults: list[DecodeError]


def declared_members(requests: Requests, group: Node) -> DeclaredMembers:
    ome = _ome(requests, group)
    copied = list(filter(is_inner_path, consolidated_paths(requests, group)))
    lists = [(pyramid.levels, Role.ARRAY) for pyramid in ome.pyramids]
    lists.append((ome.parts, Role.WELL if ome.is_plate else Role.IMAGE))
    if group.uri.endswith("/labels"):  # elsewhere, an attribute `labels` may mean anything
        lists.append((ome.labels, Role.MEMBER))
    roles = dict.fromkeys(ome.customary + ome.labels.valid, Role.OPTIONAL)
    roles |= dict.fromkeys(copied, Role.MEMBER)
    if ome.has_series:
        companion = read_node(requests, f"{group.uri}/OME", is_guess=True)
        series = (_ome(requests, companion) if companion else Ome({})).series
        lists.append((series, Role.IMAGE))
        roles |= dict.fromkeys([] if series.valid else _numbered(requests, group), Role.IMAGE)
    for paths, role in lists:
        roles |= dict.fromkeys(paths.valid, role)
    faults = [
        DecodeError(
            f"{group.uri} has an entry in its OME metadata that names no path inside it:"
            f" {entry!r:.200}; correct it"
        )
        for paths, _ in lists
        for entry in paths.malformed[:1]
    ]
    is_complete = ome.is_plate_or_well or group.uri.endswith("/OME")
    names_all = is_complete or any(role is not Role.OPTIONAL for role in roles.values())
    return DeclaredMembers(roles, copied, names_all, faults)


def check_role(requests: Requests, group: Node, path: str, member: Node | None, role: Role) -> None:
    if role is Role.OPTIONAL:
        return
    listed = f"{group.uri} lists {path!r} in its metadata"
    if member is None:
        raise NotFound(f"{listed}, but has no such array or group; complete the copy")
    if (
        (role is Role.ARRAY and member.is_group)
        or (role is Role.WELL and not _ome(requests, member).is_plate_or_well)
        or (role is Role.IMAGE and not _ome(requests, member).levels.valid)
    ):
        raise NotFound(f"{listed}, but that is no {role.name.lower()}; restore its metadata")


def _ome(requests: Requests, node: Node) -> Ome:
    return Ome(read_attributes(requests, node).content or {})


def _numbered(requests: Requests, group: Node) -> list[str]:
    """The images of bioformats2raw, up to the last that is found. They are numbered from 0."""
    count = number = 1
    while number < count + SERIES_AHEAD:
        if read_node(requests, f"{group.uri}/{number}", is_guess=True):
            count = number + 1
        number += 1
    return [str(n) for n in range(count)]
