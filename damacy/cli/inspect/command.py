"""damacy inspect: what a store holds, where it is decoded, and what crops of it cost."""

from __future__ import annotations

import math
from collections.abc import Iterable
from typing import Annotated

import typer

from damacy.agent import AgentError
from damacy.agent.uris import normalize
from damacy.cli.crops import Shape, choose_crop, parse_crop
from damacy.cli.inspect.cost import Estimator
from damacy.cli.inspect.describe import cost_rows, layout_rows
from damacy.cli.storage import StorageOption, parse_storage_options
from damacy.cli.terminal import CommandError, print_line, shape_text, spinner
from damacy.errors import DamacyError
from damacy.store.connection import open_requests
from damacy.store.lookup import read_root
from damacy.store.nodes import Node, node_uri
from damacy.store.requests import Requests
from damacy.store.walk import walk_listings

MAX_FOLDERS = 10_000


def inspect(
    uri: Annotated[str, typer.Argument(help="A Zarr array or group, or a folder above some.")],
    crop: Annotated[
        str | None,
        typer.Option(
            metavar="Z,Y,X",
            help="The crop's size along the last axes; it is 1 along the others.",
            show_default="a small one for each array",
        ),
    ] = None,
    storage_options: StorageOption = None,
) -> None:
    """Show the arrays in a store, where each is decoded, and what random crops of it cost."""
    sides = None if crop is None else parse_crop(crop)
    with open_requests(parse_storage_options(storage_options)) as requests:
        root, top = read_root(requests, node_uri(normalize(uri)))
        if top and not top.is_group:
            _ArrayPrinter(requests, sides).show(root, top, depth=0)
            return
        with spinner(f"Listing {root}"):
            listed = walk_listings(requests, root, MAX_FOLDERS)
            below = [(path, node) for path, node in listed if node is not None]
            below.sort(key=lambda each: _order(each[0]))
        if not top and not below:
            raise CommandError(f"there is no Zarr array or group at or under {root}")
        printer = _ArrayPrinter(requests, sides)
        print_line(f"{root}  {'group' if top else 'folder'}")
        if not below:
            _print(1, "nothing is listed in it; on a web server, name an array")
        for path, node in below:
            depth = path.count("/") + 1
            try:
                if not isinstance(node, Node):
                    raise node
                if node.is_group:
                    _print(depth, f"{path}  group")
                else:
                    printer.show(path, node, depth)
            except (DamacyError, AgentError) as error:
                _print(depth, f"{path or '.'}  not read: {error}")


def fit_crop(sides: Shape, shape: Shape) -> Shape:
    """One crop serves a whole hierarchy, whose arrays differ in rank and size."""
    padded = (1,) * len(shape) + sides
    return tuple(map(min, padded[-len(shape) :], shape))


class _ArrayPrinter:
    """A plate has thousands of arrays in a few layouts, so each layout is sampled once."""

    def __init__(self, requests: Requests, sides: Shape | None) -> None:
        self._estimator = Estimator(requests)
        self._sides = sides
        self._first_with: dict[object, str] = {}

    def show(self, name: str, node: Node, depth: int) -> None:
        metadata = node.array()
        shape = metadata.shape
        title = f"{name}  {shape_text(shape) or 'scalar'} {metadata.dtype}"
        title += f", Zarr v{metadata.zarr_format}"
        rows = tuple(layout_rows(metadata))
        layout = shape, metadata.dtype, rows
        if layout in self._first_with:
            _print(depth, f"{title}, laid out as {self._first_with[layout]}")
            return
        _print(depth, title)
        _print_rows(depth + 2, rows)
        if not shape or 0 in shape:
            _print_rows(depth + 2, [("crops", "there is nothing to crop")])
            return
        crop = fit_crop(self._sides, shape) if self._sides else choose_crop(shape)
        cost = self._estimator.cost(node.uri, metadata, crop)
        _print_rows(depth + 2, cost_rows(metadata, crop, cost))
        self._first_with[layout] = name


def _order(path: str) -> list[tuple[float, str]]:
    """Parents first, then 2 before 10 before names."""
    return [(len(name) if name.isdecimal() else math.inf, name) for name in path.split("/")]


def _print(depth: int, text: str) -> None:
    print_line("  " * depth + text)


def _print_rows(depth: int, rows: Iterable[tuple[str, str]]) -> None:
    for label, text in rows:
        _print(depth, f"{label:<12}{text}")
