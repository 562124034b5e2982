"""damacy preview: a picture of a few random crops, with their labels."""

from __future__ import annotations

import os
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Annotated, Any

import numpy as np
import typer

from damacy.cli.crops import Shape, parse_crop
from damacy.cli.storage import StorageOption, parse_storage_options
from damacy.cli.terminal import CommandError, counted, print_line, spinner
from damacy.hierarchy import opening
from damacy.hierarchy.array import Array, is_packed
from damacy.hierarchy.group import Group, some_of
from damacy.training.fields.field import Field
from damacy.training.fields.sources import Source
from damacy.training.loader import MAX_PREVIEW_SAMPLES, Loader
from damacy.training.preview.panels import MOST_CHANNELS, plane_among
from damacy.training.sampling.samplers import RandomCrops

_SIDE = 256  # of the default crop
_MOST_ARRAYS = 6  # of a group


def preview(
    uri: Annotated[str, typer.Argument(help="An array, an OME-Zarr image or plate, or a group.")],
    output: Annotated[
        str, typer.Option("--output", "-o", metavar="FILE", help="The picture to write.")
    ] = "preview.png",
    labels: Annotated[
        str | None,
        typer.Option(
            metavar="URI",
            help="An array of labels to lay over the crops.",
            show_default="an OME-Zarr image's own",
        ),
    ] = None,
    crop: Annotated[
        str | None,
        typer.Option(
            metavar="Z,Y,X",
            help="The crop's size along the last axes; it is 1 along the others.",
            show_default=f"a plane of up to {_SIDE} x {_SIDE}",
        ),
    ] = None,
    count: Annotated[int, typer.Option(min=1, max=MAX_PREVIEW_SAMPLES, help="Crops.")] = 6,
    seed: Annotated[int, typer.Option(min=0, max=2**64 - 1, help="Gives other crops.")] = 0,
    foreground: Annotated[
        bool, typer.Option("--foreground", help="Put each crop on a label. It reads them all.")
    ] = False,
    storage_options: StorageOption = None,
) -> None:
    """Write a picture of a few random crops, with labels laid over the image."""
    sides, options = crop and parse_crop(crop), parse_storage_options(storage_options)
    output = os.path.expanduser(output)
    if not output.lower().endswith(".png"):
        raise typer.BadParameter(f"{output!r} does not end in .png", param_hint="--output")
    sources = _sources(opening.open(uri, storage_options=options), count, seed)
    if labels is not None:
        if len(sources) > 1:
            raise CommandError(f"{uri} holds several images; name the one that --labels go with")
        sources[0]["label"] = _finest(opening.open(labels, storage_options=options))
    mask = next((name for name in sources[0] if name.startswith("label")), None)
    if foreground and not mask:
        raise CommandError(f"{uri} has no labels for --foreground; name some with --labels")
    fields = {name: _field(name, [source[name] for source in sources]) for name in sources[0]}
    shape = _crop_shape(sources, sides or None)
    within = None if labels is None else "label"  # which may be a small box in the image
    if within:
        fields[within] = replace(fields[within], pad=0)
    on = mask if foreground else None
    crops = RandomCrops(sources, shape, count, seed=seed, foreground=on, within=within)
    with Loader(crops, 1, fields=fields, output="numpy") as loader, spinner("Reading crops"):
        loader.preview(count).savefig(output)
    for number, source in enumerate(sources):
        print_line(f"source {number}: {next(iter(source.values())).uri}")
    print_line(f"Wrote {counted(count, 'crop')} to {output}")


def _sources(node: Array | Group, count: int, seed: int) -> list[Source]:
    """Of many images, no more than there are crops."""
    if isinstance(node, Array):
        return [{"image": node}]
    if not (images := node.images):
        return [_pictured_arrays(node)]
    chosen = np.random.default_rng(seed).permutation(len(images))[:count]
    images = [images[number] for number in sorted(chosen)]
    names = [name for name in images[0].labels if all(name in each.labels for each in images)]
    return [
        {"image": _finest(image)} | {f"labels/{n}": _finest(image.labels[n]) for n in names}
        for image in images
    ]


def _finest(node: Array | Group) -> Array:
    if isinstance(node, Group) and not node.levels:
        raise CommandError(f"{node.uri} is a group, not an array; it holds {some_of(node)}")
    return node if isinstance(node, Array) else node.levels[0]


def _pictured_arrays(group: Group) -> Source:
    """The first of its arrays with the most voxels, and those that end in the same two axes."""
    members = {name: group._find(name) for name in group}
    arrays = {name: a for name, a in members.items() if isinstance(a, Array) and a.shape}
    if not arrays:
        raise CommandError(f"{group.uri} has no array of its own; name one in {some_of(group)}")
    names = sorted(arrays, key=lambda name: -np.prod(arrays[name].shape, dtype=float))
    first = arrays[names[0]]

    def is_alike(array: Array) -> bool:
        if array.dims and first.dims:
            return array.dims[-2:] == first.dims[-2:] and set(array.dims) <= set(first.dims)
        return len(array.shape) > 1 and first.shape[-len(array.shape) :] == array.shape

    alike = [name for name in names if name == names[0] or is_alike(arrays[name])]
    return {name: arrays[name] for name in alike[:_MOST_ARRAYS]}


def _field(name: str, arrays: Sequence[Array]) -> Field:
    """The same array of each source. Channels that the picture has no room for are not read."""
    first = arrays[0]
    select: dict[str | int, Any] = {}
    if (axis := first._channel_axis) is not None and first.dims:
        known = [each for each in first.channels or () if each]
        shared = [n for n in known if all((a.channels or ()).count(n) == 1 for a in arrays)]
        chosen = shared or range(min(array.shape[axis] for array in arrays))
        select[first.dims[axis]] = list(chosen[:MOST_CHANNELS])
    is_mixed = len({array.dtype for array in arrays}) > 1
    is_decoded = not name.startswith("label") and any(map(is_packed, arrays))
    return Field(select=select, decode_cf=is_decoded, dtype="f64" if is_mixed else None)


def _crop_shape(sources: Sequence[Mapping[str, Array]], sides: Shape | None) -> Any:
    name = max(sources[0], key=lambda each: len(sources[0][each].shape))
    first = sources[0][name]
    if len({len(source[name].shape) for source in sources}) > 1:
        raise CommandError("the images have different axes; name one of them")
    lengths = np.min([source[name].shape for source in sources], axis=0).tolist()
    if sides:
        if len(sides) > len(lengths):
            raise CommandError(f"--crop has {len(sides)} axes, and {first.uri} has {len(lengths)}")
        return [1] * (len(lengths) - len(sides)) + list(sides)
    shown = plane_among(lengths, first.dims or (), first._channel_axis) or [
        lengths.index(max(lengths))
    ]
    return [min(n, _SIDE) if axis in shown else 1 for axis, n in enumerate(lengths)]
