"""What the search plans, from its tables alone."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from resnet.common.base.errors import UserError
from resnet.search import candidates, planning
from resnet.search.costs import Costs
from resnet.search.machine_speed import Slowdown
from resnet.settings.params import SCHEMA


@pytest.mark.parametrize(
    ("text", "seconds"), [("300", 300), ("5m", 300), ("2H", 7200), ("1h30m", 5400), ("1.5 hours", 5400), ("1e2", 100)]
)
def test_a_time_is_read_as_people_type_it(text, seconds):
    assert SCHEMA.fields["time_limit"].parse(text) == seconds


@pytest.mark.parametrize("text", ["5x", "500ms", "1h30", "1:30", "m", "-5m", "1,5h"])
def test_an_ambiguous_time_is_refused(text):
    with pytest.raises(UserError, match="time_limit must be a time such as 300, 5m or 2h"):
        SCHEMA.fields["time_limit"].parse(text)


def test_what_the_user_sets_stays_fixed():
    ladder = candidates.ladder({"image_size": 100, "resize_mode": "pad"})
    assert ladder == [candidates.Pass(candidates.RESNET18.name, 100, "pad")]  # DINOv2's patches do not tile 100 px.
    assert {rung.weights for rung in candidates.ladder({"resnet_depth": 50})} == {candidates.RESNET50.name}
    mirrored = candidates.VARIATIONS[0].of(ladder[0])
    assert mirrored.eval_flip and not candidates.within(mirrored, {"random_flip": False}).eval_flip


@given(st.integers(10, 100_000), st.floats(10, 20_000), st.floats(0.3, 3))
def test_a_plan_ends_within_its_time_and_repeats_nothing(images, limit, slowdown):
    costs = Costs(images, images // 9, 1, Slowdown(slowdown, slowdown, slowdown, slowdown), has_int8=True)
    ladder = candidates.ladder({})

    def trying(one):
        return costs.of_features(one, images * one.views, int8=True) + costs.of_head(one, costs.heads(one)[0])

    def finishing(one):
        return costs.of_features(one, images // 9 * one.views, int8=False) + costs.of_saving_and_exporting(one)

    tried = []
    left = limit
    while chosen := planning.next_pass(ladder, {}, tried, tried[-1] if tried else None, left, trying, finishing):
        assert chosen not in tried
        tried.append(chosen)
        left -= trying(chosen)
    assert left >= finishing(tried[-1]) or tried == ladder[:1]


@pytest.mark.parametrize("images", [1000, 3000])
def test_a_long_search_begins_with_a_quick_model(images):
    costs = Costs(images, 0, 1, Slowdown(1, 1, 1, 1), has_int8=True)

    def trying(one):
        return costs.of_features(one, images, int8=True) + costs.of_head(one, costs.heads(one)[0])

    assert trying(planning.next_pass(candidates.ladder({}), {}, [], None, 300, trying, lambda one: 10)) < 45
