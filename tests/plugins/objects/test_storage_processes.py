"""Stores in a forked child, and under a limit on address space."""

import hashlib

import pytest
from loopback_http import RangeServer
from pipeline_helpers import run_script, store, volume, write
from stores import CUOBJ_LIBRARY

FORKS = """
    import ast, contextlib, ctypes, hashlib, os, signal, sys
    import damacy
    uri, options = sys.argv[1], ast.literal_eval(sys.argv[2])
    with contextlib.suppress(OSError):
        ctypes.CDLL(sys.argv[3])

    def report(array):
        try:
            print(hashlib.sha1(array().read()).hexdigest(), flush=True)
        except damacy.ShutdownError as error:
            print(error, flush=True)

    def open_array():
        return damacy.open(uri, storage_options=options)["array"]

    inherited = open_array()
    report(lambda: inherited)
    if not os.fork():
        signal.alarm(60)
        report(lambda: inherited)
        report(open_array)
        os._exit(0)
    assert os.wait()[1] == 0
    report(open_array)
"""
GROUP = {"zarr.json": b'{"zarr_format": 3, "node_type": "group"}'}


def printed_by(script, *arguments, **variables):
    finished = run_script(script, *arguments, timeout=150, **variables)
    assert finished.returncode == 0, finished.stderr
    return finished.stdout.splitlines()


@pytest.mark.parametrize("kind", ["s3-nixl", "http", "azure"])
def test_forked_child_reads_or_says_why_not(open_store, tmp_path, kind):
    place = open_store(kind)
    values = write(tmp_path / "group/array", volume(), (8, 8))
    store(tmp_path / "group", GROUP)
    uri = place.upload(tmp_path / "group", "group")
    options = {name: value for name, value in place.options.items() if name != "nixl"}
    before, *of_child, after = printed_by(FORKS, uri, options, CUOBJ_LIBRARY)
    assert before == after == hashlib.sha1(values).hexdigest()
    if kind == "azure":  # only obstore signs with an account's key
        assert ['"spawn"' in each for each in of_child] == [True, True]
    else:
        assert of_child == [before, before]


def test_child_exits_cleanly_while_its_parent_reads_with_nixl(tmp_path, obj_plugin):
    script = """
        import ast, contextlib, ctypes, os, signal, sys
        from damacy.agent import Agent, Settings
        from damacy.agent.errors import AgentForked
        from damacy.plugins import select_backend
        with contextlib.suppress(OSError):
            ctypes.CDLL(sys.argv[3])
        agent = Agent(select_backend, Settings(storage_options=ast.literal_eval(sys.argv[2])))
        blob, region = agent.stat(sys.argv[1]), agent.register(bytearray(9))
        agent.gather([blob], [(0, 0, 9, 0)] * 200, region).wait()
        if not os.fork():
            signal.alarm(60)
            with contextlib.suppress(AgentForked):
                agent.gather([blob], [(0, 0, 9, 0)], region).wait()
            # Threads that come and go free the stacks that the parent's have left.
            with Agent(select_backend, agent.settings) as own:
                own.gather([blob], [(0, 0, 9, 0)] * 200, own.register(bytearray(9))).wait()
                print(own.stat(blob.uri).size)
            sys.exit(7)
        print(os.waitstatus_to_exitcode(os.wait()[1]))
    """
    store(tmp_path, {"bucket/blob": bytes(9)})
    with RangeServer(tmp_path) as server:
        options = {"endpoint_url": server.url, "access_key_id": "a", "secret_access_key": "b"}
        assert printed_by(script, "s3://bucket/blob", options, CUOBJ_LIBRARY) == ["9", "7"]
        assert any(request.by_nixl for request in server.requests)


def test_child_of_a_program_that_used_obstore_itself_can_read(open_store):
    script = """
        import os, signal, sys
        from obstore.store import HTTPStore
        from damacy.agent import Agent
        from damacy.plugins import select_backend
        from damacy.plugins.objects import obstore_runtime
        obstore_runtime._PATIENCE_S = 0.2
        HTTPStore(sys.argv[1], client_options={"allow_http": True}).head("blob")
        if not os.fork():
            signal.alarm(60)
            print(Agent(select_backend).stat(sys.argv[1] + "/blob").size, flush=True)
            os._exit(0)
        assert os.wait()[1] == 0
    """
    place = open_store("http")
    place.put("blob", bytes(7))
    assert printed_by(script, place.root) == ["7"]


def test_s3_is_read_with_a_gibibyte_of_address_space_to_spare(open_store, tmp_path, obj_plugin):
    script = """
        import ast, contextlib, ctypes, hashlib, resource, sys
        import damacy
        with contextlib.suppress(OSError):
            ctypes.CDLL(sys.argv[3])
        options = ast.literal_eval(sys.argv[2])
        settings = {"device": "cpu", "output": "numpy", "max_gpu_memory_bytes": 32 << 20}
        damacy.open(sys.argv[4]).read()  # loads the compiled code
        used = int(open("/proc/self/statm").read().split()[0]) * resource.getpagesize()
        resource.setrlimit(resource.RLIMIT_AS, (used + (1 << 30), resource.RLIM_INFINITY))
        array = damacy.open(sys.argv[1], storage_options=options)
        tiles = damacy.Loader(damacy.Tiles(array, (64, 64)), 1, **settings)
        print(*(hashlib.sha1(batch["image"]).hexdigest() for batch in tiles))
    """
    place = open_store("s3-obstore")
    values = write(tmp_path / "array", volume((64, 64)), (8, 8))
    options = {name: value for name, value in place.options.items() if name != "nixl"}
    uri = place.upload(tmp_path / "array", "array")
    many_cores = {"TOKIO_WORKER_THREADS": "128", "MALLOC_ARENA_MAX": "1024"}
    printed = printed_by(script, uri, options, CUOBJ_LIBRARY, tmp_path / "array", **many_cores)
    assert printed == [hashlib.sha1(values).hexdigest()]
