"""Where each rank lies along the axes of a layout."""

import pytest

from knover.common.errors import UserError
from knover.config.degrees import Degrees, resolve_degrees
from knover.config.jobs import all_jobs
from knover.config.options import Options
from knover.runtime.ranks import Ranks

LAYOUT = Degrees(dp=2, sharding=2, mp=2, pp=2, cp=3, ep=2)


def rank(index):
    ranks = Ranks(Degrees())
    ranks.degrees, ranks.index = LAYOUT, index
    return ranks


@pytest.mark.parametrize(
    "axes",
    [("mp", "cp", "sharding", "dp", "pp"), ("mp", "data_and_cp", "pp"), ("mp", "cp", "ep", "expert_replicas", "pp")],
)
def test_the_axes_give_each_rank_its_own_place_and_neighbours_differ_along_one(axes):
    places = [{axis: rank(index).index_along(axis) for axis in axes} for index in range(LAYOUT.ranks)]
    assert len({tuple(place.values()) for place in places}) == LAYOUT.ranks == 48
    for index, place in enumerate(places):
        for axis in axes:
            neighbours = [other for other, its in enumerate(places) if its | {axis: 0} == place | {axis: 0}]
            assert rank(index).along(axis) == neighbours


@pytest.mark.parametrize(
    ("job", "options", "words"),
    [
        ("train", {"pp_degree": 3}, "mp_degree=1 x pp_degree=3 is 3, but the job has 4 ranks"),
        ("train", {"pp_degree": 2, "ep_degree": 4}, "ep_degree=4 must divide"),
        ("infer", {"pp_degree": 2}, "pp_degree is for training"),
    ],
)
def test_degrees_that_do_not_fit_four_ranks(job, options, words):
    with pytest.raises(UserError, match=words):
        resolve_degrees(Options(all_jobs()[job]).replace(**options), 4)
