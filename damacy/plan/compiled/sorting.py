"""A stable sort that needs neither the GIL nor a call for each comparison."""

from cython import cfunc, declare, nogil, pointer, struct
from cython.cimports.damacy.agent.arrays import i64

Keyed = struct(key=i64, row=i64)
_SHORT_RUN = declare(i64, 16)


@cfunc
@nogil
def sort_by_key(items: pointer[Keyed], count: i64) -> pointer[Keyed]:
    """`items` has room for twice `count`. Returns the half of it that holds the result."""
    for i in range(count):
        item, slot = items[i], i
        first: i64 = i & -_SHORT_RUN
        while slot > first and items[slot - 1].key > item.key:
            items[slot] = items[slot - 1]
            slot -= 1
        items[slot] = item

    merged: pointer[Keyed] = items + count
    width: i64 = _SHORT_RUN
    while width < count:
        slot = 0
        while slot < count:
            left: i64 = slot
            middle: i64 = min(left + width, count)
            right: i64 = middle
            stop: i64 = min(middle + width, count)
            while slot < stop:
                if right == stop or (left < middle and items[left].key <= items[right].key):
                    merged[slot] = items[left]
                    left += 1
                else:
                    merged[slot] = items[right]
                    right += 1
                slot += 1
        items, merged = merged, items
        width *= 2
    return items
