"""Which chunks a device decodes itself. The host stage takes the others."""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from damacy.agent.arrays import Records
from damacy.plan.tables import CODEC_LIMITS, CODECS


class Load(NamedTuple):
    """A request's chunks of one codec, of which the host may take any number."""

    chunks: int
    streams: int
    stored_bytes: int
    decoded_bytes: int
    longest_stream: int  # decoded
    largest_chunk: int  # as stored and as decoded, with its tables


class Needs(NamedTuple):
    """What a request's chunks need, together."""

    chunks_to_load: int
    fetched_bytes: int
    work_bytes: int  # on the device: decoded bytes and scratch
    host_chunks: int
    packed_bytes: int  # by the host stage
    largest_for_host: int  # as fetched
    too_large: int  # the first chunk that the device cannot take even when it is packed, or -1


class Decoding(NamedTuple):
    """A device's decoders, as the planner sees them."""

    codecs: Records  # CODEC_LIMITS, by Codec
    # Given a Codec, its load, and the batches in the request: the chunks that go to the host.
    chunks_for_host: Callable[[int, Load, int], int]


def _no_chunks(codec: int, load: Load, batches: int) -> int:
    return 0


def host_decoding() -> Decoding:
    """Describe the host's own libraries, which take streams of any size and need no scratch."""
    codecs = np.zeros(CODECS, CODEC_LIMITS)
    codecs["stream_bytes"] = codecs["small_stream_bytes"] = np.iinfo(np.int64).max
    return Decoding(codecs, _no_chunks)
