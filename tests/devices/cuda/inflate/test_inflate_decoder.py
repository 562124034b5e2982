"""Our inflate kernels give what zlib gives, on the host and on a GPU."""

import gzip
import zlib

import deflate
import numpy as np
import pytest
from decoder_helpers import KINDS, make_data
from inflate_devices import SMALL_PIECES, WHOLE, InflateOnGpu, InflateOnHost
from inflate_mutate import check_mutations, run_sanitized
from inflate_streams import (
    END,
    BlockWriter,
    code_lengths,
    deflated,
    reference,
    sound_streams,
    wrapped,
)

from damacy.devices.cuda.inflate import InflateStatus
from damacy.devices.cuda.inflate.launches import DEFAULT_SPREAD, Spread

KiB, MiB = 2**10, 2**20
PIECES = Spread(piece_bytes=16 * KiB)
A, B = b"ab"
TWO_LITERALS = code_lengths(257, {A: 1, END: 1})
WITH_MATCH = code_lengths(258, {A: 1, END: 2, 257: 2})
REPEAT_THREE = 0, 0, 0, 0


@pytest.fixture(scope="module")
def host(host_compiler):
    return InflateOnHost()


@pytest.fixture(scope="module", params=["host", pytest.param("gpu", marks=pytest.mark.gpu)])
def decoder(request):
    return InflateOnGpu() if request.param == "gpu" else request.getfixturevalue("host")


def check(decoder, cases, is_gzip=True, spread=WHOLE):
    sources, contents = zip(*cases, strict=True)
    results = decoder.decode(sources, [len(content) for content in contents], is_gzip, spread)
    assert [result.status for result in results] == [InflateStatus.OK] * len(results)
    assert [i for i, result in enumerate(results) if result.decoded != contents[i]] == []


def status_of(decoder, source, size, is_gzip=True, spread=WHOLE):
    """Of a stream that zlib refuses."""
    assert reference(source, size, is_gzip) is None
    (result,) = decoder.decode([source], [size], is_gzip, spread)
    return result.status


@pytest.mark.parametrize("kind", KINDS)
def test_every_level_and_size_is_decoded(decoder, kind):
    sizes = [0, 1, 2, 3, 7, 8, 9, 257, 258, 259, 1023, 1024, 14335, 14336, 14337, 32769, 65536]
    cases = [(6, size) for size in sizes] + [(level, 70_000 + level) for level in range(10)]
    contents = [(level, make_data(kind, size, size)) for level, size in cases]
    check(decoder, [(gzip.compress(data, level), data) for level, data in contents])
    by_libdeflate = [(deflate.zlib_compress(data, level + 3), data) for level, data in contents]
    check(decoder, [(bytes(source), data) for source, data in by_libdeflate], is_gzip=False)


@pytest.mark.parametrize(
    "spread", [WHOLE, Spread(piece_bytes=2 * KiB, least_per_stream=3)], ids=["whole", "pieces"]
)
@pytest.mark.parametrize("is_gzip", [True, False], ids=["gzip", "zlib"])
def test_every_writer_and_setting_is_decoded(decoder, is_gzip, spread):
    check(decoder, sound_streams(60, 60 * KiB, 1 + is_gzip, is_gzip), is_gzip, spread)


def test_code_that_never_falls_into_step_is_decoded(decoder):
    """With codes of one length that does not divide a span, each pass makes one thread right."""
    data = np.random.default_rng(0).integers(127, size=12_000).tolist()
    literals = code_lengths(257, dict.fromkeys([*range(127), END], 7))
    blocks = BlockWriter().dynamic([*data, END], literals, [0], final=True).finish()
    check(decoder, [(wrapped(blocks, bytes(data)), bytes(data))])


UNUSUAL = {
    "no distance code": BlockWriter().dynamic([A, A, END], TWO_LITERALS, [0]),
    "one distance code": BlockWriter().dynamic([A, REPEAT_THREE, END], WITH_MATCH, [1]),
    "only an end code": BlockWriter().dynamic([END], code_lengths(257, {END: 1}), [0]),
    "258 as 227 + 31": BlockWriter().fixed([A, B, (27, 31, 1, 0), END]),
    "farthest match": BlockWriter()
    .stored(make_data("noise", 32 * KiB))
    .fixed([(28, 0, 29, 8191)] * 200 + [END]),
    "largest stored block": BlockWriter().fixed([A, END]).stored(make_data("noise", 65535)),
    "empty blocks": BlockWriter().stored(b"").fixed([END]).fixed([END]).stored(b""),
    "run from one code into the other": BlockWriter().dynamic(
        [0, 1, (0, 0, 1, 0), END],
        code_lengths(258, dict.fromkeys([0, 1, END, 257], 2)),
        [2] * 4,
        runs=[(2, 0), (2, 0), (18, 127), (18, 105), (2, 0), (16, 2)],
    ),
}


