"""Encodes the messages between ranks: a header, a JSON list of strings, and a table of int64."""

from __future__ import annotations

import json
import struct
from collections.abc import Sequence
from enum import IntEnum
from typing import NamedTuple

import numpy as np

from damacy.agent.arrays import Ints2
from damacy.agent.group.compiled import is_sound_request

VERSION = 3
MAX_ROWS = 1024
MAX_WANTED_BYTES = 8 << 20  # by one request
MAX_MESSAGE_BYTES = 8 << 20

# A request wants ranges of blobs, which its texts name. Each lies in a piece: a stored chunk.
NAME, START, BYTES, PIECE_START, PIECE_BYTES = range(5)
# Its answer says where each lies in the owner's memory. An address of 0 says that it does not.
ADDRESS, CHECKSUM = range(2)
NOBODY = -1  # in place of an owner

_MAGIC = b"dmcy"
_HEADER = struct.Struct("<4sHHqII")  # magic, version, kind, number, bytes of text, rows
_NO_TABLE = np.empty((0, 0), np.int64)


class MessageKind(IntEnum):
    PING = 0
    PONG = 1  # its number goes up while the sender's reads from storage move on
    RELEASE = 2  # the places of an answer are no longer needed
    CHUNKS = 3  # a request to the cache
    FILES = 4  # a request to the exports
    STAT = 5  # of exported files
    CHILDREN = 6  # of an exported folder
    PLACES = 7  # answers CHUNKS and FILES
    FOUND = 8  # answers STAT and CHILDREN
    REFUSED = 9  # for now
    FAILED = 10  # an exported file cannot be read
    CONFLICT = 11  # the two ranks disagree on the data
    DAMAGED = 12  # the pieces that it names did not decode, and are to leave the cache


ANSWERS = frozenset(
    {
        MessageKind.PLACES,
        MessageKind.FOUND,
        MessageKind.REFUSED,
        MessageKind.FAILED,
        MessageKind.CONFLICT,
    }
)
_REQUESTS = MessageKind.CHUNKS, MessageKind.FILES, MessageKind.DAMAGED
_COLUMNS = {
    **dict.fromkeys(_REQUESTS, 5),
    MessageKind.PLACES: 2,
    MessageKind.FOUND: 5,
    MessageKind.CHILDREN: 1,
}


class Message(NamedTuple):
    kind: MessageKind
    texts: Sequence[str] = ()
    table: Ints2 = _NO_TABLE
    number: int = 0  # an answer has that of its question


def encode(message: Message) -> bytes:
    text = json.dumps(message.texts).encode()
    text += b" " * (-len(text) % 8)
    sizes = len(text), len(message.table)
    header = _HEADER.pack(_MAGIC, VERSION, message.kind, message.number, *sizes)
    return header + text + message.table.tobytes()


def decode(data: bytes) -> Message:
    """Raises ValueError for anything but a whole message within the limits."""
    if not _HEADER.size <= len(data) <= MAX_MESSAGE_BYTES:
        raise ValueError(f"a message cannot have {len(data)} bytes")
    magic, version, code, number, text_bytes, rows = _HEADER.unpack_from(data)
    if (magic, version) != (_MAGIC, VERSION):
        raise ValueError("the message is of another format or version")
    kind, stop = MessageKind(code), _HEADER.size + text_bytes
    columns = _COLUMNS.get(kind, 0)
    if rows > (MAX_ROWS if columns else 0) or len(data) != stop + 8 * rows * columns:
        raise ValueError("the message's table has the wrong size")
    try:
        texts = json.loads(data[_HEADER.size : stop])
    except RecursionError:
        texts = None
    if type(texts) is not list or not set(map(type, texts)) <= {str}:
        raise ValueError("the message's texts are no list of strings")
    table = np.frombuffer(bytearray(data[stop:]), np.int64).reshape(rows, columns)
    if kind in _REQUESTS and not is_sound_request(table, len(texts)):
        raise ValueError("the request has an impossible range, or wants too much")
    if kind == MessageKind.STAT and len(texts) > MAX_ROWS:
        raise ValueError("the request names too many files")
    return Message(kind, texts, table, number)
