"""Data that only one node has, and the limits on what a peer can get."""

import os
import subprocess
import sys
import textwrap
from concurrent.futures import Future

import numpy as np
import pytest
from cli_support import environment
from format_helpers import LITTLE
from pipeline_helpers import MiB, blosc, volume, write
from ranks import CHUNK, PATIENT, eventually, here, join, leave, members, on_all, peers, read

import damacy
from damacy.agent.chunks.pieces import Collection, Content
from damacy.agent.group import messages
from damacy.agent.group.exports import file_label
from damacy.agent.group.labels import label_of
from damacy.agent.group.messages import Message, MessageKind
from damacy.plugins.files.status import look_up


@pytest.fixture
def nodes(tmp_path):
    """For each of two nodes, its exports and the values of the array `a` in them."""
    kinds = {"shards": (128, 128), "codecs": [LITTLE, blosc(blocksize=2048)]}, {"box": np.s_[:100]}
    return [
        (
            {"exports": {f"n{n}": tmp_path / f"nvme{n}"}},
            write(tmp_path / f"nvme{n}/a", volume((256, 256), seed=n), CHUNK, **kind),
        )
        for n, kind in enumerate(kinds)
    ]


def shuffle(name, exports, values):
    sources = [f"node://n{node}/a" for node in range(2)]
    here.loader = loader = damacy.Loader(
        damacy.RandomCrops(sources, (20, 90), n=64),
        4,
        fields={"image": damacy.Field(dtype="uint16")},
        device="cpu",
        output="numpy",
        max_gpu_memory_bytes=32 * MiB,
        group=damacy.RankGroup(name, **exports, **PATIENT),
    )
    seen = set()
    for batch in loader:
        for source, (y, x), crop in zip(batch.source, batch.origin, batch["image"], strict=True):
            assert np.array_equal(crop, values[source][y : y + 20, x : x + 90])
            seen.add(int(source))
    return seen, loader.stats()


def test_a_data_set_spread_over_nodes_is_shuffled_globally(spawn, name, nodes):
    ranks = [spawn(RANK=str(rank), WORLD_SIZE="3") for rank in range(3)]
    values = [each for _, each in nodes]
    for rank, exports in zip(ranks, [nodes[0][0], nodes[1][0], {}], strict=True):
        rank.start(shuffle, name, exports, values)
    for number, rank in enumerate(ranks):
        seen, stats = rank.result()
        assert seen == {0, 1}
        assert stats.bytes_from_peers
        assert bool(stats.bytes_from_storage) == (number < 2)


def opened(uri):
    node = damacy.open(uri)
    return list(node) if isinstance(node, damacy.Group) else node.read()


def test_node_uri_opens_and_an_unknown_export_is_refused(form, nodes, tmp_path):
    (tmp_path / "nvme1/zarr.json").write_text('{"zarr_format": 3, "node_type": "group"}')
    write(tmp_path / "private", volume(), CHUNK)
    (tmp_path / "nvme0/out").symlink_to(tmp_path / "private")
    (tmp_path / "nvme0/in").symlink_to("a")
    (tmp_path / "nvme0/dangling").symlink_to("nothing")
    for rank in form(2, [exports for exports, _ in nodes]):
        assert rank(opened, "node://n1/") == ["a"]
        assert np.array_equal(rank(opened, "NODE://n0//in/"), nodes[0][1])
        for path in "out", "../private", "a/../../private":
            with pytest.raises(damacy.StorageError, match="leads out of the exported folder"):
                rank(opened, f"node://n0/{path}")
        with pytest.raises(damacy.StorageError, match="is a link to nothing"):
            rank(opened, "node://n0/dangling")
        with pytest.raises(damacy.NotFound):
            rank(opened, f"node://n0/{tmp_path}/private")
        with pytest.raises(damacy.InvalidArgument, match=r"exports 'n7'.* are: n0, n1"):
            rank(opened, "node://n7/a")
    with pytest.raises(damacy.InvalidArgument, match="only while a Loader or Pipeline with a"):
        damacy.open("node://n0/a")


def test_a_file_that_changes_is_named(form, nodes, tmp_path):
    reader, _ = form(2, [exports for exports, _ in nodes])
    reader(read, "node://n1/a", nodes[1][1])
    (tmp_path / "nvme1/a/c/1/2").write_bytes(b"shorter")
    with pytest.raises(damacy.StorageError, match=r"n1/a/c/1/2: on .* changed while in use"):
        reader(read, "node://n1/a", nodes[1][1])


def test_exported_range_longer_than_a_request_arrives_whole(form, tmp_path):
    values = write(tmp_path, volume((2200, 2048)), (2200, 2048), [LITTLE])
    config = {"max_gpu_memory_bytes": 400 * MiB, "max_read_op_bytes": 64 * MiB}
    ranks = form(2, [{}, {"exports": {"n": tmp_path}}], shape=values.shape, config=config)
    on_all(ranks, read, "node://n", values, [[(0, 2200), (0, 2048)]])


def test_the_loss_of_the_only_node_is_an_error_that_names_it(form, nodes):
    reader, node = form(2, [{"lease_s": 1}, nodes[1][0]], peer_timeout_s=0.3)
    reader(read, "node://n1/a", nodes[1][1])
    node.kill()
    message = rf"only rank 1 \(process {node.pid} on {os.uname().nodename}\) has it"
    with pytest.raises(damacy.StorageError, match=message):
        reader(read, "node://n1/a", nodes[1][1])


