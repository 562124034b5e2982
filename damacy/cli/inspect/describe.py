"""Describes one array, as (label, text) rows."""

from __future__ import annotations

import math
from collections.abc import Iterator

from damacy.cli.crops import Shape
from damacy.cli.inspect.chunk_shape import amplification, suited_chunk_shape
from damacy.cli.inspect.cost import Cost
from damacy.cli.inspect.decoders import decoder_beside_gpu, decoder_on_cpu
from damacy.cli.terminal import bytes_text, shape_text
from damacy.formats.metadata import ArrayMetadata
from damacy.store.catalog.arrays import chunk_bytes

Rows = Iterator[tuple[str, str]]

_HIGH_COST = 4.0  # bytes per byte wanted
_SMALL_ARRAY = 1 << 20  # bytes; any layout serves
_WORTH_REWRITING = 1.5  # times fewer bytes


def layout_rows(metadata: ArrayMetadata) -> Rows:
    chunks = f"{shape_text(metadata.chunk_shape)} ({bytes_text(chunk_bytes(metadata))})"
    if metadata.shard_index:
        chunks += f", in shards of {shape_text(metadata.file_shape)}"
    yield "chunks", chunks
    yield "codecs", metadata.encoding.description
    yield "fill", str(metadata.fill_value)
    yield "on a GPU", f"decoded by {decoder_beside_gpu(metadata)}"
    yield "on the CPU", f"decoded by {decoder_on_cpu(metadata)}"


def cost_rows(metadata: ArrayMetadata, crop: Shape, cost: Cost) -> Rows:
    figures = f"{cost.read:,.1f} bytes read and {cost.decoded:,.1f} decoded per byte wanted"
    yield "crops", f"{shape_text(crop)}: {figures}"
    if cost.absent:
        yield "", f"{_share(cost.absent)} of the sampled chunks are absent, and read as fill"
    if any(cost.on_host.values()) and decoder_beside_gpu(metadata).startswith("the GPU"):
        shares = ", ".join(f"{_share(share)} with {n}" for n, share in cost.on_host.items())
        yield "", f"beside a GPU, the host stage takes {shares} crops in a batch"
    worst = max(cost.read, cost.decoded)
    if worst > _HIGH_COST and math.prod(metadata.shape) * metadata.dtype.itemsize > _SMALL_ARRAY:
        better = suited_chunk_shape(metadata.shape, crop, metadata.dtype.itemsize)
        decoded = amplification(metadata.shape, better, crop)
        if decoded * _WORTH_REWRITING <= worst:
            gain = f"about {decoded:,.1f} bytes per byte wanted"
            yield "better", f"chunks of {shape_text(better)}, in shards, would take {gain}"


def _share(fraction: float) -> str:
    if not fraction:
        return "none"
    return "all" if fraction == 1 else f"{min(max(fraction, 0.01), 0.99):.0%}"
