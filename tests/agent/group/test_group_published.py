"""Ranks share the chunks of archives, references and Icechunk too."""

import numpy as np
import pytest
import zarr
from changing import keep_times
from pipeline_helpers import MiB
from published import KINDS, SHAPE, lists_chunks, publish, repository_at, weather
from ranks import CHUNK, PATIENT, leave, on_all, read
from training_data import loader_for

import damacy


def test_each_kind_of_store_is_read_through_the_group(form, tmp_path):
    paths = {kind: publish(kind, tmp_path / kind, weather()) for kind in KINDS}
    keep_times(tmp_path)
    values, boxes = weather().wind.values, [[(0, length) for length in SHAPE]]
    ranks = form(2, shape=SHAPE)
    for kind, path in paths.items():
        on_all(ranks, read, f"{path}/wind", values, boxes)
        stats = on_all(ranks, read, f"{path}/wind", values, boxes)
        shared = [each.bytes_from_cache + each.bytes_from_peers for each in stats]
        assert shared == [values.nbytes] * 2, kind
        is_exchanged = kind != "icechunk" or lists_chunks()
        assert any(each.bytes_from_peers for each in stats) == is_exchanged
    on_all(ranks, leave)


def pass_over(name, rank, uri):
    group = damacy.RankGroup(name, rank, 2, **PATIENT)
    with loader_for(
        damacy.Tiles(uri, (256, 256)), 1, group=group, host_cache_bytes=4 * MiB
    ) as loader:
        return len(list(loader))


@pytest.mark.parametrize("nodes", ["aa", "ab"], ids=["one node", "two nodes"])
def test_ranks_on_different_snapshots_are_told(nodes, form, name, tmp_path):
    ranks = form(2, variables=[{"NODE": node} for node in nodes])
    values = np.arange(512 * 512, dtype="u2").reshape(512, 512)

    def commit():
        session = repository_at(tmp_path).writable_session("main")
        zarr.create_array(session.store, data=values, chunks=CHUNK, overwrite=True)
        return session.commit("values")

    first = commit()
    ranks[0](read, str(tmp_path), values)
    second = commit()
    with pytest.raises(damacy.InvalidArgument, match=f"{second} of .* another reads {first}"):
        ranks[1](read, str(tmp_path), values)

    # The pipelines keep the group alive meanwhile.
    assert ranks[1](pass_over, name, 1, str(tmp_path)) == 2
    assert ranks[0](pass_over, name, 0, f"{tmp_path}/@{second}") == 2
    assert ranks[0](pass_over, name, 0, f"{tmp_path}/@{first}") == 2
    with pytest.raises(damacy.InvalidArgument, match=f"another reads {first}"):
        ranks[1](pass_over, name, 1, str(tmp_path))
