"""Decodes on the host's cores the chunks that the planner has not given to the device.

It starts on a run of chunks as soon as they have landed, however many waves lie before them. What
the crops need of each is packed into a pool of pinned memory. From there a wave moves it to the
device, like a chunk that was stored raw.
"""

from __future__ import annotations

import time
from concurrent.futures import Future
from functools import partial

import numpy as np

from damacy.agent import Region
from damacy.agent.arrays import Ints
from damacy.agent.chunks.ring import Ring
from damacy.agent.fair_share import memory_share
from damacy.agent.memory import host_bytes
from damacy.agent.workers import Workers
from damacy.devices.cpu.threads import ChunkJob, ChunkThreads, RunningJob
from damacy.devices.interface import Device
from damacy.diagnostics.log import log
from damacy.diagnostics.stats import Recorder
from damacy.engine.chunk_store import another_block
from damacy.engine.damage import damaged
from damacy.engine.fetch import Fetched
from damacy.engine.planner import PlannedBatch
from damacy.errors import DamacyError, printable
from damacy.formats.metadata import Bytes
from damacy.plan.compiled import add_host_chunks, host_run_end, list_host_chunks
from damacy.plan.decoding import host_decoding
from damacy.plan.tables import USAGE, Fault
from damacy.plan.waves import Filling, empty_work

_SHARES_OF_MEMORY = 8  # of which the pool may take one, and the threads' scratch another
# A run's packed voxels, at most. Each run costs some Python, and the pool's pages cost time too.
_RUN_BYTES, _RUNS_IN_POOL = 64 << 20, 4
_NO_ADDRESSES = np.empty(0, np.int64)
_HOST_CODECS = host_decoding().codecs


class HostJob:
    """The host's chunks among a run that has been fetched, on their way through the threads."""

    def __init__(self, fetched: Fetched, rows: range, recorder: Recorder) -> None:
        self._fetched, self._batch, self._recorder = fetched, fetched.batch, recorder
        self._usage = np.zeros(1, USAGE)
        self.rows, self.packed_bytes, self.largest_bytes = list_host_chunks(
            self._batch.plan.chunks, rows.start, rows.stop, self._usage
        )
        self.started: Future[RunningJob | None] = Future()  # None if the batch has failed
        self._errors: dict[int, DamacyError] = {}  # of the Python codecs, by row

    def describe(self, address: int, memory: object) -> ChunkJob | None:
        """Wait for the reads, and write the tables that pack the voxels at `address`."""
        batch = self._batch
        self._fetched.wait()
        if batch.error:
            return None
        work = empty_work(self._usage)
        filling = Filling(work, np.zeros(1, USAGE), _NO_ADDRESSES, _HOST_CODECS, safe_zstd=False)
        bad, spans = add_host_chunks(filling, batch.plan, self.rows, address)
        if bad >= 0:
            batch.error = damaged(batch, bad, Fault.BLOCK)
            return None
        # Not a bound method: the threads would then hold this job in a circle.
        decode = partial(_decode_in_python, self._fetched, self.rows, self._errors)
        sources = range(len(self.rows))
        return ChunkJob(work, sources, self.packed_bytes, memory, crc32c_spans=spans, decode=decode)

    def has_ended(self) -> bool:
        if not self.started.done():
            return False
        running = None if self.started.exception() else self.started.result()
        return not running or running.has_ended()

    def wait(self) -> None:
        """Wait for the threads, and give the batch an error if a chunk is damaged."""
        batch, recorder = self._batch, self._recorder
        began = recorder.begin("host_wait")
        running = self.started.result()
        result = running.result() if running else None
        recorder.stage("host_wait", time.perf_counter() - began)
        if result and result.damage:
            row = int(self.rows[result.damage[0]])
            error = damaged(batch, row, result.damage[1])
            batch.error = batch.error or self._errors.get(row, error)
        elif result:
            stored = sum(batch.plan.chunks["fetched_bytes"][self.rows].tolist())
            recorder.stage("host_decode", result.seconds, stored, result.decoded_bytes)
            recorder.count(chunks_host_decoded=len(self.rows))


