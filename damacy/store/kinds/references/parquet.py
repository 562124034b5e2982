"""References in a folder of Parquet files. Each part is read when a chunk first needs it.

`.zmetadata` has the metadata. An array's chunks are counted in C order, and each `record_size` of
them are the rows of `<array>/refs.<part>.parq`.
"""

from __future__ import annotations

import re
from collections.abc import Sequence
from typing import Any

from damacy.agent import Blob
from damacy.agent.uris import uri_below
from damacy.errors import BudgetExceeded, DamacyError, InvalidArgument
from damacy.formats import parse_document
from damacy.formats.fields import parse_chunk_shape, parse_shape, quote
from damacy.formats.limits import MAX_STORE_KEYS
from damacy.store.cache import LruCache
from damacy.store.kinds.interface import changed
from damacy.store.kinds.plain import PlainStore
from damacy.store.kinds.references.interface import WHOLE_FILE, Reference, inline_bytes, invalid
from damacy.store.kinds.tables import Folders

_INDEXES = re.compile(r"(?:0|[1-9][0-9]{0,18})(?:\.(?:0|[1-9][0-9]{0,18}))*")
_MAX_PART_BYTES = 1 << 30  # as stored, and decoded
_CACHED_PARTS, _CACHED_BYTES = 1 << 16, 1 << 30

_PartKey = tuple[str, int]  # an array's path, and a number


class ParquetPart:
    """Its columns, as Arrow holds them. One that is absent has no references."""

    def __init__(self, uri: str, content: bytes | None) -> None:
        self._uri = uri
        self._columns = None if content is None else _read_columns(uri, content)
        self.nbytes = sum(column.nbytes for column in (self._columns or {}).values())

    def find(self, row: int) -> Reference | bytes | Exception | None:
        if (columns := self._columns) is None:
            return None
        try:
            raw, path, offset, size = (
                columns[name][row].as_py() if name in columns else None
                for name in ("raw", "path", "offset", "size")
            )
            if isinstance(raw, bytes | str):
                return inline_bytes(raw)
            if path is None or path != path:  # pandas may leave NaN in an empty column
                return None
            if not (isinstance(path, str) and type(offset) is type(size) is int):
                raise ValueError("its path, offset or size has another type")
            if offset < 0 or size < 0:
                raise ValueError("its offset or size is negative")
            return Reference(path, offset, size if offset or size else WHOLE_FILE)
        except (ValueError, IndexError) as error:
            return invalid(self._uri, f"row {row}: {error}")


