"""The table that `print(stats)` shows, and what it concludes.

Each stage does one thing at a time, so the one that is busy for the largest share of the time sets
the pace. The user's loop is one of them. The host's stages count as busy only while the stage after
them waits for them.
"""

from __future__ import annotations

import io
from typing import NamedTuple

from rich.console import Console
from rich.filesize import decimal
from rich.table import Table

from damacy.diagnostics.counts import Counts
from damacy.diagnostics.window import FEW_BATCHES, Window

_WIDTH = 100
_HARDLY_WAITS, _OFTEN_WAITS = 0.05, 0.2  # of the loop's time
_BUSY, _SATURATED = 0.4, 0.75
_STALL_S, _STALL_BATCHES = 1.0, 10  # a stall is longer than both
_ENOUGH_HITS = 0.9
_FILE_BACKENDS = ("POSIX", "GDS")
_LOOP = "your loop"
_SMALLER = "see `damacy inspect` for whether smaller chunks would help"
_STALLS = {
    "samples": "The iterable is blocked, or the last batch is partial.",
    "metadata": "Storage has not answered; check it with `damacy doctor URI`.",
    "planning": "Its crops touch very many chunks, or storage is slow to give their indexes.",
    "storage": "It has not answered; check it with `damacy doctor URI`.",
    "decoding": "The chunks are very large, or the device is stuck.",
    "slots": "All are held: release batches, and drop the tensors made from them.",
}


class _Row(NamedTuple):
    name: str
    share: float
    nbytes: int
    meaning: str


def report(stats: Counts, window: Window) -> str:
    text = io.StringIO()
    console = Console(
        file=text, width=_WIDTH, color_system=None, markup=False, emoji=False, force_jupyter=False
    )
    if window.batches and window.seconds > 0:
        rows = _rows(stats, window)
        shares = {row.name: row.share for row in rows}
        console.print(_heading(window, 1 - shares[_LOOP]), _table(stats, window, rows), sep="\n")
        console.print(*_sources(stats, window), _conclusion(stats, window, shares), sep="\n")
    else:
        console.print(
            f"No batch has been delivered {'since stats_reset' if window.at_reset else 'yet'}.",
            _stall(window) if window.holdup else "There is nothing to time.",
        )
    return "\n".join(line.rstrip() for line in text.getvalue().splitlines())


def _heading(window: Window, waiting: float) -> str:
    counted = "since stats_reset" if window.at_reset else "start-up included"
    return (
        f"{window.batches} {'batch' if window.batches == 1 else 'batches'} in"
        f" {window.seconds:.3f} s ({'after the first' if window.is_warm else counted}),"
        f" {window.batches / window.seconds:.1f} a second. The loop waited for {waiting:.0%} of it."
    )


def _rows(stats: Counts, window: Window) -> list[_Row]:
    def share(*names: str) -> float:
        seconds = sum(window.busy.get(name, 0.0) for name in names)
        return min(1.0, max(0.0, seconds / window.seconds))

    on_gpu = window.setup.on_gpu
    metadata = min(share("metadata_backend_read"), share("plan_wait"))
    # On the CPU, one pass decodes and assembles, and its time stands under both names.
    device = share("assemble", "resample", *("decode", "post_decode") * on_gpu)
    where = "on the GPU" if on_gpu else "on the CPU"
    rows = [
        _Row("samples", share("sampling"), 0, "your iterable, or the sampler"),
        _Row("metadata", metadata, 0, "arrays' documents, shard indexes, block tables"),
        _Row("planning", share("plan_wait") - metadata, 0, "cutting crops along the chunks"),
        _Row("storage", share("io_wait"), stats.io.output_bytes, "reading chunks"),
        _Row(
            "host stage",
            share("host_wait"),
            stats.host_decode.output_bytes,
            "decoding on its cores",
        ),
        _Row("upload", share("input_transfer"), stats.input_transfer.output_bytes, "to the GPU"),
        _Row("decoding", device, stats.decode.output_bytes, f"and assembling, {where}"),
        _Row("slots", share("bind_wait"), 0, "waiting for a free one"),
        _Row(_LOOP, 1 - share("waiting"), 0, "all that it does between batches"),
    ]
    return [row for row in rows if row.nbytes or row.name not in ("host stage", "upload")]