def _decode_in_python(
    fetched: Fetched, rows: Ints, errors: dict[int, DamacyError], number: int, address: int
) -> bool:
    row, batch = int(rows[number]), fetched.batch
    array = batch.array_of(row)
    out = host_bytes(address, array.chunk_bytes)
    try:
        array.metadata.encoding.decode(fetched.stored_bytes(row), out)
    except DamacyError as error:
        errors[row] = type(error)(f"{batch.name_chunk(row)}: {error}")
    return row not in errors


class HostStage:
    """Its threads and its memory are made when they are first needed."""

    def __init__(self, device: Device, recorder: Recorder) -> None:
        most_bytes = memory_share() // _SHARES_OF_MEMORY
        self._threads = ChunkThreads("host_decode", device.cpus, most_bytes, device.niceness)
        self._starter = Workers("host", 1, device.cpus)  # waits for reads, and writes tables
        self._pool = Ring(Region.of(bytearray()), partial(another_block, device), most_bytes)
        self._run_bytes = min(device.limits.input_bytes, _RUN_BYTES, most_bytes // _RUNS_IN_POOL)
        self._direct = device.direct
        self._recorder = recorder
        self._announced: set[str] = set()

    def run_end(self, batch: PlannedBatch, first: int) -> int:
        """Return how far a run of chunks may go, so that several runs fit the pool."""
        return host_run_end(batch.plan.chunks, first, self._run_bytes)

    def start(self, fetched: Fetched) -> HostJob | None:
        """Wait for room in the pool, and queue the host's chunks among these, if there are any."""
        job = HostJob(fetched, fetched.rows, self._recorder)
        if not len(job.rows):
            return None
        for_threads = 2 * self._threads.count * job.largest_bytes
        self._pool.wanted_bytes = max(for_threads, _RUNS_IN_POOL * self._run_bytes)
        lease = self._pool.lease(job.packed_bytes)
        fetched.acquired.loan.leases.append(lease)
        self._announce(fetched.batch, int(job.rows[0]))
        job.started = self._starter.submit(self._run, job, lease.address, lease)
        return job

    def decode_now(self, fetched: Fetched, rows: range) -> tuple[Ints, Bytes]:
        """Decode those of these chunks that have proved irregular. Returns their rows and voxels.

        The pool may be full of later chunks, so they get memory of their own.
        """
        job, plan = HostJob(fetched, rows, self._recorder), fetched.batch.plan
        if self._direct:
            spans = plan.ranges[plan.chunks["first_range"][job.rows]]
            for span in spans[spans["gpu_address"] != 0]:
                self._direct.reveal(int(span["address"]), int(span["nbytes"]))
        packed = np.empty(job.packed_bytes, np.uint8)
        self._announce(fetched.batch, int(job.rows[0]))
        job.started.set_result(self._run(job, packed.ctypes.data, packed))
        job.wait()
        return job.rows, packed

    def stop(self) -> None:
        self._pool.close()
        self._starter.stop()
        self._threads.stop()

    def join(self, deadline: float) -> bool:
        ended = [part.join(deadline) for part in (self._starter, self._threads)]
        return all(ended)

    def _run(self, job: HostJob, address: int, memory: object) -> RunningJob | None:
        chunks = job.describe(address, memory)
        return self._threads.start(chunks) if chunks else None

    def _announce(self, batch: PlannedBatch, row: int) -> None:
        array = batch.array_of(row)
        chain = array.metadata.encoding.description
        if chain not in self._announced:
            self._announced.add(chain)
            log.info(
                "chunks of %s (%s) are decoded by the host stage; see chunks_host_decoded in"
                " stats(), and `damacy inspect` for the reason",
                printable(array.uri),
                printable(chain),
            )
