"""Our zstd kernels give what libzstd gives, on the host and on a GPU."""

import pytest
import zstd_devices
from decoder_helpers import KINDS, make_data
from zstd_devices import Gpu, Host, spreading_all
from zstd_frames import (
    MAGIC,
    compress,
    first_frame,
    four_stream_block,
    frame_of,
    raw_block,
    reference,
    skippable,
    sound_streams,
    uniform_block,
    unusual_frames,
)
from zstd_mutate import check_large, check_small, check_spread, run_sanitized

from damacy.devices.cuda import zstd
from damacy.devices.cuda.decoder import DecoderCall, StreamColumns
from damacy.devices.cuda.zstd import ZstdStatus, program
from damacy.devices.cuda.zstd.launches import launches
from damacy.devices.cuda.zstd.spreading import DEFAULT_SPREADING

KiB, MiB = 2**10, 2**20


@pytest.fixture(scope="module")
def host(host_compiler):
    return Host()


@pytest.fixture(scope="module", params=["host", pytest.param("gpu", marks=pytest.mark.gpu)])
def decoder(request):
    return Gpu() if request.param == "gpu" else request.getfixturevalue("host")


@pytest.fixture(params=[DEFAULT_SPREADING, spreading_all(6)], ids=["whole", "spread"])
def spreading(request):
    """For short streams."""
    return request.param


def check(decoder, cases, **settings):
    sources, contents = zip(*cases, strict=True)
    results = decoder.decode(sources, [len(content) for content in contents], **settings)
    assert [result.status for result in results] == [ZstdStatus.OK] * len(results)
    assert [i for i, result in enumerate(results) if result.decoded != contents[i]] == []


@pytest.mark.parametrize("kind", KINDS)
def test_every_level_and_size_is_decoded(decoder, kind):
    sizes = [0, 1, 2, 3, 15, 16, 17, 255, 256, 1023, 1024, 5000, 20000, 65791, 65792]
    cases = [(3, size) for size in sizes] + [(level, 7000 + level) for level in range(-5, 23)]
    cases += [(-5, 128 * KiB), (1, 128 * KiB + 1), (3, 400 * KiB), (19, 150 * KiB)]
    contents = [(level, make_data(kind, size, size)) for level, size in cases]
    check(decoder, [(compress(data, level=level), data) for level, data in contents])


def test_every_framing_is_decoded(decoder):
    check(decoder, sound_streams(200, 100 * KiB, seed=1))


@pytest.mark.parametrize(("segment_log", "spare_bytes"), [(8, 0), (8, 4 * MiB), (13, 100 * KiB)])
def test_every_framing_is_decoded_when_spread(decoder, segment_log, spare_bytes):
    cases = sound_streams(100, 30 * KiB, seed=segment_log)
    check(decoder, cases, spreading=spreading_all(segment_log), spare_bytes=spare_bytes)


@pytest.mark.parametrize("kind", KINDS)
def test_large_streams_are_decoded_beside_small_ones(decoder, kind):
    data = make_data(kind, MiB + 12345)
    cases = [(data[:5000], None), (data, 50000), (b"", None), (data[: MiB - 1], None)]
    cases = [(compress(part, step, checksum=True), part) for part, step in cases]
    check(decoder, cases, spare_bytes=2 * MiB)


def test_more_blocks_than_threads_are_placed(decoder):
    """Its repeat offsets pass through them all."""
    data = make_data("periodic", 300 * 5000)
    check(decoder, [(compress(data, flush_every=5000), data)])


