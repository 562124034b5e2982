"""The parts of a group that need no second process."""

import json
import os
import pickle
import random
import sys

import numpy as np
import pytest
from cli_support import call_damacy, error_of
from stores import program

import damacy
from damacy.agent.group import messages
from damacy.agent.group.checksums import places_of
from damacy.agent.group.compiled import deal, owners_of
from damacy.agent.group.messages import MAX_ROWS, MAX_WANTED_BYTES, NOBODY, Message, MessageKind
from damacy.agent.group.records import Member

PIECES = 40_000


def owning_ranks(shares):
    """Of chunks in shards, whose offsets and files' keys are as regular as they can be."""
    ranges = np.zeros((PIECES, 4), np.int64)
    ranges[:, 0], ranges[:, 1] = np.arange(PIECES) // 100, np.arange(PIECES) % 100 << 16
    table = np.array(list(shares.items()))
    return table[owners_of(ranges, 1, np.arange(PIECES // 100), table), 0]


def test_ownership_follows_cache_sizes_and_moves_only_what_it_must():
    for shares in dict.fromkeys(range(8), 1 << 30), {r: (1 + r % 3) << 30 for r in range(8)}:
        before = owning_ranks(shares)
        fair = PIECES * np.array(list(shares.values())) / sum(shares.values())
        assert np.allclose(np.bincount(before), fair, rtol=0.06)
        after = owning_ranks({rank: shares[rank] for rank in (7, 6, 5, 4, 2, 1, 0)})
        assert np.array_equal(before != after, before == 3)


def test_ownership_is_part_of_the_format():
    assert owning_ranks(dict.fromkeys(range(8), 1))[:12].tolist() == [
        4,
        2,
        4,
        1,
        2,
        3,
        7,
        5,
        2,
        0,
        1,
        5,
    ]


def test_requests_stay_within_the_limits():
    rng = np.random.default_rng(0)
    ranges, owners = np.ones((9000, 4), np.int64), rng.integers(NOBODY, 3, 9000)
    ranges[owners == 1, 2] = rng.integers(1, MAX_WANTED_BYTES + 1, (owners == 1).sum())
    order, requests = deal(ranges, owners, 3)
    shares = [order[first:stop] for _, first, stop in requests]
    assert sorted(np.concatenate(shares)) == list(range(9000))
    for (owner, _, _), rows in zip(requests, shares, strict=True):
        assert set(owners[rows]) == {owner}
        assert len(rows) <= MAX_ROWS
        assert ranges[rows, 2].sum() <= MAX_WANTED_BYTES


def test_the_checksum_is_crc32():
    content = np.frombuffer(b" 123456789", np.uint8)[1:]
    wanted, address = np.array([[0, 0, len(content), 0, 0]]), np.array([content.ctypes.data])
    assert places_of(wanted, address)[0, messages.CHECKSUM] == 0xCBF43926


REQUEST = Message(
    MessageKind.CHUNKS, ["a\0\udcff", "b"], np.array([[0, 5, 3, 4, 9], [1, 0, 1, 0, 1]]), 7
)


def test_a_message_comes_back_as_it_was():
    kind, texts, table, number = messages.decode(messages.encode(REQUEST))
    assert (kind, texts, number) == (MessageKind.CHUNKS, REQUEST.texts, 7)
    assert np.array_equal(table, REQUEST.table)


@pytest.mark.parametrize(
    "change",
    [
        {"table": np.array([[2, 0, 1, 0, 1]] * 2)},
        {"table": np.array([[0, -1, 1, -1, 1]] * 2)},
        {"table": np.array([[0, 3, 2, 0, 4]] * 2)},
        {"table": np.array([[0, 0, 2**62, 0, 2**62]] * 2)},
        {"table": np.array([[0, 0, MAX_WANTED_BYTES, 0, MAX_WANTED_BYTES]] * 2)},
        {"table": np.array([[0, 0, 1, 0, 1]] * (MAX_ROWS + 1))},
        {"table": np.array([[0, 0, 1, 0]] * 2)},
        {"texts": ["a", 1]},
        {"texts": {"a": "b"}},
        {"texts": ["a", "b" * messages.MAX_MESSAGE_BYTES]},
        {"kind": 99},
    ],
)
def test_a_message_beyond_the_rules_is_refused(change):
    with pytest.raises(ValueError):
        messages.decode(messages.encode(REQUEST._replace(**change)))


def test_damaged_messages_and_records_raise_nothing_else():
    member = Member("agent", 0, 1, "host", 1, "UCX", "node", {"cache": 1}, ["/a"], {"n": "/b"})
    assert Member.decode(member.encode()) == member
    for key in json.loads(member.encode()):
        for value in None, -1, [[]], {"a": None}, 1.5:
            assert not Member.decode(
                json.dumps(json.loads(member.encode()) | {key: value}).encode()
            )
    assert not Member.decode(b"[" * 100_000)

    rng, refused = random.Random(0), 0
    for _ in range(3000):
        data = bytearray(messages.encode(REQUEST))
        data[rng.randrange(len(data))] = rng.randrange(256)
        try:
            table = messages.decode(bytes(data[: rng.choice([None, rng.randrange(99)])])).table
            assert 0 <= table[:, 0].min() <= table[:, 0].max() < 2
        except ValueError:
            refused += 1
    assert 1500 < refused < 3000


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"name": "a/b"}, "the group's name must be"),
        ({"rank": 2, "world_size": 2}, "rank must be less than"),
        ({"rank": True}, "rank must be an integer"),
        ({"world_size": 0}, "world_size must be 1 to"),
        ({"endpoints": "http://me:secret@host"}, "set ETCDCTL_USER"),
        ({"endpoints": "ftp://host"}, "must be written as"),
        ({"endpoints": ["host:port"]}, "must be written as"),
        ({"data": [3]}, "data takes paths"),
        ({"exports": ["/nvme"]}, "exports must name"),
        ({"exports": {"n": "s3://bucket"}}, "only a folder"),
        ({"transport": "MPI"}, '"UCX" or "LIBFABRIC"'),
        ({"peer_timeout_s": float("nan")}, "positive number"),
    ],
)
def test_bad_settings_are_refused_and_show_no_secret(arguments, message):
    with pytest.raises(ValueError, match=message) as refusal:
        damacy.RankGroup(**{"name": "g"} | arguments)
    assert "secret" not in str(refusal.value)


