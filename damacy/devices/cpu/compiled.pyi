from collections.abc import Callable

from damacy.agent.arrays import Ints2, Records
from damacy.devices.cpu.threads import JobAddresses
from damacy.formats.codec_library import CodecLibrary
from damacy.plan.tables import Work

# compiled/chunks.py
def run_chunks(
    tables: Work,
    addresses: JobAddresses,
    scratch: int,
    codec_library: CodecLibrary,
    crc32c_spans: Ints2,
    decode: Callable[[int, int], bool] | None,
) -> tuple[int, int]: ...
def job_sizes(tables: Work, first: int, stop: int) -> tuple[int, int, int]: ...
def processor_has_avx2() -> bool: ...

# compiled/resample.py
def resample_share(table: Records, scratch: int, slot: int, share: int, shares: int) -> None: ...

# compiled/snappy.py
def decode_snappy(at: int, stored: int, target: int, room: int) -> int: ...

# compiled/unshuffle.py
def unshuffle_bytes(target: int, planes: int, typesize: int, count: int) -> None: ...
def unshuffle_bits(target: int, rows: int, typesize: int, count: int) -> None: ...