class ParquetReferences:
    def __init__(self, files: PlainStore, blob: Blob, document: dict[str, Any]) -> None:
        self.blob = blob
        self.folders = Folders()
        self._files = files
        self._root = blob.uri.rpartition("/")[0]
        self._record_size, self._metadata = document["record_size"], document.get("metadata")
        if type(self._record_size) is not int or not isinstance(self._metadata, dict):
            raise invalid(blob.uri, 'its "record_size" or "metadata" is malformed')
        if not 0 < self._record_size <= MAX_STORE_KEYS:
            raise BudgetExceeded(
                f"{blob.uri} has the record_size {quote(self._record_size)}; it must be from 1 to"
                f" {MAX_STORE_KEYS}"
            )
        _arrow(self._root)
        self._documents: dict[str, object] = self._metadata
        for key in self._documents:
            self.folders.add(key)
        self._grids: dict[str, list[int]] = {}
        self._parts = LruCache[_PartKey, ParquetPart](_CACHED_PARTS, _CACHED_BYTES)

    def find(self, keys: Sequence[str]) -> list[Reference | bytes | Exception | None]:
        try:
            places = list(map(self._place_of, keys))
            wanted = list(dict.fromkeys(place[0] for place in places if place))
            parts = dict(zip(wanted, self._parts.get_each(wanted, self._load), strict=True))
            return [
                _row_of(parts[place[0]], place[1]) if place else self._document(key)
                for key, place in zip(keys, places, strict=True)
            ]
        except DamacyError as error:  # in the metadata
            return [error] * len(keys)

    def _document(self, key: str) -> bytes | None:
        try:
            return inline_bytes(self._documents[key]) if key in self._documents else None
        except ValueError as error:
            raise invalid(self.blob.uri, f"{quote(key)}: {error}") from None

    def _place_of(self, key: str) -> tuple[_PartKey, int] | None:
        path, _, name = key.rpartition("/")
        if not _INDEXES.fullmatch(name) or not (grid := self._grid_of(path)):
            return None
        position, number = list(map(int, name.split("."))), 0
        if len(position) != len(grid) or not all(map(int.__lt__, position, grid)):
            return None
        for index, count in zip(position, grid, strict=True):
            number = number * count + index
        part, row = divmod(number, self._record_size)
        return (path, part), row

    def _grid_of(self, path: str) -> list[int] | None:
        if path not in self._grids:
            if path not in self.folders or not (content := self._document(f"{path}/.zarray")):
                return None
            array = parse_document(content)
            shape = parse_shape(array.get("shape"))
            chunks = parse_chunk_shape(array.get("chunks"), "chunks", shape)
            self._grids[path] = [-(-a // b) for a, b in zip(shape, chunks, strict=True)] or [1]
        return self._grids[path]

    def _load(self, keys: list[_PartKey]) -> list[ParquetPart | Exception]:
        parts = self._files.each(self._load_part, keys)
        if self.blob.has_changed(*self._files.current(self.blob.uri)[1:]):
            raise changed(self.blob.uri, "make a new loader or pipeline")
        return parts

    def _load_part(self, key: _PartKey) -> ParquetPart:
        uri = uri_below(self._root, f"{key[0]}/refs.{key[1]}.parq")
        (blob,) = self._files.stat([uri], again=True)
        if not isinstance(blob, Blob):
            if blob:
                raise blob
            return ParquetPart(uri, None)
        if blob.size > _MAX_PART_BYTES:
            raise _too_large(uri)
        return ParquetPart(uri, b"".join(self._files.pieces(blob, 0, blob.size)))


def _row_of(part: ParquetPart | Exception, row: int) -> Reference | bytes | Exception | None:
    return part if isinstance(part, Exception) else part.find(row)


def _arrow(uri: str) -> Any:
    try:
        import pyarrow.parquet
    except ImportError:
        raise InvalidArgument(
            f"{uri} holds references in Parquet, which needs pyarrow: pip install 'damacy[parquet]'"
        ) from None
    return pyarrow


def _read_columns(uri: str, content: bytes) -> dict[str, Any]:
    arrow = _arrow(uri)
    try:
        # As a dictionary, a URL takes its memory once.
        file = arrow.parquet.ParquetFile(arrow.BufferReader(content), read_dictionary=["path"])
        groups = map(file.metadata.row_group, range(file.metadata.num_row_groups))
        nbytes = sum(group.total_byte_size for group in groups)
        if file.metadata.num_rows > MAX_STORE_KEYS or nbytes > _MAX_PART_BYTES:
            raise _too_large(uri)
        table = file.read(use_threads=False)
        table.validate(full=True)
        columns = dict(zip(table.column_names, table.columns, strict=True))
    except (arrow.ArrowException, OSError, ValueError, KeyError) as error:
        raise invalid(uri, f"it is damaged, or no Parquet file ({error})") from None
    if not (columns.keys() >= {"path", "offset", "size"} or columns.keys() == {"raw"}):
        raise invalid(uri, "it lacks the columns path, offset and size")
    return columns


def _too_large(uri: str) -> BudgetExceeded:
    return BudgetExceeded(
        f"{uri} has more than {MAX_STORE_KEYS} rows or {_MAX_PART_BYTES} bytes; write the"
        " references with a smaller record_size"
    )