def test_settings_as_people_write_them_are_one_value(tmp_path):
    plain = damacy.RankGroup("g", 0, 2, ["a:1", "b"], data=[str(tmp_path)], transport="LIBFABRIC")
    typed = damacy.RankGroup(
        "g", np.int64(0), 2, " a:1, b,", data=f"file://{tmp_path}/", transport="libfabric"
    )
    assert plain == typed == pickle.loads(pickle.dumps(plain))
    assert hash(plain) == hash(typed)
    with pytest.raises(ValueError, match="group must be a RankGroup"):
        damacy.Config(samples_per_batch=1, sample_shape=[1], group="g")


@pytest.fixture
def finds_etcd(monkeypatch):
    monkeypatch.setenv("PATH", os.path.dirname(program("etcd", "conda/bin")), prepend=os.pathsep)


def test_a_local_group_reports_what_each_rank_read(start_rank):
    start_rank()  # so that the command's ranks, too, are forked from the tests' own server
    finished = call_damacy("group", "demo", "--local", 2)
    assert finished.returncode == 0, finished.stderr
    first, _, last = (line.split() for line in finished.stdout.strip().splitlines()[-3:])
    assert first[4] == "MiB"
    assert (last[3:5], last[6]) == (["0", "B"], "MiB")


def test_a_local_group_runs_a_command_until_a_rank_fails(finds_etcd, tmp_path):
    record = f'echo $WORLD_SIZE $NIXL_ETCD_ENDPOINTS > "{tmp_path}/$RANK"'
    assert call_damacy("group", "g", "--local", 2, "--", "sh", "-c", record).returncode == 0
    assert (tmp_path / "1").read_text().startswith("2 http://127.0.0.1:")
    script = "import os, time; time.sleep(999 * (os.environ['RANK'] == '0')); exit(3)"
    failed = call_damacy("group", "g", "--local", 2, "--", sys.executable, "-c", script)
    assert "rank 1 ended with status 3" in error_of(failed)
