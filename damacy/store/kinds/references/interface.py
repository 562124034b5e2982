"""What the two forms of references, JSON and Parquet, have in common."""

from __future__ import annotations

import base64
import json
from collections.abc import Sequence
from typing import NamedTuple, Protocol

from damacy.agent import Blob
from damacy.errors import DecodeError
from damacy.store.kinds.tables import Folders

WHOLE_FILE = -1  # in place of a length


class Reference(NamedTuple):
    url: str  # as it is written, with templates substituted
    offset: int
    length: int


class References(Protocol):
    blob: Blob  # the file that has the metadata
    folders: Folders

    def find(self, keys: Sequence[str]) -> Sequence[Reference | bytes | Exception | None]:
        """Bytes are inline data."""


def inline_bytes(value: object) -> bytes:
    """Raises ValueError for bad base64."""
    if not isinstance(value, str | bytes):
        return json.dumps(value).encode()
    content = value if isinstance(value, bytes) else value.encode()
    if content.startswith(b"base64:"):
        return base64.b64decode(b"".join(content[7:].split()), validate=True)
    return content


def invalid(uri: str, problem: str) -> DecodeError:
    return DecodeError(f"{uri} cannot be read as kerchunk references: {problem}")
