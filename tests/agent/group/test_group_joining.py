"""Membership in etcd."""

import ctypes.util
import json
import os
import shutil
import signal
import subprocess

import pytest
from cli_support import call_damacy, error_of
from pipeline_helpers import MiB, unavailable
from ranks import eventually, join, logged, members, on_all, peers, read

import damacy
from damacy.cli.group.etcd_server import free_ports

HASTY = {"peer_timeout_s": 0.5}


def keys(etcd, prefix):
    return etcd.ctl("get", "--prefix", "--keys-only", prefix).split()


def test_etcdctl_shows_the_agents(form, etcd, name, array):
    ranks = form(2, variables={"NIXL_ETCD_NAMESPACE": "/mine"}, data=array[0])
    found = keys(etcd, f"/mine/damacy:{name}:")
    assert sorted(key.rpartition("/")[2] for key in found) == sorted(
        ["cache", "layout", "metadata", "state"] * 2
    )
    layout = json.loads(etcd.ctl("get", "--print-value-only", f"/mine/damacy:{name}::1/layout"))
    assert f"/mine/{layout['agent']}/metadata" in found
    assert (layout["pid"], layout["pools"], layout["data"]) == (
        ranks[1].pid,
        {"cache": 4 * MiB},
        [array[0]],
    )


def fetched_by_nixl_itself(agent):
    from damacy.agent.nixl.library import bindings

    nixl = bindings()
    other = nixl.nixlAgent("onlooker", nixl.nixlAgentConfig(False))
    other.createBackend("UCX", {})
    other.fetchRemoteMD(agent)
    nothing = nixl.nixlXferDList(nixl.DRAM_SEG)
    return eventually(lambda: other.checkRemoteMD(agent, nothing) == nixl.NIXL_SUCCESS, 20)


def agent_name():
    return peers().membership.own.agent


def test_nixl_finds_an_agent_where_it_would_have_put_it(form, spawn):
    (rank,) = form(1)
    assert spawn()(fetched_by_nixl_itself, rank(agent_name))


def test_the_timeout_names_the_missing_ranks(spawn, etcd, name):
    spawn().start(join, name, 2, 7)
    eventually(lambda: keys(etcd, f"/nixl/agents//damacy:{name}:"))
    with pytest.raises(damacy.InvalidArgument, match="of 7 ranks are missing: 1, 3-6; check") as e:
        spawn()(join, name, 0, 7, join_timeout_s=0.3)
    assert e.value.what == "create"


def is_interrupted_while_it_joins(name):
    signal.signal(signal.SIGINT, signal.default_int_handler)
    crops = damacy.RandomCrops(["node://a/x.zarr", "node://b/x.zarr"], (4, 4), n=1)
    try:
        damacy.Loader(crops, 1, output="numpy", group=damacy.RankGroup(name, 0, 2))
    except KeyboardInterrupt:
        return True


def test_ctrl_c_ends_a_join_on_another_thread(spawn, etcd, name):
    """The threads that open node:// sources are the first to need the group."""
    rank, prefix = spawn().start(is_interrupted_while_it_joins, name), "/nixl/agents//damacy:"
    eventually(lambda: keys(etcd, f"{prefix}{name}:"))
    os.kill(rank.pid, signal.SIGINT)
    eventually(lambda: not keys(etcd, f"{prefix}{name}:"))
    assert rank.result()


def test_a_second_claim_to_a_rank_is_refused(form, spawn, name, array):
    ranks = form(2)
    with pytest.raises(damacy.InvalidArgument, match=rf"rank 1 \(process {ranks[1].pid} .* too"):
        spawn()(join, name, 1, 2)
    assert all(stats.bytes_from_peers for stats in on_all(ranks, read, *array))


def test_ranks_that_disagree_on_the_world_size_both_get_an_error(spawn, name):
    ranks = spawn().start(join, name, 0, 2), spawn().start(join, name, 1, 3)
    for rank in ranks:
        with pytest.raises(damacy.InvalidArgument, match=r"has world_size=[23], but rank .* has"):
            rank.result()


def test_a_latecomer_that_disagrees_leaves_the_group_as_it_was(form, spawn, name):
    (rank,) = form(1)
    with pytest.raises(damacy.InvalidArgument, match="has world_size=1, but rank 1"):
        spawn()(join, name, 1, 2)
    assert list(rank(members)) == [0]


def test_stale_keys_of_an_earlier_run_count_for_no_rank(form, spawn, etcd, name, array):
    """It had more ranks. One key is of no known format, and has no lease."""
    for rank in form(3):
        rank.kill()
    etcd.ctl("put", f"/nixl/agents//damacy:{name}::0/layout", '{"format": 99}')
    with pytest.raises(damacy.InvalidArgument, match="missing: 0, 2;"):
        spawn()(join, name, 1, 3, join_timeout_s=0.1, **HASTY)
    ranks = form(2, data=array[0], **HASTY)
    assert ranks[0](members) == {0: ranks[0].pid, 1: ranks[1].pid}
    eventually(lambda: ranks[0](read, *array).bytes_from_peers)


