"""The error of a dead context can be replayed too."""

import pytest
from pipeline_helpers import EMULATED, pipeline_for
from test_dead_context import endless, gpu, loader_for, nth_call, uri  # noqa: F401

import damacy
from damacy.replay.reading import parse_record


@pytest.mark.parametrize("kind", ["pipeline", "loader"])
def test_it_has_a_batch_that_was_in_flight(gpu, uri, tmp_path, kind):  # noqa: F811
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
