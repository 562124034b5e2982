"""References in a JSON file, of version 0 or 1."""

from __future__ import annotations

from array import array
from collections.abc import Iterator, Sequence
from typing import Any

from damacy.agent import Blob
from damacy.errors import BudgetExceeded
from damacy.formats.fields import quote
from damacy.formats.limits import MAX_STORE_INDEX_BYTES, MAX_STORE_KEYS
from damacy.store.kinds.plain import PlainStore
from damacy.store.kinds.references.interface import WHOLE_FILE, Reference, inline_bytes, invalid
from damacy.store.kinds.references.json_stream import JsonStream
from damacy.store.kinds.references.templates import count_generated, generated, substituted
from damacy.store.kinds.tables import DOCUMENT_NAMES, ByteStrings, Folders, SortedIntegers

_INLINE = -2  # in place of a length
_COLUMNS = 3  # of a row: its URL or data in `_values`, an offset and a length
_SETTINGS = "version", "templates", "gen"
_USE_PARQUET = 'write them as Parquet, with kerchunk.df.refs_to_dataframe or format="parquet"'


class JsonReferences:
    def __init__(self, files: PlainStore, blob: Blob) -> None:
        if blob.size > MAX_STORE_INDEX_BYTES:
            raise BudgetExceeded(
                f"{blob.uri} has {blob.size} bytes, over the limit of {MAX_STORE_INDEX_BYTES} for"
                f" references in JSON; {_USE_PARQUET}"
            )
        self.blob = blob
        self.folders = Folders()
        self._keys, self._values = ByteStrings(), ByteStrings()
        self._rows, self._hashes = array("q"), array("q")
        self._urls: dict[str, int] = {}  # of late, with their numbers in `_values`
        try:
            self._templates = self._parse(JsonStream(files.pieces(blob, 0, blob.size)))
        except (ValueError, RecursionError) as error:
            raise invalid(blob.uri, str(error)) from None
        if "" not in self.folders:
            raise invalid(blob.uri, "it has no .zgroup, .zarray or zarr.json")
        self._by_hash = SortedIntegers(self._hashes)
        del self._hashes, self._urls

    def find(self, keys: Sequence[str]) -> list[Reference | bytes | Exception | None]:
        return list(map(self._find, keys))

    def _find(self, key: str) -> Reference | bytes | Exception | None:
        for row in reversed(self._by_hash.rows_of(hash(key))):
            if self._keys[row] != key.encode(errors="surrogatepass"):
                continue
            value, offset, length = self._rows[_COLUMNS * row : _COLUMNS * (row + 1)]
            if length == _INLINE:
                return self._values[value]
            url = self._values[value].decode()
            try:
                url = substituted(url, self._templates) if "{{" in url else url
            except ValueError as error:
                return invalid(self.blob.uri, str(error))
            return Reference(url, offset, length)
        return None

    def _parse(self, stream: JsonStream) -> dict[str, Any]:
        """Returns the templates."""
        settings = {}
        for name, value in _top_level_items(stream):
            if name in _SETTINGS:
                settings[name] = value
            else:
                self._add(name, value)
        stream.check_end()
        if settings.get("version", 1) != 1:
            raise ValueError(f"its version is {quote(settings['version'])}, not the number 1")
        try:
            templates, rules = dict(settings.get("templates") or {}), settings.get("gen") or []
            if len(self._hashes) + count_generated(rules) > MAX_STORE_KEYS:
                raise self._too_many()
            for key, value in generated(rules, templates):
                self._add(key, value)
        except (AttributeError, LookupError, OverflowError, TypeError) as error:
            raise ValueError(f'its "templates" or "gen" are malformed ({error!r})') from None
        return templates

    def _add(self, key: str, value: Any) -> None:
        if len(self._hashes) == MAX_STORE_KEYS:
            raise self._too_many()
        try:
            self._rows.extend(self._row(value))
        except (ValueError, TypeError, OverflowError):
            raise ValueError(
                f"{quote(key)} must be inline data, [url] or [url, offset, length], not"
                f" {quote(value)}"
            ) from None
        self._keys.append(key.encode(errors="surrogatepass"))
        self._hashes.append(hash(key))
        if key.endswith(DOCUMENT_NAMES):
            self.folders.add(key)

    def _row(self, value: Any) -> tuple[int, int, int]:
        if type(value) is not list:
            if not isinstance(value, str | dict):
                raise TypeError
            return self._values.append(inline_bytes(value)), 0, _INLINE
        url, offset, length = value if len(value) != 1 else (value[0], 0, 0)
        if offset < 0 or length < 0:
            raise ValueError
        if (number := self._urls.get(url)) is None:
            if len(self._urls) == 1 << 16:  # there may be one for each chunk
                self._urls.clear()
            number = self._urls[url] = self._values.append(str.encode(url))
        return number, offset, length if len(value) != 1 else WHOLE_FILE

    def _too_many(self) -> BudgetExceeded:
        return BudgetExceeded(
            f"{self.blob.uri} has over the limit of {MAX_STORE_KEYS} references; {_USE_PARQUET}"
        )


def _top_level_items(stream: JsonStream) -> Iterator[tuple[str, Any]]:
    """With those of "refs" in its place, as version 0 has them."""
    for name in stream.names():
        if name == "refs":
            yield from stream.items()
            continue
        yield name, stream.value()
        for key, value in stream.following_items().items():
            yield from value.items() if key == "refs" and type(value) is dict else [(key, value)]
