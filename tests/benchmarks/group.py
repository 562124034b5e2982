"""Times ranks with and without a group, behind a capped store.

PYTHONPATH=tests python -m benchmarks.group
"""

from __future__ import annotations

import tempfile
from pathlib import Path
from typing import Annotated

import typer

from benchmarks.alone import run_alone
from benchmarks.latency import distant
from benchmarks.s3_server import HOST, seaweedfs
from damacy.agent.workers import usable_cores
from damacy.cli.group.etcd_server import find_server
from damacy.cli.group.local_ranks import GroupTrial, epochs_table, run_ranks, write_data
from damacy.cli.terminal import (
    bytes_text,
    console,
    print_line,
    spinner,
)

_BUCKET = "data"
_MAX_REQUESTS = 4096
_REQUESTS_PER_RANK = 16  # more would only share the cap, each so slowly that some time out


def bench_group(
    ranks: Annotated[int, typer.Option(min=1, max=64)] = 4,
    cap: Annotated[int, typer.Option(min=1, help="Of the store, over all ranks, in MB/s.")] = 10,
    slices: Annotated[int, typer.Option(min=1, help="Of 32 MiB each, before compression.")] = 4,
) -> None:
    """Time three epochs on SeaweedFS. The ranks' caches together hold 4/3 of the data."""
    weed, rates = find_server("weed"), []
    with tempfile.TemporaryDirectory(prefix="damacy-bench-") as temporary:
        folder = Path(temporary)
        with spinner("Writing an array"):
            data = write_data(folder, 16 * slices)
        cache_bytes = data.stored_bytes * 4 // (3 * ranks)
        print_line(
            f"{ranks} ranks on {usable_cores()} cores, with {bytes_text(cache_bytes)} of cache"
            f" each; {bytes_text(data.stored_bytes)} in a store capped at {cap} MB/s"
        )
        with seaweedfs(weed, folder) as server:
            store = server.store(_BUCKET)
            for file in filter(Path.is_file, data.path.rglob("*")):
                store.put(str(file.relative_to(folder)), file.read_bytes(), use_multipart=False)
            for title, group in ("Without a group", None), ("With a group", "benchmark"):
                with spinner(title), distant(server.port, 0, _MAX_REQUESTS, cap * 1e6) as traffic:
                    options = {
                        "endpoint_url": f"http://{HOST}:{traffic.port}",
                        "access_key_id": server.access_key,
                        "secret_access_key": server.secret_key,
                        "region": server.region,
                        "max_requests": _REQUESTS_PER_RANK,
                    }
                    uri = f"s3://{_BUCKET}/{data.path.name}"
                    epochs = run_ranks(GroupTrial(uri, data, ranks, cache_bytes, group, options))
                sent = traffic.reply_bytes / data.stored_bytes
                print_line(f"{title}, the store sent {sent:.2f} times the data")
                console().print(epochs_table(epochs))
                later = epochs[1:]
                rates.append(sum(e.samples for e in later) / sum(e.seconds for e in later))
    print_line(f"With a group, the later epochs ran at {rates[1] / rates[0]:.1f} times the rate")


if __name__ == "__main__":
    run_alone(bench_group)
