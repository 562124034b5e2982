"""Finds the OME-Zarr images of a group: all of them, or an error."""

from __future__ import annotations

from collections.abc import Iterator

from damacy.diagnostics.log import log
from damacy.errors import DamacyError, DecodeError, NotFound
from damacy.formats.ome import Ome, is_series_number
from damacy.hierarchy.group import Array, Group, some_of

_REMEDY = "restore its attributes, or pick the other images by their paths"


def images_of(group: Group) -> list[Group]:
    images = _images(group)
    taken = {image.uri for image in images}
    if others := [uri for uri in _image_uris(group) if uri not in taken]:
        log.warning(
            "%r holds images that its OME metadata does not list, and `images` leaves them out: %s",
            group.uri,
            some_of(uri.removeprefix(f"{group.uri}/") for uri in others),
        )
    return images


def _image_uris(group: Group) -> Iterator[str]:
    if Ome(group.attrs).is_image:
        yield group.uri
        return
    for member in group._members.values():
        if isinstance(member, Group):
            yield from _image_uris(member)


def _images(group: Group) -> list[Group]:
    ome = Ome(group.attrs)
    if ome.is_image:
        if not ome.levels.valid:
            raise DecodeError(f"{group.uri} names no level in 'multiscales'; {_REMEDY}", "open")
        return [group]
    if parts := group._well_formed(ome.parts, "plate or well"):
        return _declared_images(group, parts)
    if ome.has_series:
        return _series(group)
    if group.uri.endswith("/labels"):  # elsewhere, an attribute `labels` may mean anything
        for path in ome.labels.valid:
            group._declared(path)
    return _held_images(group, list(group))


def _series(group: Group) -> list[Group]:
    if "OME" in group and any(series := Ome(group["OME"].attrs).series):
        return _declared_images(group, group._well_formed(series, "series"))
    # They are numbered from 0, so one that is absent shows as a gap.
    numbers = [str(n) for n in range(max(1, sum(map(is_series_number, group))))]
    others = [name for name in group if name != "OME" and not is_series_number(name)]
    return _declared_images(group, numbers) + _held_images(group, others)


def _declared_images(group: Group, paths: list[str]) -> list[Group]:
    images = []
    for path in paths:
        member = group._declared(path, Group)
        found = _images(member)
        if not found and not Ome(member.attrs).is_plate_or_well:
            raise NotFound(
                f"{group.uri} lists {path!r} in its OME metadata, but that is no image and holds"
                f" none; {_REMEDY}",
                "open",
            )
        images += found
    return images


def _held_images(group: Group, names: list[str]) -> list[Group]:
    images, bare = [], []
    for name in names:
        if name in group._unreadable_arrays:
            continue
        try:
            member = group[name]
        except DamacyError as error:
            raise type(error)(
                f"{error}. It may be an image: mend it, or pick the others by their paths", "open"
            ) from error.__cause__
        if isinstance(member, Group):
            found = _images(member)
            images += found
            if not found and Ome(member.attrs).may_be_unfinished:
                bare.append(member)
    finest = {Ome(image.attrs).levels.valid[0] for image in images} if bare else set()
    for member in bare:
        if level := next((p for p in sorted(finest) if isinstance(member._find(p), Array)), None):
            raise NotFound(
                f"{member.uri} holds an array {level!r}, as the images beside it do, but no"
                f" 'multiscales' names it; {_REMEDY}",
                "open",
            )
    return images
