"""Ctrl-C or an error while an engine is made or closed leaves no thread, and is not lost."""

import threading

import pytest
from pipeline_helpers import EMULATED, pipeline_for, run_script, volume, write


def test_an_engine_that_fails_to_start_leaves_no_thread(emulator, monkeypatch):
    def interrupted(*arguments):
        raise KeyboardInterrupt

    monkeypatch.setattr("damacy.engine.engine.Engine.__init__", interrupted)
    before = set(threading.enumerate())
    with pytest.raises(KeyboardInterrupt):
        pipeline_for(EMULATED, [1])
    for thread in set(threading.enumerate()) - before:
        thread.join(10)
        assert not thread.is_alive(), thread.name


def test_ctrl_c_while_a_pipeline_is_closed_or_dropped_leaves_no_thread(tmp_path):
    write(tmp_path, volume(), (8, 16))
    script = """
        import os, signal, sys, threading, time, damacy
        from damacy.engine.engine import Engine

        def close(engine, real_close=Engine.close):
            if not engine._stopped:
                os.kill(os.getpid(), signal.SIGINT)
            time.sleep(0.1)
            real_close(engine)

        Engine.close = close
        signal.signal(signal.SIGINT, signal.default_int_handler)
        config = damacy.Config(samples_per_batch=1, sample_shape=(5, 7), device="cpu")
        for ending in "pipeline.close()", "del pipeline":
            pipeline = damacy.Pipeline(config)
            pipeline.push([damacy.Sample(sys.argv[1], [(0, 5), (0, 7)])])
            pipeline.pop()
            try:
                exec(ending)
                time.sleep(20)
            except KeyboardInterrupt:
                deadline = time.monotonic() + 20
                while threading.active_count() > 1 and time.monotonic() < deadline:
                    time.sleep(0.01)
                print(threading.active_count())
            pipeline = None
    """
    finished = run_script(script, tmp_path)
    assert (finished.stdout.split(), finished.stderr) == (["1", "1"], "")


def test_no_thread_is_freed_where_its_callback_would_swallow_ctrl_c(tmp_path):
    write(tmp_path, volume(), (8, 16))
    script = """
        import gc, sys, damacy

        def note(frame, event, argument):
            if event == "call" and frame.f_code.co_qualname.endswith("<locals>._remove"):
                print(frame.f_back)

        def use():
            config = damacy.Config(samples_per_batch=1, sample_shape=(5, 7), device="cpu")
            with damacy.Pipeline(config) as pipeline:
                pipeline.push([damacy.Sample(sys.argv[1], [(0, 5), (0, 7)])])
                pipeline.pop()
            tiles = damacy.Tiles(sys.argv[1], (5, 7))
            next(iter(damacy.Loader(tiles, 1, device="cpu", output="numpy")))
            gc.collect()

        use()
        sys.setprofile(note)
        use()
        sys.setprofile(None)
    """
    finished = run_script(script, tmp_path)
    assert (finished.stdout, finished.stderr) == ("", "")


def test_a_tight_address_limit_gives_a_typed_error_at_every_stage(tmp_path):
    write(tmp_path, volume(), (8, 16))
    script = """
        import os, resource, sys, psutil, damacy
        import damacy.devices.cpu.device, damacy.engine.engine
        import damacy.engine.feed, damacy.plugins.files.posix

        config = damacy.Config(
            samples_per_batch=1, sample_shape=(8, 8), device="cpu", max_gpu_memory_bytes=1 << 24
        )
        for room in *range(0, 60 << 20, 12 << 20), 8 << 30:
            if not os.fork():
                limit = psutil.Process().memory_info().vms + room
                resource.setrlimit(resource.RLIMIT_AS, (limit, resource.RLIM_INFINITY))
                try:
                    with damacy.Pipeline(config) as pipeline:
                        pipeline.push([damacy.Sample(sys.argv[1], [(0, 8), (0, 8)])])
                        print(type(pipeline.pop()).__name__, flush=True)
                except Exception as error:
                    print(type(error).__name__, flush=True)
                os._exit(0)
            os.wait()
    """
    assert run_script(script, tmp_path).stdout.split() == ["OutOfMemory"] * 5 + ["Batch"]
