"""Turns a wave's moves into the table of gather.cu."""

from cython import address as ref
from cython.cimports.damacy.agent.arrays import Ints2, i64
from cython.cimports.damacy.plan.waves import (
    LONGEST_MOVE,
    MOVE_BYTES,
    MOVE_ON_GPU,
    MOVE_SOURCE,
    MOVE_TARGET,
)


def list_gathers(moves: Ints2, pinned: Ints2, table: Ints2, count: i64):
    """Add rows after the first `count`, and return their new number.

    `pinned` has the start and the end of each pinned region, and its start as the GPU sees it.
    """
    region: i64 = 0
    for row in range(len(moves)):
        move = ref(moves[row, 0])
        source: i64 = move[MOVE_SOURCE]
        if move[MOVE_BYTES] and not move[MOVE_ON_GPU]:
            tried: i64 = 0
            while not pinned[region, 0] <= source < pinned[region, 1]:
                region, tried = (region + 1) % len(pinned), tried + 1
                if tried == len(pinned):
                    raise ValueError("a move starts in memory that is not pinned")
            source += pinned[region, 2] - pinned[region, 0]
        done: i64 = 0
        while done < move[MOVE_BYTES]:
            table[count, 0], table[count, 1] = source + done, move[MOVE_TARGET] + done
            table[count, 2] = min(move[MOVE_BYTES] - done, LONGEST_MOVE)
            done += LONGEST_MOVE
            count += 1
    return count
