"""What the CUDA device asks of a codec's decoder. `decoders.py` lists them."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import ClassVar, NamedTuple

from damacy.devices.cuda.driver import Context, Stream
from damacy.plan.tables import Fault


class StreamColumns(NamedTuple):
    """Device addresses of the arrays that describe a call's streams.

    `statuses` holds int32s, and the others int64s. A decoder writes `actual_bytes` and `statuses`.
    """

    sources: int
    source_bytes: int
    target_bytes: int
    actual_bytes: int
    targets: int
    statuses: int

    def from_row(self, row: int) -> StreamColumns:
        words = (address + 8 * row for address in self[:-1])
        return StreamColumns(*words, self.statuses + 4 * row)  # type: ignore[call-arg]


class DecoderCall(NamedTuple):
    """The streams that one launch of a decoder takes. They lie at any alignment."""

    columns: StreamColumns
    streams: int
    longest: int  # of their target sizes
    total: int  # of their target sizes
    scratch: int  # its address
    scratch_bytes: int  # at least what the decoder asked for
    # Holds back what is queued next until a training step ends. False if there is no time for that.
    await_idle_gpu: Callable[[], bool] | None = None


class Launch(NamedTuple):
    """One kernel of a call, with its parameters."""

    kernel: str
    grid: tuple[int, int]
    threads: int
    words: tuple[int, ...]


# A status of 0 means that a stream decoded, and any not named here that it is invalid.
STATUS_FAULTS = {2: Fault.DICTIONARY, 8: Fault.CHECKSUM, 9: Fault.SIZE}


class Decoder(ABC):
    """Decodes the streams of one codec on a GPU. Make and use it with its context current.

    What is stated on the class needs no GPU, so that `damacy inspect` can tell where chunks go.
    """

    max_stream_bytes: ClassVar[int]  # decoded
    # Longer streams may take more scratch for each byte than the others, by which waves are sized.
    large_stream_bytes: ClassVar[int] = 4 << 20
    # It takes any bytes, with their header and trailer, and verifies their checksums. Else the
    # host checks each stream's framing first, and check.cu its checksum afterwards.
    is_safe: ClassVar[bool]
    compiles_on_first_use: ClassVar[bool] = False  # for a codec that most jobs never meet

    @abstractmethod
    def __init__(self, context: Context) -> None:
        """Load its kernels."""

    @classmethod  # noqa: B027
    def compile(cls, sm: int) -> None:
        """Compile its kernels, if it has any, so that `__init__` need not."""

    @classmethod
    @abstractmethod
    def seconds(cls, streams: int, stored: int, decoded: int) -> float:
        """Estimate a call on an H100, for streams that each have these sizes.

        The planner compares it with the host's cores.
        """

    @abstractmethod
    def scratch_bytes(self, streams: int, longest: int, total: int) -> int:
        """Return the scratch that a call needs. It never falls as an argument grows."""

    @abstractmethod
    def decompress(self, call: DecoderCall, stream: Stream) -> None:
        """Queue the work. Each stream gets a status and its actual size."""

    def unload(self) -> None:  # noqa: B027
        """Free its kernels."""
