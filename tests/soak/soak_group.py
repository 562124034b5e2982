"""The soak's other ranks: a neighbour on its node, and a peer on another."""

import itertools
import multiprocessing
import os
import signal
import sys
import time

import damacy

OTHERS = NEIGHBOUR, PEER = 1, 2
CALM_S = 15  # between two harms
FROZEN_S = 3  # longer than peer_timeout_s


def rank_settings(rank, etcd):
    """Ranks meet on a node only if they name the same endpoints, so the peer is apart."""
    endpoints = [etcd] * (2 if rank == PEER else 1)
    return {"group": damacy.RankGroup("soak", rank, 3, endpoints, job="")}


class OtherRanks:
    """They check their voxels too, and never end by themselves."""

    def __init__(self, run):
        self._run, self._processes, self._harms = run, {}, 0
        self._turns = itertools.cycle(itertools.product([self._restart, self._freeze], OTHERS))
        self._due, self._frozen = None, None

    def __enter__(self):
        for rank in OTHERS:
            self._start(rank)
        return self

    def __exit__(self, *exception):
        for process in self._processes.values():
            process.kill()
            process.join()

    def harm_one_when_due(self):
        for rank, process in self._processes.items():
            if process.exitcode is not None:
                sys.exit(f"rank {rank} ended with status {process.exitcode}")
        now = time.monotonic()
        self._due = self._due or now + CALM_S
        if self._frozen and now > self._due - CALM_S + FROZEN_S:
            os.kill(self._frozen, signal.SIGCONT)
            self._frozen = None
        elif now > self._due:
            harm, rank = next(self._turns)
            harm(rank)
            self._harms, self._due = self._harms + 1, now + CALM_S

    def report(self, stats):
        print(
            f"In the group: {stats.bytes_from_cache} bytes from the node's cache,"
            f" {stats.bytes_from_peers} from peers; {self._harms} ranks killed or frozen.\n"
        )

    def _start(self, rank):
        spawn = multiprocessing.get_context("spawn")
        self._processes[rank] = spawn.Process(target=self._run, args=(rank,), daemon=True)
        self._processes[rank].start()

    def _restart(self, rank):
        self._processes[rank].kill()
        self._processes[rank].join()
        self._processes[rank].close()
        self._start(rank)

    def _freeze(self, rank):
        self._frozen = self._processes[rank].pid
        os.kill(self._frozen, signal.SIGSTOP)
