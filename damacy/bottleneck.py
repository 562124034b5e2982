"""The table that `print(stats)` shows, and what it concludes.

Each stage does one thing at a time, so the one that is busy for the largest share of the time sets
the pace. The host's stages count as busy only while the stage after them waits for them.
"""

from __future__ import annotations

import io
from typing import TYPE_CHECKING, NamedTuple

from rich.console import Console
from rich.filesize import decimal
from rich.table import Table

if TYPE_CHECKING:
    from damacy.stats import Stats, Window

_WIDTH = 100
_HARDLY_WAITS = 0.05  # of the loop's time
_BUSY, _SATURATED = 0.4, 0.75
_FILE_BACKENDS = ("POSIX", "GDS")


class _Row(NamedTuple):
    name: str
    share: float
    nbytes: int
    meaning: str


def report(stats: Stats, window: Window) -> str:
    if not (window.batches and window.seconds > 0):
        return "No batch has been delivered yet, so there is nothing to time."
    rows = _rows(stats, window)
    waiting = min(1.0, window.busy.get("pop_wait", 0.0) / window.seconds)
    table = Table(box=None, pad_edge=False)
    table.add_column("stage")
    for heading in "busy", "ms/batch", "bytes/batch":
        table.add_column(heading, justify="right")
    table.add_column("")
    for name, share, nbytes, meaning in rows:
        ms = 1e3 * share * window.seconds / window.batches
        size = decimal(nbytes // stats.batches_emitted) if nbytes else ""
        table.add_row(name, f"{share:.0%}", f"{ms:.2f}", size, meaning)

    counted = "after the first" if window.is_warm else "start-up included"
    text = io.StringIO()
    console = Console(
        file=text, width=_WIDTH, color_system=None, markup=False, emoji=False, force_jupyter=False
    )
    console.print(
        f"{window.batches} batches in {window.seconds:.2f} s ({counted}),"
        f" {window.batches / window.seconds:.1f} a second. The loop waited for {waiting:.0%} of it."
    )
    console.print(table, *_sources(stats), _conclusion(stats, rows, waiting), sep="\n")
    return "\n".join(line.rstrip() for line in text.getvalue().splitlines())


def _rows(stats: Stats, window: Window) -> list[_Row]:
    def share(*names: str) -> float:
        return min(1.0, sum(window.busy.get(name, 0.0) for name in names) / window.seconds)

    on_gpu = bool(stats.input_transfer.count)
    metadata = min(share("metadata_backend_read"), share("plan_wait"))
    # On the CPU, one pass decodes and assembles, and its time stands under both names.
    device = share("decode", "post_decode", "assemble") if on_gpu else share("assemble")
    where = "on the GPU" if on_gpu else "on the CPU"
    rows = [
        _Row("samples", share("sampling"), 0, "your iterable, or the sampler"),
        _Row("metadata", metadata, 0, "arrays' documents, shard indexes, block tables"),
        _Row("planning", share("plan_wait") - metadata, 0, "cutting crops along the chunks"),
        _Row("storage", share("io_wait"), stats.io.output_bytes, "reading chunks"),
        _Row("host codecs", share("host_decode"), stats.host_decode.output_bytes, "numcodecs"),
        _Row("upload", share("input_transfer"), stats.input_transfer.output_bytes, "to the GPU"),
        _Row("decoding", device, stats.decode.output_bytes, f"and assembling, {where}"),
        _Row("slots", share("bind_wait"), stats.assemble.output_bytes, "waiting for a free one"),
    ]
    return [row for row in rows if row.nbytes or row.name not in ("host codecs", "upload")]


def _sources(stats: Stats) -> list[str]:
    moved = [f"{decimal(nbytes)} by {name}" for name, nbytes in stats.bytes_by_backend.items()]
    hits = [
        f"{name} {hits / (hits + misses):.0%}"
        for name, hits, misses in (
            ("host", stats.host_cache_hits, stats.host_cache_misses),
            ("GPU", stats.gpu_cache_hits, stats.gpu_cache_misses),
            ("shard indexes", stats.shard_index_hits, stats.shard_index_misses),
        )
        if hits + misses
    ]
    origins = {
        "storage": stats.bytes_from_storage,
        "the cache": stats.bytes_from_cache,
        "peers": stats.bytes_from_peers,
    }
    came = [f"{decimal(nbytes)} from {name}" for name, nbytes in origins.items() if nbytes]
    lines = {"Chunks": came, "Moved": moved, "Cache hits": hits}
    return [f"{label}: {', '.join(parts)}." for label, parts in lines.items() if parts]


def _conclusion(stats: Stats, rows: list[_Row], waiting: float) -> str:
    shares = {row.name: row.share for row in rows}
    if max(waiting, shares["samples"]) < _HARDLY_WAITS:
        return "Bottleneck: your loop. It hardly waits for batches, so no setting would help."
    # A slow device keeps the slots taken too, so they count only where no stage is saturated.
    slots = shares.pop("slots")
    name = max(shares, key=shares.__getitem__)
    if slots > _BUSY and shares[name] < min(slots, _SATURATED):
        return f"Bottleneck: slots. {_advice('slots', stats)}"
    if shares[name] < _BUSY and shares[name] < waiting / 2:
        return (
            "Bottleneck: Python's work for each batch, or the GIL. No stage is busy for long:"
            " use larger batches, or raise lookahead_samples."
        )
    return f"Bottleneck: {name}. {_advice(name, stats)}"


def _advice(name: str, stats: Stats) -> str:
    if name == "storage":
        return _storage_advice(stats)
    if name == "decoding":
        return _decoding_advice(stats)
    return {
        "samples": "Make the iterable cheaper, or use RandomCrops or Tiles.",
        "metadata": "Raise metadata_io_concurrency and lookahead_samples. It passes once all shards"
        " are known, unless they outnumber n_shard_index_cache.",
        "planning": "The crops touch many chunks, or another thread holds the GIL: raise"
        " lookahead_samples, or write larger chunks.",
        "host codecs": "Set gpu_cache_bytes to keep decoded chunks, or write the data with zstd or"
        " blosc; `damacy inspect` says why the host decodes it.",
        "upload": "Set gpu_cache_bytes, so that chunks cross the bus once, or compress the data.",
        "slots": "Release batches and drop their tensors sooner, or raise max_gpu_memory_bytes for"
        " more slots.",
    }[name]


def _storage_advice(stats: Stats) -> str:
    if stats.bytes_from_peers > stats.bytes_from_storage:
        return "Most chunks come from peers: check that UCX uses RDMA, or set gpu_cache_bytes."
    moved = stats.bytes_by_backend
    is_files = max(moved, key=moved.__getitem__, default="").startswith(_FILE_BACKENDS)
    setting = "n_io_threads" if is_files else "max_requests in storage_options"
    return f"Set host_cache_bytes to read chunks only once, or raise {setting}."


def _decoding_advice(stats: Stats) -> str:
    if not stats.decode.output_bytes:
        return "Nothing is compressed, so this is the copying: use a narrower dtype."
    more = "raise max_gpu_memory_bytes" if stats.input_transfer.count else "use a GPU"
    return (
        f"Set gpu_cache_bytes to keep decoded chunks, or {more}; `damacy inspect` says whether"
        " smaller chunks would help."
    )
