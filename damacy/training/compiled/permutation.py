"""Shuffles the numbers below a total without a table of them. Saved states rely on the order."""

from cython import cast, cfunc
from cython.cimports.damacy.agent.arrays import Ints, i64, new_ints, u64


@cfunc
def _mixed(bits: u64) -> u64:
    """The end of SplitMix64."""
    bits = (bits ^ bits >> 30) * cast(u64, 0xBF58476D1CE4E5B9)
    bits = (bits ^ bits >> 27) * cast(u64, 0x94D049BB133111EB)
    return bits ^ bits >> 31


def permute(numbers: Ints, total: i64, keys: Ints):
    """A Feistel network, with a round for each key, over the next power of 4.

    It is applied again to a result that is not below `total`. That walks along a cycle of a
    permutation, so it ends, after fewer than four steps on average unless `total` is tiny.
    """
    half: i64 = 4  # with fewer bits, some orders are much likelier than others
    while total - 1 >> 2 * half:
        half += 1
    mask: u64 = (cast(u64, 1) << half) - 1
    result: Ints = new_ints(len(numbers))
    for row in range(len(numbers)):
        number: u64 = numbers[row]
        while True:
            left: u64 = number >> half
            right: u64 = number & mask
            for turn in range(len(keys)):
                left, right = right, (left + _mixed(right + cast(u64, keys[turn]))) & mask
            number = left << half | right
            if number < cast(u64, total):
                break
        result[row] = number
    return result.base