@pytest.mark.parametrize("name", UNUSUAL)
def test_what_no_library_writes_is_decoded(decoder, name):
    blocks = UNUSUAL[name].copy().fixed([END], final=True).finish()
    data = zlib.decompress(blocks, -15)
    check(decoder, [(wrapped(blocks, data), data)])


def test_members_and_header_fields_are_read_and_trailing_bytes_ignored(decoder):
    data = make_data("text", 5001)
    fields = {"extra": b"\0" * 300, "name": b"c/0/0", "comment": b"", "has_crc": True}
    member = wrapped(deflated(data), data, **fields)
    joined = member + gzip.compress(b"") + member
    check(decoder, [(joined, data * 2), (member + bytes(9), data), (member + b"\x1f", data)])
    check(decoder, [(zlib.compress(data) * 2, data)], is_gzip=False)


def _dynamic(literals, distances, symbols=(), **header):
    return BlockWriter().dynamic(symbols, literals, distances, **header)


INVALID = {
    "reserved type": ("BLOCK", BlockWriter().put(0b110, 3)),
    "stored size": ("BLOCK", BlockWriter().put(0, 8).put(1, 16).put(1, 16)),
    "287 literal codes": ("BLOCK", _dynamic(TWO_LITERALS + [0] * 30, [0])),
    "31 distance codes": ("BLOCK", _dynamic(TWO_LITERALS, [0] * 31)),
    "no end code": ("BLOCK", _dynamic(code_lengths(257, {A: 1, B: 1}), [0])),
    "too many codes": ("BLOCK", _dynamic(code_lengths(257, {A: 1, B: 1, END: 1}), [0])),
    "too few codes": ("BLOCK", _dynamic(code_lengths(257, {A: 1, END: 2}), [0])),
    "too few distances": ("BLOCK", _dynamic(TWO_LITERALS, [2])),
    "too few header codes": ("BLOCK", _dynamic(TWO_LITERALS, [0], header=[5] * 19)),
    "first length repeats": (
        "BLOCK",
        _dynamic(TWO_LITERALS, [0], runs=[(16, 0)] + [(n, 0) for n in [*TWO_LITERALS[3:], 0]]),
    ),
    "run past the end": (
        "BLOCK",
        _dynamic(TWO_LITERALS, [0], runs=[(n, 0) for n in TWO_LITERALS] + [(17, 0)]),
    ),
    "symbol 286": ("SYMBOL", BlockWriter().fixed([A, 286])),
    "distance 30": ("SYMBOL", BlockWriter().fixed([A, (0, 0, 30, 0)])),
    "unused distance code": ("SYMBOL", _dynamic(WITH_MATCH, [1], [A, 257]).put(1, 1)),
    "before the start": ("DISTANCE", BlockWriter().fixed([A, (0, 0, 1, 0), END])),
}


@pytest.mark.parametrize("name", INVALID)
def test_invalid_block_is_named(decoder, name):
    status, writer = INVALID[name]
    source = wrapped(writer.copy().fixed([END], final=True).finish(), b"")
    assert status_of(decoder, source, 100).name == status
    assert status_of(decoder, gzip.compress(b"earlier") + source, 100).name == status


@pytest.mark.parametrize(
    ("is_gzip", "at", "bits", "status"),
    [
        *((True, at, bits, "HEADER") for at, bits in [(0, 1), (2, 1), (3, 0x20), (3, 2)]),
        *((True, at, 1, "CHECKSUM") for at in (-8, -5)),
        *((True, at, 1, "STATED_SIZE") for at in (-4, -1)),
        *((False, at, bits, "HEADER") for at, bits in [(0, 0x80), (1, 1), (1, 0x9C ^ 0xBB)]),
        *((False, at, 1, "CHECKSUM") for at in (-4, -1)),
    ],
)
def test_invalid_header_or_trailer_is_named(decoder, is_gzip, at, bits, status):
    data = make_data("text", 999)
    source = bytearray(wrapped(deflated(data), data, is_gzip))
    source[at] ^= bits
    assert status_of(decoder, bytes(source), len(data), is_gzip).name == status


