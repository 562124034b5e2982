"""States of a rotated sampler, whose fields decide how near to an edge its samples come."""

import json

import numpy as np
import pytest
from training_data import loader_for, places, save

from damacy import Field, InvalidArgument, RandomCrops

FIELDS = {
    "plain": {"image": Field()},
    "padded": {"image": Field(pad=0)},
    "half padded": {"image": Field(pad={0: "edge"})},
    "inner": {"image": Field(offsets={0: range(2, 6), 1: range(2, 6)})},
    "with a padded copy": {"image": Field(), "copy": Field("image", pad="edge", std=2)},
}


@pytest.fixture
def rotated(tmp_path):
    crops = RandomCrops(save(tmp_path, np.zeros((20, 20), "u1")), (8, 8), 8, rotate={(0, 1): 180})
    return lambda fields: loader_for(crops, 4, fields=FIELDS[fields])


@pytest.mark.parametrize("fields", FIELDS)
def test_a_state_is_refused_if_other_fields_would_move_the_samples(rotated, fields):
    first, other = rotated("plain"), rotated(fields)
    expected = places(rotated("plain"))
    next(iter(first))
    state = json.loads(text := json.dumps(first.state_dict()))
    assert len(text) < 200
    if fields in ("plain", "with a padded copy"):
        other.load_state_dict(state)
        assert places(other) == expected[4:]
    else:
        assert places(rotated(fields)) != expected
        with pytest.raises(InvalidArgument, match="a field's pad or offsets"):
            other.load_state_dict(state)


def test_a_stored_state_without_edges_goes_on_with_its_samples(rotated):
    digests = {"sampling": "d1231949caf1d050", "locations": "36fdf6047eb1eb19", "order": None}
    state = {"version": 2, "epoch": 0, "position": 4, "finished": False, **digests}
    loader = rotated("plain")
    loader.load_state_dict(state, moved=True)
    assert places(loader) == [(4, 0, 5, 5), (5, 0, 4, 3), (6, 0, 4, 10), (7, 0, 3, 2)]
