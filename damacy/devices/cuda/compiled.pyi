from damacy.agent.arrays import Ints, Ints2
from damacy.plan.tables import Streams

# compiled/columns.py
def fill_columns(
    streams: Streams, columns: Ints2, staged: int, decoded: int, safe_codecs: int
) -> Ints2: ...

# compiled/moves.py
def list_gathers(moves: Ints2, pinned: Ints2, table: Ints2, count: int) -> int: ...

# compiled/stream_waits.py
def queue_waits(calls: list[int], waiter: int, event: int, streams: Ints) -> bool: ...