def test_two_jobs_with_one_name_do_not_mix(form, name):
    jobs = [form(2, variables={"SLURM_JOB_ID": job}) for job in ("1", "1:0/[b]\x1b")]
    for ranks in jobs:
        assert ranks[0](members) == {0: ranks[0].pid, 1: ranks[1].pid}

    listed = json.loads(call_damacy("group", name, "--json").stdout)["members"]
    assert [each["pid"] for each in listed] == [rank.pid for ranks in jobs for rank in ranks]
    shown = call_damacy("group", name).stdout
    assert f"{name}, job 1:0/[b]\\x1b: 2 of 2 ranks" in shown
    assert f"{jobs[0][1].pid}" in shown
    assert "4.0 MiB" in shown or "4 MiB" in shown
    assert "no rank is in the group" in error_of(call_damacy("group", f"{name}0x"))


def test_any_of_several_endpoints_will_do(form, etcd):
    dead = f"127.0.0.1:{free_ports(1)[0]}"
    ranks = form(2, variables={"NIXL_ETCD_ENDPOINTS": f"{dead}, {etcd.url}/", "http_proxy": dead})
    assert not ranks[0](logged)


def test_absent_etcd_is_an_error_that_says_what_to_check(spawn, name):
    dead = f"http://127.0.0.1:{free_ports(1)[0]}"
    with pytest.raises(damacy.InvalidArgument, match=f"{dead} does not answer .*refused.*check"):
        spawn()(join, name, 0, 1, endpoints=dead, join_timeout_s=0.3)
    with pytest.raises(damacy.InvalidArgument, match="set NIXL_ETCD_ENDPOINTS"):
        spawn(NIXL_ETCD_ENDPOINTS="")(join, name, 0, 2)
    assert "does not answer" in error_of(call_damacy("group", name, "--endpoints", dead))


def test_a_transport_that_cannot_start_is_named(spawn, name):
    with pytest.raises(damacy.InvalidArgument, match="NIXL's UCX backend"):
        spawn(UCX_TLS="none-such")(join, name, 0, 1)
    if not ctypes.util.find_library("fabric"):
        with pytest.raises(damacy.InvalidArgument, match=r"LIBFABRIC backend .* needs libfabric"):
            spawn()(join, name, 0, 1, transport="LIBFABRIC")


@pytest.fixture
def certificate(tmp_path):
    """Self-signed, for both the server and its clients."""
    if not shutil.which("openssl"):
        unavailable("the test of TLS needs openssl")
    paths = str(tmp_path / "cert.pem"), str(tmp_path / "key.pem")
    command = """openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:prime256v1 -nodes -days 1
        -subj /O=test -addext subjectAltName=IP:127.0.0.1"""
    arguments = *command.split(), "-out", paths[0], "-keyout", paths[1]
    subprocess.run(arguments, check=True, capture_output=True)
    return paths


def test_etcd_with_tls_and_users_admits_only_the_right_credentials(
    form, spawn, own_etcd, name, array, certificate, monkeypatch
):
    cert, key = certificate
    options = f"--cert-file={cert}", f"--key-file={key}", f"--trusted-ca-file={cert}"
    etcd = own_etcd(*options, "--client-cert-auth", "--bcrypt-cost=4", scheme="https")
    monkeypatch.setenv("NIXL_ETCD_ENDPOINTS", etcd.url)
    stranger = spawn()
    for variable, value in {"CACERT": cert, "CERT": cert, "KEY": key}.items():
        monkeypatch.setenv(f"ETCDCTL_{variable}", value)
    for command in (
        "user add root:root-secret",
        "user grant-role root root",
        "user add rank:rank-secret",
        "role add ranks",
        "role grant-permission ranks --prefix readwrite /nixl/agents/",
        "user grant-role rank ranks",
        "auth enable",
    ):
        etcd.ctl(*command.split())

    for rank, fix in (
        (stranger, "ETCDCTL_CACERT"),
        (spawn(ETCDCTL_CERT="", ETCDCTL_KEY=""), "ETCDCTL_CERT"),
        (spawn(), "ETCDCTL_USER"),
        (spawn(ETCDCTL_USER="rank:wrong-secret"), "ETCDCTL_USER"),
        (spawn(ETCDCTL_USER="rank:rank-secret", NIXL_ETCD_NAMESPACE="/other"), "permission denied"),
    ):
        with pytest.raises(damacy.InvalidArgument, match=fix) as refusal:
            rank(join, name, 0, 1, join_timeout_s=1)
        assert "-secret" not in str(refusal.value)

    user = {"ETCDCTL_USER": "rank", "ETCDCTL_PASSWORD": "rank-secret"}
    first, second = form(2, variables=user, data=array[0], lease_s=2)
    assert first(read, *array).bytes_from_peers
    etcd.kill()  # which ends the tokens
    etcd.start()
    second.kill()
    eventually(lambda: list(first(members)) == [0])