def test_each_format_refuses_the_other(decoder):
    assert status_of(decoder, zlib.compress(b"a"), 1, is_gzip=True) is InflateStatus.HEADER
    assert status_of(decoder, gzip.compress(b"a"), 1, is_gzip=False) is InflateStatus.HEADER


@pytest.mark.parametrize("level", [0, 6])
def test_every_truncation_and_a_small_target_are_refused(decoder, level):
    data = make_data("text", 300)
    source = wrapped(deflated(data, level), data, name=b"chunk")
    results = decoder.decode([source[:n] for n in range(len(source))], [300] * len(source))
    assert {result.status.name for result in results} <= {"HEADER", "BLOCK", "TRUNCATED"}
    assert status_of(decoder, source, 299) is InflateStatus.TARGET_TOO_SMALL


@pytest.mark.parametrize("is_gzip", [True, False], ids=["gzip", "zlib"])
@pytest.mark.parametrize("kind", ["noise", "camera", "text", "periodic"])
def test_pieces_make_all_of_a_large_stream(decoder, kind, is_gzip, monkeypatch):
    data = make_data(kind, 400_001)
    source = wrapped(deflated(data, memory=5), data, is_gzip)
    check(decoder, [(source, data)] * 2, is_gzip, PIECES)

    def all_but_the_last(launch, real=decoder.launch):
        if launch.kernel != "inflate_streams":
            real(launch)

    monkeypatch.setattr(decoder, "launch", all_but_the_last)
    assert decoder.decode([source], [len(data)], is_gzip, PIECES)[0].target == data


def test_pieces_pass_over_false_starts_and_leave_further_members(decoder):
    text = make_data("text", 300 * KiB)
    data = deflated(text, memory=3)  # stored, its blocks look like those of the stream
    cases = [(wrapped(deflated(data, level=0), data), data)]
    cases += [(gzip.compress(text) + wrapped(deflated(text, memory=4), text), text * 2)]
    cases += [(wrapped(deflated(text, strategy=zlib.Z_FIXED), text), text)]
    check(decoder, cases, spread=PIECES)


def test_fault_in_a_late_piece_is_named(decoder):
    data, far = make_data("camera", 20 * KiB), make_data("noise", 500)
    writer = zlib.compressobj(wbits=-15, memLevel=2, zdict=far)
    source = wrapped(writer.compress(data + far) + writer.flush(), data + far)
    assert status_of(decoder, source, 30 * KiB, spread=SMALL_PIECES) is InflateStatus.DISTANCE

    source = wrapped(deflated(data, memory=2), data)
    assert status_of(decoder, source, len(data) - 1, spread=SMALL_PIECES).name == "TARGET_TOO_SMALL"
    assert status_of(decoder, source[:-99], len(data), spread=SMALL_PIECES).name == "TRUNCATED"


@pytest.mark.parametrize(
    ("streams", "nbytes", "pieces"),
    [(1, 256 * KiB, 0), (1, MiB, 8), (4, 54 * MiB, 256), (32, 16 * MiB, 33), (200, 16 * MiB, 0)],
)
def test_few_large_streams_are_cut_into_enough_pieces(streams, nbytes, pieces):
    assert DEFAULT_SPREAD.of_stream(streams, nbytes, streams * nbytes) == pieces


@pytest.mark.gpu
@pytest.mark.parametrize("is_gzip", [True, False], ids=["gzip", "zlib"])
def test_large_streams_are_decoded_on_a_gpu(is_gzip):
    contents = [make_data(kind, 2 * MiB + 3) for kind in KINDS] + [b"\xff" * 80 * MiB]
    cases = [(wrapped(deflated(data, level=1), data, is_gzip), data) for data in contents]
    for spread in WHOLE, DEFAULT_SPREAD:
        check(InflateOnGpu(), cases, is_gzip, spread)


def test_mutated_streams_are_safe_under_sanitizers(host):
    assert run_sanitized(1000) == 0


@pytest.mark.gpu
def test_mutated_streams_leave_a_gpu_alive():
    """Only after the host build has passed the same ones: `inflate_mutate.py 2000 0 default`."""
    statuses = check_mutations(InflateOnGpu(), 2000, seed=0)
    assert len(statuses) >= 8 and statuses[InflateStatus.OK] > 400
