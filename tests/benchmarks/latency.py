"""A proxy that makes a server on loopback look like a distant one."""

from __future__ import annotations

import asyncio
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass

from benchmarks.s3_server import HOST

_READ_BYTES = 1 << 20


@dataclass
class Traffic:
    port: int = 0
    requests: int = 0
    reply_bytes: int = 0


@contextmanager
def distant(
    port: int, latency_s: float, max_requests: int, bytes_per_s: float | None = None
) -> Iterator[Traffic]:
    """Holds each request for `latency_s`. A request is in flight until its reply begins.

    All replies share `bytes_per_s`.
    """
    traffic, places = Traffic(), asyncio.Semaphore(max_requests)

    free_at = 0.0

    async def take_turn(nbytes: int, bytes_per_s: float) -> None:
        nonlocal free_at
        now = asyncio.get_running_loop().time()
        free_at = max(free_at, now) + nbytes / bytes_per_s
        await asyncio.sleep(free_at - now)

    async def relay(client: asyncio.StreamReader, to_client: asyncio.StreamWriter) -> None:
        server, to_server = await asyncio.open_connection(HOST, port, limit=_READ_BYTES)
        replied = asyncio.Event()

        async def pass_replies() -> None:
            with suppress(OSError):
                while data := await server.read(_READ_BYTES):
                    replied.set()
                    traffic.reply_bytes += len(data)
                    if bytes_per_s:
                        await take_turn(len(data), bytes_per_s)
                    to_client.write(data)
                    await to_client.drain()
            replied.set()
            to_client.close()

        replies = asyncio.create_task(pass_replies())
        with suppress(OSError, asyncio.IncompleteReadError):
            while True:
                request = await client.readuntil(b"\r\n\r\n")  # a read has no body
                async with places:
                    await asyncio.sleep(latency_s)
                    if replies.done():
                        break
                    replied.clear()
                    to_server.write(request)
                    await replied.wait()
                traffic.requests += 1
        to_server.close()

    async def serve() -> None:
        async with await asyncio.start_server(relay, HOST, backlog=4096) as server:
            traffic.port = server.sockets[0].getsockname()[1]
            listening.set()
            await asyncio.to_thread(ended.wait)

    listening, ended = threading.Event(), threading.Event()
    thread = threading.Thread(target=lambda: asyncio.run(serve()), daemon=True)
    thread.start()
    listening.wait()
    try:
        yield traffic
    finally:
        ended.set()
        thread.join()
