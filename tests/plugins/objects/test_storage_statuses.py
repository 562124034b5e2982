"""What reaches the user when NIXL fails, and what does not."""

import os

import pytest
from loopback_http import RangeServer
from pipeline_helpers import run_script, store
from stores import CUOBJ_LIBRARY

from damacy.agent import BackendUnavailable
from damacy.agent.errors import NixlError, NixlStatus, nixl_error
from damacy.agent.nixl.capi import NixlAgent, NixlSegment
from damacy.agent.nixl.library import bindings, ucx_warning_timeout_s

FAILING_READS = """
    import contextlib, ctypes, os, sys
    from damacy.agent import Agent, AgentError, Settings
    from damacy.plugins import select_backend
    file, endpoint, library = sys.argv[1:]
    with contextlib.suppress(OSError):
        ctypes.CDLL(library)
    keys = {"access_key_id": "dummy", "secret_access_key": "dummy"}
    settings = Settings(storage_options={"endpoint_url": endpoint, **keys})
    with Agent(select_backend, settings) as agent:
        region = agent.register(bytearray(99))
        blob = agent.stat("s3://bucket/blob")
        for blob in blob._replace(uri="s3://bucket/gone"), lambda: agent.stat(file):
            try:
                agent.gather([blob() if callable(blob) else blob], [(0, 0, 99, 0)], region).wait()
            except AgentError as error:
                print(error)
    print(os.environ.get("NIXL_LOG_LEVEL"))
"""


@pytest.fixture
def read_and_fail(tmp_path, monkeypatch, obj_plugin):
    """Gives what a program prints whose reads of an object and of a file both fail."""
    store(tmp_path, {"bucket/blob": bytes(99), "short": bytes(9)})
    (tmp_path / "cwd").mkdir()
    monkeypatch.chdir(tmp_path / "cwd")
    monkeypatch.delenv("NIXL_LOG_LEVEL", raising=False)

    def run(**variables):
        with RangeServer(tmp_path) as server:
            arguments = tmp_path / "short", server.url, CUOBJ_LIBRARY
            finished = run_script(FAILING_READS, *arguments, **variables)
        assert finished.returncode == 0, finished.stderr
        return finished.stdout.splitlines(), finished.stderr

    return run


def test_failures_are_errors_and_nothing_else(read_and_fail, tmp_path):
    (of_object, of_file, level), printed = read_and_fail()
    assert of_object.startswith("cannot read s3://bucket/gone: the server answered 404")
    assert of_object.endswith("(NIXL's OBJ backend: NIXL_ERR_BACKEND)")
    assert of_file.startswith(f"cannot read {tmp_path}/short: it has 9 bytes")
    assert of_file.endswith("(NIXL's POSIX backend: NIXL_ERR_BACKEND)")
    assert (printed, level, os.listdir()) == ("", "None", [])


def test_nixl_variables_are_honoured(read_and_fail, tmp_path):
    (of_object, of_file, _), printed = read_and_fail(
        NIXL_LOG_LEVEL="warn", NIXL_PLUGIN_DIR=tmp_path
    )
    assert "NIXL" not in of_object  # obstore has read it
    assert f"NIXL_PLUGIN_DIR='{tmp_path}' holds no libplugin_POSIX.so" in of_file
    assert "createBackend" in printed


@pytest.mark.parametrize("kind", ["posix", pytest.param("gds", marks=pytest.mark.gpu), "azure"])
def test_failed_read_is_typed(open_store, kind):
    place = open_store(kind)
    with place.agent() as agent:
        blob = agent.stat(place.put("blob", bytes(10)))
        if kind == "azure":
            place.proxy.choose = lambda request: "405"
        region, _ = place.destination(agent, 8192)
        with pytest.raises(NixlError, match=f"cannot read {blob.uri}") as raised:
            agent.gather([blob], [(0, 0, 10 if kind == "azure" else 8192, 0)], region).wait()
    backend = {"posix": "POSIX", "gds": "GDS_MT", "azure": "AZURE_BLOB"}[kind]
    assert (raised.value.backend, raised.value.status) == (backend, NixlStatus.BACKEND)


def test_stalled_object_read_is_stuck_in_progress(open_store):
    place = open_store("azure")
    with place.agent(retries=0, stall_timeout_s=0.1) as agent:
        blob, region = agent.stat(place.put("blob", bytes(10))), agent.register(bytearray(10))
        place.proxy.choose = lambda request: "stall"
        with pytest.raises(NixlError, match=r"stalled.*AZURE_BLOB backend: NIXL_IN_PROG"):
            agent.gather([blob], [(0, 0, 10, 0)], region).wait()


def test_statuses_of_the_c_api_are_explained():
    agent = NixlAgent("POSIX", {})
    try:
        with pytest.raises(NixlError, match="POSIX backend reports NIXL_ERR_INVALID_PARAM"):
            agent.call("register_mem", agent.handle, None, None)
        unregistered = agent.describe(agent.create("reg_dlist", NixlSegment.HOST), 4096, 4096, 0)
        with pytest.raises(NixlError, match=r"NIXL_ERR_NOT_FOUND; most likely .* not registered"):
            agent.call("deregister_mem", agent.handle, unregistered, None)
    finally:
        agent.close()


def test_exceptions_of_the_bindings_keep_their_status():
    nixl = bindings()
    with pytest.raises(nixl.nixlNotFoundError) as raised:
        nixl.nixlAgent("statuses", nixl.nixlAgentConfig()).makeConnection("nobody", [])
    error = nixl_error(raised.value, "UCX", "read a.zarr from rank 1")
    assert str(error) == (
        "cannot read a.zarr from rank 1: NIXL's UCX backend reports NIXL_ERR_NOT_FOUND;"
        " most likely the peer has left, or has not registered that memory"
    )
    for status in NixlStatus:  # a name that NIXL does not have would never be recognised
        assert hasattr(nixl, status.value) or status.name in ("REMOTE_DISCONNECT", "CANCELED")
        assert nixl_error(RuntimeError(status.value), "UCX", "read").status is status


def test_ucx_warning_timeout_is_read_in_milliseconds(monkeypatch):
    monkeypatch.setenv("NIXL_UCX_WARNING_TIMEOUT", "250")
    assert ucx_warning_timeout_s() == 0.25
    monkeypatch.setenv("NIXL_UCX_WARNING_TIMEOUT", "5s")
    with pytest.raises(BackendUnavailable, match="milliseconds"):
        ucx_warning_timeout_s()