def test_a_reader_outlasts_a_restart_and_turns_to_another_exporter(form, spawn, name, nodes):
    exports, values = nodes[1]
    reader, first, second = form(3, [{}, exports, exports], peer_timeout_s=0.5)
    with first.frozen():
        reader(read, "node://n1/a", values)
    with second.frozen():
        reader(read, "node://n1/a", values)
    first.kill()
    second.kill()
    reader.start(read, "node://n1/a", values)
    spawn()(join, name, 1, 3, peer_timeout_s=0.5, **exports)
    assert reader.result().bytes_from_peers


def test_one_export_name_for_two_folders_is_refused(spawn, name, tmp_path):
    ranks = [spawn().start(join, name, n, 2, exports={"n": [tmp_path, "/"][n]}) for n in range(2)]
    for rank in ranks:
        with pytest.raises(damacy.InvalidArgument, match="give each folder its own"):
            rank.result()
    with pytest.raises(damacy.InvalidArgument, match="it is no folder on this node"):
        ranks[0](join, name, 0, 1, exports={"n": tmp_path / "absent"})


def test_an_exporter_that_has_closed_serves_until_the_others_are_done(form, etcd, name, nodes):
    reader, node = form(2, [exports for exports, _ in nodes])
    node(leave)
    reader(read, "node://n1/a", nodes[1][1])
    reader(leave)
    eventually(lambda: f":{name}:" not in etcd.ctl("get", "--prefix", "--keys-only", "/"))


def test_an_exporter_whose_program_has_ended_serves_until_the_others_are_done(
    spawn, etcd, name, nodes, tmp_path
):
    script = f"""
        import damacy
        group = damacy.RankGroup({name!r}, 1, 2, exports={{"n1": {str(tmp_path / "nvme1")!r}}})
        config = damacy.Config(samples_per_batch=1, sample_shape=[1], device="cpu", group=group)
        pipeline = damacy.Pipeline(config)
    """
    reader = spawn().start(join, name, 0, 2, join_timeout_s=200)
    command = [sys.executable, "-c", textwrap.dedent(script)]
    with subprocess.Popen(command, env=environment(), stderr=subprocess.PIPE) as node:
        try:
            reader.result()
            eventually(lambda: "done" in etcd.ctl("get", f"/nixl/agents//damacy:{name}::1/state"))
            reader(read, "node://n1/a", nodes[1][1])
            reader(leave)
            assert node.communicate(timeout=30) == (None, b"")
            assert node.returncode == 0
        finally:
            node.kill()


def ask(question):
    (peer,) = [each for each in peers().membership.view.members.values() if each.rank == 1]
    answer = Future()
    peers().exchange.ask(peer, question, answer.set_result)
    return answer.result()


def send_raw(payloads):
    """Each in place of a ping."""
    encode, left = messages.encode, list(payloads)
    messages.encode = lambda message: left.pop() if left else encode(message)
    (peer,) = [each for each in peers().membership.view.members.values() if each.rank == 1]
    for _ in payloads:
        peers().exchange.tell(peer, Message(MessageKind.PING))
    eventually(lambda: not left)


def test_a_peer_gets_only_chunks_of_the_declared_data(form, tmp_path):
    for folder in "data/a", "data2", "private", "exported":
        write(tmp_path / folder, volume((64, 64)), CHUNK)
    settings = {"data": tmp_path / "data", "exports": {"n": tmp_path / "exported"}}
    peer, _ = form(2, [{}, settings | {"peer_timeout_s": 0.5}])
    table = np.array([[0, 0, 10, 0, 10]])

    def gets(root, key, table=table):
        (blob,) = look_up([f"{tmp_path}/{root}/{key}"])
        label = label_of(Collection(f"{tmp_path}/{root}", "digest"), blob, Content(blob))
        answer = peer(ask, Message(MessageKind.CHUNKS, [label], table))
        return bool(answer.table[0, messages.ADDRESS])

    assert gets("data/a", "c/0/0")
    assert not gets("data/a", "zarr.json")
    assert not gets("data/a", "c/0/0", np.array([[0, 0, 10, 0, MiB]]))
    assert not gets("data/a", "../../private/c/0/0")
    for root in "private", "data2", "data/../private", "exported":
        assert not gets(root, "c/0/0")

    (inside,), (outside,) = (look_up([f"{tmp_path}/{r}/c/0/0"]) for r in ("exported", "private"))
    question = Message(
        MessageKind.FILES, [file_label(inside._replace(uri="node://n/c/0/0"))], table
    )
    assert peer(ask, question).kind == MessageKind.PLACES
    for uri in outside.uri, f"node://n/{outside.uri}", "node://n/../private/c/0/0", "node://n/\0":
        for question in (
            Message(MessageKind.FILES, [file_label(outside._replace(uri=uri))], table),
            Message(MessageKind.CHILDREN, [uri], np.array([[10]])),
        ):
            assert peer(ask, question).kind == MessageKind.FAILED
        assert peer(ask, Message(MessageKind.STAT, [uri])).table[0, 0] < 0

    whole = messages.encode(question)
    peer(send_raw, [b"x", whole[:-1], whole.replace(b"dmcy\1", b"dmcy\2"), bytes(9 * MiB)])
    assert gets("data/a", "c/0/0")
    assert len(peer(members)) == 2
