"""Thresholds hold on new images, and give little away for it."""

import numpy as np
import pytest
from scipy import stats

from resnet.common.base.errors import UserError
from resnet.tasks import margins, ood, operating_point
from resnet.tasks.multi_label import MultiLabel
from resnet.tasks.operating_point import Counts, OperatingPoint, Target
from resnet.tasks.single_label import SingleLabel


def drawn(random, count):
    is_true = np.arange(2 * count) < count
    return is_true, 1 / (1 + np.exp(-random.normal(np.where(is_true, 1.5, -1.5), 1.5)))


@pytest.mark.parametrize(("failures", "count"), [(0, 20), (3, 100), (40, 2000)])
def test_the_assured_share_is_the_beta_binomials(failures, count):
    new = max(200, count // 4)
    most_failing = stats.betabinom(new, failures + 1, count - failures).ppf(0.95)
    assert margins.assured_share(failures, count) == pytest.approx(1 - most_failing / new)


@pytest.mark.parametrize(
    ("metric", "target", "count", "most"),
    [
        ("recall", 0.95, 100, 0.995),
        ("recall", 0.95, 700, 0.98),
        ("recall", 0.8, 50, 0.93),
        ("precision", 0.9, 400, 0.96),
    ],
)
def test_a_target_is_met_nine_times_in_ten_and_not_by_far(metric, target, count, most):
    random = np.random.default_rng(0)
    reached = []
    for _ in range(60):
        point = operating_point.fit(Target(0, metric, target), *drawn(random, count))
        is_true, scores = drawn(random, 300)
        reached.append(getattr(Counts.of(is_true, scores >= point.threshold), metric))
    assert np.mean(np.array(reached) >= target) >= 0.9
    assert np.mean(reached) < most


def test_too_few_images_keep_them_all_and_say_what_they_assure():
    is_true, scores = drawn(np.random.default_rng(0), 10)
    point = operating_point.fit(Target(0, "recall", 0.95), is_true, scores)
    assert point.is_loose and 0.7 < point.assured < 0.78
    assert (scores[is_true] > point.threshold).all()
    assert margins.failures_allowed(margins.fewest_images(0.95), 0.95) == 0
    assert margins.failures_allowed(margins.fewest_images(0.95) - 1, 0.95) is None


def test_scores_that_int8_has_tied_stay_on_one_side():
    scores = np.repeat([0.0, 0.25, 1.0], [3, 20, 200])
    point = operating_point.fit(Target(0, "recall", 0.9), np.ones(223, bool), scores)
    assert 0 < point.threshold < 0.25


@pytest.mark.parametrize(("count", "how_often"), [(5, 0.75), (20, 0.85), (300, 0.9)])
def test_reject_unknown_keeps_its_share_of_new_images(count, how_often):
    random = np.random.default_rng(0)
    new = random.beta(20, 3, 2000)
    kept = [np.mean(new >= ood.threshold_with_margin(random.beta(20, 3, count), 0.95)) for _ in range(100)]
    assert np.mean(np.array(kept) >= 0.95) >= how_often
    assert np.mean(kept) > 0.95


def test_one_badly_scored_image_does_not_put_its_tag_everywhere():
    probabilities = np.linspace(0.001, 0.2, 40)[:, None]
    task = MultiLabel().fit_thresholds(np.eye(40)[:, :1], probabilities)
    assert not task.is_given(probabilities).any()


def test_a_class_is_answered_from_its_threshold_and_never_below():
    probabilities = np.array([[0.8, 0.15, 0.05], [0.1, 0.6, 0.3], [0.9, 0.05, 0.05]], np.float32)
    for threshold, expected in ((0.1, [1, 1, 0]), (0.7, [0, 2, 0])):
        task = SingleLabel().with_operating_points([OperatingPoint(1, "recall", 0.9, threshold, 9, 0.9)])
        assert task.first_classes(probabilities).tolist() == expected
        assert task.first_classes_in_graph(probabilities).numpy().tolist() == expected


def test_targets_as_people_type_them():
    names = ("ok", "Crack: deep")
    for text in ("Crack: deep:0.95", "crack: DEEP : 95%"):
        assert operating_point.parse_target("recall", text, names) == Target(1, "recall", 0.95)
    for text in ("0.95", "ok:95", "ok:1", "ok:nan", "ok"):
        with pytest.raises(UserError, match=r"as in defective:0\.95"):
            operating_point.parse_target("recall", text, names)
    with pytest.raises(UserError, match=r"no class\. Did you mean ok"):
        operating_point.parse_target("recall", "okk:0.9", names)
