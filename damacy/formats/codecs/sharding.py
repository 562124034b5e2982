"""The sharding_indexed codec.

The planner reads the chunks of an outermost shard one by one. `decode` serves the rest: a shard
within a shard, or one that other codecs wrap.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from damacy.errors import BudgetExceeded, DecodeError
from damacy.formats.codecs.base import ChunkSpec, CodecKind, HostCodec
from damacy.formats.codecs.chain import Chain
from damacy.formats.fields import parse_choice, parse_chunk_shape, quote, required
from damacy.formats.limits import MAX_SHARD_INDEX_BYTES
from damacy.formats.metadata import Bytes, Shape
from damacy.formats.shard_index import ABSENT, ShardIndexFormat

Resolver = Callable[[object, ChunkSpec], list[HostCodec]]

_OWNER = "codec 'sharding_indexed'"
_DEFAULT_INDEX_CODECS = ["bytes", "crc32c"]  # what zarr-python assumes


class Sharding(HostCodec):
    kind = CodecKind.ARRAY_TO_BYTES

    def __init__(
        self, configuration: dict[str, Any], decoded: ChunkSpec, resolve: Resolver
    ) -> None:
        super().__init__("sharding_indexed", configuration, decoded)
        chunk_shape = parse_chunk_shape(
            required(configuration, "chunk_shape", _OWNER),
            f"the chunk_shape of {_OWNER}",
            decoded.shape,
        )
        axes = list(zip(decoded.shape, chunk_shape, strict=True))
        if any(whole % part for whole, part in axes):
            raise DecodeError(
                f"the chunk_shape {quote(chunk_shape)} of {_OWNER} does not divide "
                f"the shard's shape {quote(decoded.shape)}"
            )
        grid = tuple(whole // part for whole, part in axes)
        self.index = _index_format(configuration, grid, resolve)
        self.chunk = ChunkSpec.of(chunk_shape, decoded.fill_value)
        self.chain = Chain(
            resolve(required(configuration, "codecs", _OWNER), self.chunk), self.chunk
        )
        # Twice its chunks, as a shard may have gaps.
        most = 2 * self.index.n_chunks * self.chain.encoded.nbytes + self.index.nbytes + 2**16
        self.encoded = decoded.at_most(most)

    @property
    def description(self) -> str:
        return f"shard({' + '.join(codec.description for codec in self.chain.codecs) or 'raw'})"

    def decode(self, data: Bytes, out: Bytes | None) -> Bytes:
        index = data[: self.index.nbytes] if self.index.at_start else data[-self.index.nbytes :]
        entries = self.index.parse(index, data.size)
        out = np.empty(self.decoded.nbytes, np.uint8) if out is None else out
        shard = self.decoded.as_array(out)
        present = np.flatnonzero(entries[:, 0] != ABSENT)
        if present.size < len(entries):
            shard[...] = self.decoded.fill_value
        scratch = np.empty(self.chunk.nbytes, np.uint8)
        chunk = self.chunk.as_array(scratch)
        for row in present:
            offset, nbytes = entries[row].tolist()
            position = tuple(map(int, np.unravel_index(row, self.index.grid)))
            try:
                self.chain.decode(data[offset : offset + nbytes], scratch)
            except DecodeError as error:
                raise DecodeError(f"inner chunk {position}: {error}") from error.__cause__
            box = zip(position, self.chunk.shape, strict=True)
            shard[tuple(slice(i * length, (i + 1) * length) for i, length in box)] = chunk
        return out


def _index_format(
    configuration: dict[str, Any], grid: Shape, resolve: Resolver
) -> ShardIndexFormat:
    entries = ChunkSpec.of((*grid, 2), np.uint64(2**64 - 1))
    if entries.nbytes > MAX_SHARD_INDEX_BYTES:
        raise BudgetExceeded(
            f"the index of a shard of {quote(math.prod(grid))} chunks is over the limit of "
            f"{MAX_SHARD_INDEX_BYTES} bytes; rewrite the array with fewer chunks to a shard"
        )
    chain = Chain(
        resolve(configuration.get("index_codecs", _DEFAULT_INDEX_CODECS), entries), entries
    )
    nbytes = chain.encoded.nbytes if chain.encoded.exact else chain.codecs[-1].claimed_size()
    if nbytes is None:
        names = [codec.name for codec in chain.codecs]
        raise DecodeError(f"the index_codecs {quote(names)} do not give the index a fixed size")
    location = parse_choice(
        configuration.get("index_location", "end"), "index_location", ("start", "end")
    )
    return ShardIndexFormat(
        nbytes=nbytes,
        at_start=location == "start",
        grid=grid,
        axis_order=tuple(range(len(grid))),
        decode=chain.decode,
    )
