"""Ranks share the chunks of archives, references and Icechunk too."""

import numpy as np
import pytest
import zarr
from changing import keep_times
from published import KINDS, SHAPE, lists_chunks, publish, repository_at, weather
from ranks import CHUNK, leave, on_all, read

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
        assert any(each.bytes_from_peers for each in stats) == (
            kind != "icechunk" or lists_chunks()
        )
    on_all(ranks, leave)


def test_ranks_on_different_snapshots_are_told(form, tmp_path):
    if not lists_chunks():
        pytest.skip("Icechunk 1 reads chunks itself, so ranks exchange nothing")
    ranks, values = form(2), np.arange(512 * 512, dtype="u2").reshape(512, 512)

    def commit():
        session = repository_at(tmp_path).writable_session("main")
        zarr.create_array(session.store, data=values, chunks=CHUNK, overwrite=True)
        session.commit("values")

    commit()
    ranks[0](read, str(tmp_path), values)
    commit()
    with pytest.raises(damacy.DamacyError, match="disagree on the metadata"):
        ranks[1](read, str(tmp_path), values)
