import warnings

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from sklearn import metrics as theirs

from resnet.tasks import metrics
from resnet.tasks.multi_label import MultiLabel
from resnet.tasks.single_label import SingleLabel

SEEDS = st.integers(0, 10**6)


@given(SEEDS, st.integers(2, 6), st.integers(12, 40))
def test_the_metrics_of_one_class_equal_scikit_learns(seed, classes, count):
    random, task = np.random.default_rng(seed), SingleLabel()
    labels = np.append(np.arange(classes), random.integers(0, classes, count))
    shares = task.probabilities(random.integers(0, 3, (len(labels), classes)) + np.eye(classes)[labels])  # With ties.
    predicted = shares.argmax(1)
    assert task.scores(labels, predicted, shares) == pytest.approx(
        {
            "macro_f1": theirs.f1_score(labels, predicted, average="macro"),
            "balanced_accuracy": theirs.balanced_accuracy_score(labels, predicted),
            "roc_auc": theirs.roc_auc_score(labels, shares[:, 1] if classes == 2 else shares, multi_class="ovr"),
            "quadratic_kappa": theirs.cohen_kappa_score(labels, predicted, weights="quadratic"),
        }
    )


@given(SEEDS)
def test_they_do_where_classes_are_missing_or_only_predicted(seed):
    random = np.random.default_rng(seed)
    labels, predicted = np.append([0, 5], random.choice([0, 2, 5], 8)), random.choice([0, 1, 5, 7], 10)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        expected = theirs.balanced_accuracy_score(labels, predicted)
    assert metrics.balanced_accuracy(labels, predicted) == pytest.approx(expected)
    assert metrics.macro_f1(labels, predicted) == pytest.approx(theirs.f1_score(labels, predicted, average="macro"))
    expected = theirs.cohen_kappa_score(labels, predicted, weights="quadratic")
    assert metrics.quadratic_kappa(labels, predicted) == pytest.approx(expected)


def test_what_is_not_defined_is_none():
    scores = SingleLabel().scores(np.zeros(3, int), np.zeros(3, int), np.full((3, 2), 0.5))
    assert (scores["roc_auc"], scores["quadratic_kappa"], scores["macro_f1"]) == (None, None, 1)


@given(SEEDS)
def test_the_metrics_of_tags_equal_scikit_learns_and_no_threshold_is_better(seed):
    random = np.random.default_rng(seed)
    labels = np.vstack([np.eye(3), random.random((20, 3)) < 0.3])
    shares = MultiLabel().probabilities(random.integers(-3, 2, labels.shape) + 2 * labels)
    task = MultiLabel().fit_thresholds(labels, shares)
    scores, given = task.scores(labels, shares.argmax(1), shares), shares >= task.thresholds
    assert scores["mean_average_precision"] == pytest.approx(theirs.average_precision_score(labels, shares))
    assert scores["roc_auc"] == pytest.approx(theirs.roc_auc_score(labels, shares))
    for kind in ("macro", "micro"):
        assert scores[f"{kind}_f1"] == pytest.approx(theirs.f1_score(labels, given, average=kind))
    precision, recall, _ = theirs.precision_recall_curve(labels[:, 0], shares[:, 0])
    best = np.max(2 * precision * recall / np.maximum(precision + recall, 1e-9))
    assert theirs.f1_score(labels[:, 0], given[:, 0]) == pytest.approx(best)
