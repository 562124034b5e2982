"""The error of a dead context can be replayed too."""

import threading

import pytest
from pipeline_helpers import EMULATED, pipeline_for
from test_dead_context import endless, gpu, loader_for, nth_call, uri  # noqa: F401

import damacy
from damacy.diagnostics.replay.reading import parse_record
from damacy.engine.bundles import Bundler
from damacy.training.outputs import Lender


@pytest.mark.parametrize("kind", ["pipeline", "loader"])
def test_dead_context_record_holds_a_batch_that_was_in_flight(gpu, uri, tmp_path, kind):  # noqa: F811
    gpu.dies_after = nth_call("cuMemcpyHtoD", 3)
    if kind == "loader":
        source = loader_for(uri, replay_dir=tmp_path)
    else:
        source = pipeline_for(EMULATED, (16, 16), replay_dir=tmp_path)
        source.push(endless(uri))
    with source, pytest.raises(damacy.NativeCudaError, match="damacy replay") as raised:
        for batch in source:
            del batch
    record = parse_record(raised.value.record)
    assert (record.arrays, record.device) == ([str(uri)], 0)
    assert "context is dead" in record.message
    assert len(list(tmp_path.iterdir())) == 1


def test_context_dying_in_a_handover_leaves_a_record(gpu, uri, tmp_path, monkeypatch):  # noqa: F811
    def finish(bundler, result):  # the batches after the first stay unfinished
        real_finish(bundler, result)
        test_ended.wait()

    def tensors(*arguments):
        gpu.dead = True
        return real_tensors(*arguments)

    real_finish, real_tensors, test_ended = Bundler.finish, Lender.tensors, threading.Event()
    monkeypatch.setattr(Bundler, "finish", finish)
    monkeypatch.setattr(Lender, "tensors", tensors)
    with loader_for(uri, replay_dir=tmp_path) as loader:
        try:
            with pytest.raises(damacy.NativeCudaError, match="damacy replay"):
                next(iter(loader))
        finally:
            test_ended.set()
    assert len(list(tmp_path.iterdir())) == 1
