"""Our LZ4 kernel gives what liblz4 gives, on the host and on a GPU."""

import numpy as np
import pytest
from decoder_helpers import KINDS, make_data
from lz4_blocks import compress, random_block, reference, sequence
from lz4_devices import Gpu, Host
from lz4_mutate import check_mutations, run_sanitized

from damacy.devices.cuda.lz4 import Lz4Status

END = sequence(b"the block's end")


@pytest.fixture(scope="module")
def host(host_compiler):
    return Host()


@pytest.fixture(scope="module", params=["host", pytest.param("gpu", marks=pytest.mark.gpu)])
def decoder(request):
    return Gpu() if request.param == "gpu" else request.getfixturevalue("host")


def check(decoder, cases):
    """A case is a source and its decoded size."""
    expected = [reference(*case) for case in cases]
    assert list(map(len, expected)) == [size for _, size in cases]
    results = decoder.decode(*zip(*cases, strict=True))
    assert [i for i, result in enumerate(results) if result.decoded != expected[i]] == []


@pytest.mark.parametrize("kind", KINDS)
def test_what_liblz4_writes_is_decoded(decoder, kind):
    sizes = [1, 2, 12, 13, 14, 15, 16, 270, 767, 768, 2047, 2048, 2049, 20000, 65547, 300000]
    contents = [make_data(kind, size, size) for size in sizes]
    check(decoder, [(compress(data, speed), len(data)) for data in contents for speed in (1, 9)])


def test_every_length_and_offset_is_decoded(decoder):
    random = np.random.default_rng(1)
    check(decoder, [random_block(random, count) for count in [*range(30), *range(250, 270)] * 2])


@pytest.mark.parametrize("count", [254, 255, 256, 257, 511, 512, 513])
def test_windows_full_of_the_shortest_sequences_are_decoded(decoder, count):
    source = sequence(b"abcde", 5) + sequence(b"", 3) * count + END
    check(decoder, [(source, 9 + 4 * count + 15)])


def test_long_runs_and_the_farthest_offset_are_decoded(decoder):
    noise, run = make_data("noise", 65535), 3 << 20
    sources = [sequence(noise, offset, run) + END for offset in (1, 2, 65535)]
    check(decoder, [(source, len(noise) + run + 15) for source in sources])


def test_a_larger_target_gets_the_actual_size(decoder):
    data = make_data("text", 3000)
    results = decoder.decode([compress(data), sequence(b"")], [5000, 5000])
    assert [result.decoded for result in results] == [data, b""]


def test_each_damage_gets_its_status_and_spares_the_other_streams(decoder):
    sound = sequence(b"abcde", 5, 20) + END
    cases = [
        (b"", Lz4Status.TRUNCATED),
        (sound[:-1], Lz4Status.TRUNCATED),
        (sound[:7], Lz4Status.TRUNCATED),  # in the offset
        (sequence(b"abcde", 5, 20), Lz4Status.TRUNCATED),  # with no last sequence
        (b"\xff" * 5000, Lz4Status.TRUNCATED),
        (sound, Lz4Status.OK),
        (sequence(b"abcde", 0, 20) + END, Lz4Status.OFFSET),
        (sequence(b"abcde", 6, 20) + END, Lz4Status.OFFSET),
        (sequence(b"abcde", 5, 21) + END, Lz4Status.TARGET_TOO_SMALL),
        (sequence(b"abcde", 5, 31) + sequence(b"four"), Lz4Status.TARGET_TOO_SMALL),
        (sequence(bytes(29), 5, 4) + sequence(b"seven.."), Lz4Status.TARGET_TOO_SMALL),
        (sequence(b"abcde", 5, 2**32 + 20) + END, Lz4Status.TARGET_TOO_SMALL),
    ]
    sources, statuses = zip(*cases, strict=True)
    results = decoder.decode(sources, [40] * len(cases))
    assert tuple(result.status for result in results) == statuses
    assert sum(result.actual_bytes for result in results) == 40
    assert results[statuses.index(Lz4Status.OK)].decoded == reference(sound, 40)


@pytest.mark.usefixtures("host")
def test_mutated_blocks_trip_no_sanitizer():
    assert run_sanitized(1000) == 0


@pytest.mark.gpu
def test_a_sample_of_mutated_blocks_gets_liblz4s_verdicts_on_a_gpu():
    statuses = check_mutations(Gpu(), 1000, seed=0)
    assert set(statuses) == set(Lz4Status) - {Lz4Status.STREAM_TOO_LARGE}