def test_64_mib_with_far_matches_are_decoded(decoder):
    parts = [make_data(kind, MiB // 4) for kind in KINDS]
    data = b"".join(parts).ljust(64 * MiB - 3 * len(parts[0]), b"\0") + b"".join(parts[:3])
    check(decoder, [(compress(data, level=3, window_log=26), data)])


@pytest.mark.gpu
@pytest.mark.parametrize("level", [-5, 1, 9, 22])
def test_64_mib_of_every_kind_are_decoded(level):
    data = b"".join(make_data(kind, MiB) for kind in KINDS) * 8
    check(Gpu(), [(compress(data[: 64 * MiB], level=level), data[: 64 * MiB])])


def test_frames_that_libzstd_never_writes_are_decoded(decoder):
    for source in unusual_frames().values():  # each alone, so with the least scratch
        cases = [(source, reference(source, 8 * MiB))]
        check(decoder, cases, spreading=DEFAULT_SPREADING._replace(least_bytes=8 * MiB))
        check(decoder, cases, spreading=spreading_all(len(cases[0][1]).bit_length() - 3))


@pytest.mark.parametrize("streams", [3, 4, 70])
def test_streams_of_the_shortest_matches_are_decoded_in_two_turns(decoder, streams, monkeypatch):
    """Among them are a damaged one and a dense one, whose results the second turn must keep."""
    shortest = uniform_block(20000, (0, 0, 0))
    sources = [frame_of(raw_block(bytes(range(n, n + 9))), shortest) for n in range(streams)]
    sources.insert(1, compress(make_data("text", 500), flush_every=1))
    contents = [reference(source, MiB) for source in sources]
    sources, sizes = [frame_of(shortest), *sources], [60000, *map(len, contents)]
    damaged, *results = decoder.decode(sources, sizes)
    assert damaged.status is ZstdStatus.OFFSET
    assert [result.decoded for result in results] == contents

    monkeypatch.setattr(zstd_devices, "launches", lambda *call: launches(*call)[:5])
    after_one_turn = {result.status for result in decoder.decode(sources, sizes)}
    assert ZstdStatus.SCRATCH_TOO_SMALL in after_one_turn


def test_tiny_blocks_are_decoded(decoder):
    data = make_data("text", 20 * KiB)
    cases = [(data[:500], 1), (data, 40), (data, 700)]
    check(decoder, [(compress(part, flush_every=step), part) for part, step in cases])


def test_the_frames_in_the_corpus_are_decoded(decoder, corpus):
    """Whole files, the chunks of shards, and the streams of blosc chunks."""
    cases = []
    for path in sorted(corpus.rglob("*")):
        content = path.read_bytes() if path.is_file() else b""
        at = content.find(MAGIC)
        while at >= 0:
            frame = first_frame(content[at:])
            if frame and (data := reference(frame, 4 * MiB)) is not None:
                cases.append((frame, data))
            at = content.find(MAGIC, at + 1)
    assert len(cases) > 100
    check(decoder, cases)


def test_a_larger_target_gets_the_actual_size(decoder, spreading):
    data = make_data("camera", 3000)
    sources = [compress(data), compress(data, content_size=False), skippable(b"only")]
    results = decoder.decode(sources, [5000] * 3, spreading=spreading)
    assert [each.decoded for each in results] == [data, data, b""]


@pytest.mark.parametrize("count", range(10))
def test_four_huffman_streams_need_six_literals(decoder, count):
    source = frame_of(four_stream_block(count))
    (result,) = decoder.decode([source], [20])
    if count < 6:
        assert reference(source, 20) is None and result.status is ZstdStatus.LITERALS
    else:
        assert result.decoded == reference(source, 20) == bytes(count)


def test_each_fault_has_its_status_and_spares_the_other_streams(decoder, spreading):
    data = make_data("skewed", 200)
    sound, summed, start = compress(data), compress(data, checksum=True), raw_block(b"12345678")
    unstated = compress(data, content_size=False)
    cases = [
        (b"", ZstdStatus.FRAME),
        (sound + b"\0", ZstdStatus.FRAME),
        (skippable(b"12345")[:-1], ZstdStatus.FRAME),
        (MAGIC + bytes([sound[4] | 1, 7]) + sound[5:], ZstdStatus.DICTIONARY),
        (sound[:-1], ZstdStatus.BLOCK),
        (sound, ZstdStatus.OK),
        (frame_of((2, 5, b"\x13\x40\x00\x01\x00")), ZstdStatus.LITERALS),  # treeless, with no tree
        (frame_of(start, uniform_block(1, (), modes=0xFC)), ZstdStatus.SEQUENCES),
        (
            frame_of(start, uniform_block(1, (0, 0, 0), [(0, 1)])),
            ZstdStatus.SEQUENCES,
        ),  # a bit is left
        (frame_of(start, uniform_block(1, (1, 0, 0))), ZstdStatus.SEQUENCES),  # no literal is left
        (frame_of(start, uniform_block(1, (0, 1, 0), [(1, 1)])), ZstdStatus.OFFSET),  # 0
        (frame_of(start, uniform_block(1, (0, 31, 0), [(2**31 - 1, 31)])), ZstdStatus.OFFSET),
        (  # 1, as the block before leaves it, less 1
            frame_of(start, raw_block(b"-"), uniform_block(1, (0, 1, 0), [(1, 1)]), start),
            ZstdStatus.OFFSET,
        ),
        (frame_of(start) + frame_of(uniform_block(1, (0, 0, 0))), ZstdStatus.OFFSET),
        (MAGIC + bytes([0x20, 9]) + frame_of(start)[6:], ZstdStatus.CONTENT_SIZE),
        (
            MAGIC + bytes([0x20, 7]) + frame_of(start)[6:],
            ZstdStatus.BLOCK,
        ),  # larger than the window
        (summed[:-1] + bytes([summed[-1] ^ 1]), ZstdStatus.CHECKSUM),
        (sound + sound, ZstdStatus.TARGET_TOO_SMALL),
        (unstated + frame_of(start), ZstdStatus.TARGET_TOO_SMALL),
        (frame_of(start, uniform_block(6, (0, 0, 31))), ZstdStatus.TARGET_TOO_SMALL),
    ]
    sources, statuses = zip(*cases, strict=True)
    results = decoder.decode(sources, [len(data)] * len(cases), spreading=spreading)
    assert tuple(result.status for result in results) == statuses
    assert sum(result.actual_bytes for result in results) == len(data)
    assert results[statuses.index(ZstdStatus.OK)].decoded == data


def test_a_call_that_understates_its_bytes_is_refused(decoder):
    for kind in "camera", "noise":  # short of room for sequences, and for blocks
        (result,) = decoder.decode([compress(make_data(kind, MiB))], [MiB], total=0)
        assert result.status is ZstdStatus.SCRATCH_TOO_SMALL
    (result,) = decoder.decode([compress(bytes(9000))], [9000], 0, spreading_all(8))  # segments
    assert result.status is ZstdStatus.SCRATCH_TOO_SMALL


def launches_of(streams, size, spare_bytes=0):
    scratch_bytes = zstd.scratch_bytes(streams, size, streams * size) + spare_bytes
    call = DecoderCall(StreamColumns(*[0] * 6), streams, size, streams * size, 0, scratch_bytes)
    return launches(call, program.DEFAULT_TUNING)


@pytest.mark.parametrize("spare_bytes", [0, 4096 * MiB])
@pytest.mark.parametrize(("streams", "size"), [(4, 54 * 10**6), (1, 150 * 10**6), (48, 16 * MiB)])
def test_a_few_large_streams_fill_the_gpu_in_few_passes(streams, size, spare_bytes):
    listed = launches_of(streams, size, spare_bytes)
    widths = [each.grid[0] for each in listed if each.kernel == "zstd_link"]
    assert min(widths) > 400 and len(widths) <= 13


@pytest.mark.parametrize(
    ("streams", "size", "turns"), [(1, 256 * KiB, 1), (5000, 256 * KiB, 2), (600, 2 * MiB, 1)]
)
def test_small_or_many_streams_launch_nothing_for_spreading(streams, size, turns):
    listed = launches_of(streams, size)
    assert (len(listed), len({each.kernel for each in listed})) == (5 * turns, 5)


def test_a_call_with_room_for_any_streams_has_one_turn():
    turns = [len(launches_of(400, 256 * KiB, spare)) // 5 for spare in (0, 60 * MiB)]
    assert turns == [2, 1]


def test_scratch_is_less_than_half_of_nvcomps():
    for size in 8 * KiB, 256 * KiB, 32 * MiB:
        assert zstd.scratch_bytes(100, size, 100 * size) < 3.1 / 2 * 100 * size


@pytest.mark.usefixtures("host")
def test_mutated_frames_trip_no_sanitizer():
    assert run_sanitized(small=2000, spread=600, large=10) == 0


@pytest.mark.gpu
def test_a_sample_of_mutated_frames_gets_libzstds_verdicts_on_a_gpu():
    """Few enough to run under compute-sanitizer."""
    gpu = Gpu()
    assert len(check_small(gpu, 500, seed=1)) > 4 and len(check_spread(gpu, 200, seed=1)) > 4


@pytest.mark.gpu
def test_mutated_frames_get_libzstds_verdicts_on_a_gpu():
    gpu = Gpu()
    statuses = check_small(gpu, 10000, seed=0)
    assert statuses[ZstdStatus.OK] > 500 and statuses[ZstdStatus.OFFSET] > 50
    assert check_spread(gpu, 1000, seed=0)[ZstdStatus.OK] > 100
    assert check_large(gpu, 200, seed=0)[ZstdStatus.OK] > 10
    check(gpu, sound_streams(20, 100 * KiB, seed=2))
