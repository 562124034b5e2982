"""Describes one array, as (label, text) rows."""

from __future__ import annotations

import math
from collections.abc import Iterator

from damacy.cli.crops import Shape
from damacy.cli.inspect.chunk_shape import amplification, suited_chunk_shape
from damacy.cli.inspect.cost import Cost
from damacy.cli.terminal import bytes_text, shape_text
from damacy.devices.cpu.device import cpu_codecs
from damacy.devices.cuda.device import MAX_STREAM_BYTES, gpu_codecs
from damacy.formats.limits import MAX_CHUNK_BYTES
from damacy.formats.metadata import ArrayMetadata
from damacy.store.catalog.arrays import chunk_bytes, device_decodes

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
    yield "on a GPU", _decoder_beside_gpu(metadata)
    on_cpu = device_decodes(metadata, cpu_codecs(), MAX_CHUNK_BYTES)
    yield "on the CPU", f"decoded by the {'CPU device' if on_cpu else 'host codecs'}"


def cost_rows(metadata: ArrayMetadata, crop: Shape, cost: Cost) -> Rows:
    figures = f"{cost.read:,.1f} bytes read and {cost.decoded:,.1f} decoded per byte wanted"
    yield "crops", f"{shape_text(crop)}: {figures}"
    if cost.absent:
        yield "", f"{_share(cost.absent)} of the sampled chunks are absent, and read as fill"
    if cost.on_host and device_decodes(metadata, gpu_codecs(False), MAX_STREAM_BYTES):
        yield "", f"{_share(cost.on_host)} of the sampled chunks go to the host codecs instead"
    worst = max(cost.read, cost.decoded)
    if worst > _HIGH_COST and math.prod(metadata.shape) * metadata.dtype.itemsize > _SMALL_ARRAY:
        better = suited_chunk_shape(metadata.shape, crop, metadata.dtype.itemsize)
        decoded = amplification(metadata.shape, better, crop)
        if decoded * _WORTH_REWRITING <= worst:
            gain = f"about {decoded:,.1f} bytes per byte wanted"
            yield "better", f"chunks of {shape_text(better)}, in shards, would take {gain}"


def _decoder_beside_gpu(metadata: ArrayMetadata) -> str:
    if device_decodes(metadata, gpu_codecs(False), MAX_STREAM_BYTES):
        return "decoded by the GPU"
    if device_decodes(metadata, gpu_codecs(True), MAX_STREAM_BYTES):
        return "decoded by the host codecs, or by the GPU with gpu_deflate=True"
    if device_decodes(metadata, gpu_codecs(True), MAX_CHUNK_BYTES):
        return f"decoded by the host codecs, since chunks exceed {bytes_text(MAX_STREAM_BYTES)}"
    return "decoded by the host codecs, since the GPU has no decoder for these codecs"


def _share(fraction: float) -> str:
    return "all" if fraction == 1 else f"{min(max(fraction, 0.01), 0.99):.0%}"