def _table(stats: Counts, window: Window, rows: list[_Row]) -> Table:
    table = Table(box=None, pad_edge=False)
    table.add_column("stage")
    for heading in "busy", "ms/batch", "bytes/batch":
        table.add_column(heading, justify="right")
    table.add_column("")
    for name, share, nbytes, meaning in rows:
        ms = 1e3 * share * window.seconds / window.batches
        size = decimal(nbytes // stats.batches_emitted) if nbytes else ""
        table.add_row(name, f"{share:.0%}", f"{ms:.2f}", size, meaning)
    return table


def _hit_rate(stats: Counts, window: Window, cache: str) -> float | None:
    """Return a cache's share of hits since the latest reset, like the rest of the table."""
    names = f"{cache}_hits", f"{cache}_misses"
    hits, misses = (int(getattr(stats, name)) - window.at_reset.get(name, 0) for name in names)
    return hits / (hits + misses) if hits + misses else None


def _sources(stats: Counts, window: Window) -> list[str]:
    backends = stats.bytes_by_backend
    moved = [
        f"{decimal(nbytes) if len(backends) > 1 else 'all'} by {name}"
        for name, nbytes in backends.items()
    ]
    caches = {
        "host_cache": "stored chunks",
        "gpu_cache": "decoded chunks",
        "shard_index": "files' metadata",  # a shard's index, or the size of a chunk's file
    }
    rates = {label: _hit_rate(stats, window, cache) for cache, label in caches.items()}
    hits = [f"{label} {rate:.0%}" for label, rate in rates.items() if rate is not None]
    origins = {
        "storage": stats.bytes_from_storage,
        "the cache": stats.bytes_from_cache,
        "the disk cache": stats.bytes_from_disk,
        "peers": stats.bytes_from_peers,
    }
    came = [f"{decimal(nbytes)} from {name}" for name, nbytes in origins.items() if nbytes]
    if absent := stats.chunks_absent:
        came.append(f"{absent:,} absent and read as the fill value")
    decoders = {
        "the GPU" if window.setup.on_gpu else "the CPU device": stats.decode.output_bytes,
        "the host stage": stats.host_decode.output_bytes,
    }
    decoded = [f"{decimal(nbytes)} by {name}" for name, nbytes in decoders.items() if nbytes]
    lines = {"Chunks": came, "Moved": moved, "Decoded": decoded, "Cache hits": hits}
    return [f"{label}: {', '.join(parts)}." for label, parts in lines.items() if parts]


def _stall(window: Window) -> str:
    return f"Stalled for {window.unanswered:.2f} s: {window.holdup}. {_STALLS[window.holdup]}"


def _conclusion(stats: Counts, window: Window, shares: dict[str, float]) -> str:
    usual = (window.seconds - window.unanswered) / window.batches
    if window.unanswered >= min(window.setup.pop_timeout_s, max(_STALL_S, _STALL_BATCHES * usual)):
        return _stall(window)
    if not window.is_warm:
        return f"Too few batches to name a bottleneck: that takes more than {FEW_BATCHES}."
    loop, slots = shares.pop(_LOOP), shares.pop("slots")
    waiting = 1 - loop
    if waiting < _HARDLY_WAITS:
        return "Bottleneck: your loop. It hardly waits for batches, so no setting would help."
    name = max(shares, key=shares.__getitem__)
    busiest = shares[name]
    gain = ""
    if loop >= _OFTEN_WAITS:  # below that, the bound says little
        gain = f" No setting can make it more than {waiting / loop:.0%} faster."
    # A slow device or loop keeps the slots taken too.
    if waiting >= _OFTEN_WAITS and slots > _BUSY and busiest < min(slots, _SATURATED):
        return f"Bottleneck: slots. {_advice('slots', stats, window)}{gain}"
    if busiest < _BUSY and busiest < waiting / 2:
        name = "Python's work for each batch, or the GIL"
    advice = _advice(name, stats, window)
    if loop < max(busiest, waiting):
        return f"Bottleneck: {name}. {advice}{gain}"
    after = f" Next comes {name}. {advice}" if waiting >= _OFTEN_WAITS else ""
    return f"Bottleneck: your loop.{gain}{after}"


def _advice(name: str, stats: Counts, window: Window) -> str:
    remedies = ", or ".join(filter(None, _remedies(name, stats, window)))
    return f"{remedies[0].upper()}{remedies[1:]}."


def _remedies(name: str, stats: Counts, window: Window) -> list[str]:
    """List what may speed a stage up, with "" for what is done already or cannot help."""
    setup = window.setup
    keep_decoded = _cache_remedy(stats, window, "gpu_cache", "to keep decoded chunks")
    served = (_hit_rate(stats, window, "gpu_cache") or 0) >= _ENOUGH_HITS
    only_copies = served or not stats.decode.output_bytes
    match name:
        case "samples" if setup.samples != "sampler":
            loader = "a Loader with " if setup.samples == "pushed" else ""
            return ["make the iterable cheaper", f"use {loader}RandomCrops or Tiles"]
        case "metadata":
            limited = stats.metadata_backend_read_max_active >= setup.metadata_io_concurrency
            return [
                "raise metadata_io_concurrency" if limited else "",
                "wait: it passes once all files are known, unless they outnumber"
                " n_shard_index_cache",
            ]
        case "planning":
            return ["write larger chunks", "look for another thread that holds the GIL"]
        case "storage" if stats.bytes_from_peers > stats.bytes_from_storage:
            return [keep_decoded, "check that UCX uses RDMA, since most chunks come from peers"]
        case "storage" if stats.bytes_from_disk > stats.bytes_from_storage:
            return [
                _cache_remedy(stats, window, "host_cache", "to read chunks only once"),
                "put disk_cache on a faster drive, since most chunks come from it",
            ]
        case "storage":
            moved = stats.bytes_by_backend.items()
            from_files = sum(nbytes for by, nbytes in moved if by.startswith(_FILE_BACKENDS))
            is_files = 2 * from_files > stats.bytes_from_storage
            return [
                _cache_remedy(stats, window, "host_cache", "to read chunks only once"),
                "" if is_files or stats.bytes_from_disk else "set disk_cache to a local drive",
                "raise n_io_threads" if is_files else "raise max_requests in storage_options",
            ]
        case "host stage":
            return [keep_decoded, "see `damacy inspect` for why the host decodes this data"]
        case "upload":
            return [keep_decoded, "compress the data" if only_copies and not served else _SMALLER]
        case "decoding" if only_copies:
            return [
                "" if setup.on_gpu else "use a GPU",
                "use smaller crops or a narrower dtype if you can: this is mostly copying",
            ]
        case "decoding":
            return [
                keep_decoded,
                "raise max_gpu_memory_bytes" if setup.on_gpu else "use a GPU",
                _SMALLER,
            ]
        case "slots":
            release = "release batches and drop their" if setup.samples == "pushed" else "drop"
            return [f"{release} tensors sooner", "raise max_gpu_memory_bytes for more slots"]
    return ["use larger batches"]


def _cache_remedy(stats: Counts, window: Window, cache: str, purpose: str) -> str:
    setting = f"{cache}_bytes"
    if not getattr(window.setup, setting):
        return f"set {setting} {purpose}"
    rate = _hit_rate(stats, window, cache)
    if rate is None or rate >= _ENOUGH_HITS:
        return ""
    return f"raise {setting} if the data does not fit in it"
