"""Closed-form heads against scikit-learn, refitted without each group."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from sklearn import kernel_ridge, linear_model

from resnet.heads import fitting, groups, ridge
from resnet.tasks import calibration
from resnet.tasks.single_label import SingleLabel


@pytest.mark.parametrize(("count", "width", "group_count"), [(30, 50, 30), (30, 50, 7), (60, 5, 25), (60, 5, 3)])
def test_out_of_fold_answers_equal_those_of_a_fit_without_the_group(count, width, group_count, monkeypatch):
    monkeypatch.setattr(ridge, "_ROWS_AT_ONCE", 16)
    random = np.random.default_rng(0)
    design = random.normal(3, 1, (count, width)).astype(np.float32)
    targets = random.normal(size=(count, 2)).astype(np.float32)
    numbers = random.permutation(count) % group_count
    solver = ridge.Ridge(design.__getitem__, targets.__getitem__, count)
    for rows in ridge.blocks_of_whole_groups(numbers):
        answers = solver.out_of_fold(rows, solver.coordinates(rows), numbers, 0.7)
        for row, answer in zip(rows, answers, strict=True):
            others = numbers != numbers[row]
            reference = linear_model.Ridge(0.7).fit(design[others], targets[others])
            np.testing.assert_allclose(answer, reference.predict(design[[row]])[0], atol=1e-3)
    weights, intercept = solver.solution(0.7)
    expected = linear_model.Ridge(0.7).fit(design, targets).predict(design)
    np.testing.assert_allclose(design @ weights + intercept, expected, atol=1e-3)


@given(st.lists(st.integers(0, 9), min_size=1, max_size=60))
def test_blocks_hold_every_row_once_and_tear_no_group(numbers):
    numbers = np.array(numbers)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(ridge, "_ROWS_AT_ONCE", 7)
        blocks = list(ridge.blocks_of_whole_groups(numbers))
    assert sorted(np.concatenate(blocks)) == list(range(len(numbers)))
    assert sum(len(set(numbers[rows])) for rows in blocks) == len(set(numbers))


def rings(count, seed):
    random = np.random.default_rng(seed)
    points = random.normal(size=(count, 1, 2)).astype(np.float32)
    radii = np.linalg.norm(points[:, 0], axis=1) + random.normal(0, 0.2, count)
    return points, (radii > 1.18).astype(np.int32)


@pytest.mark.parametrize("centres", [2048, 50])
def test_a_kernel_learns_what_a_line_cannot_and_promises_what_it_keeps(centres, monkeypatch):
    monkeypatch.setattr(fitting, "MOST_CENTRES", centres)
    points, labels = rings(600, 0)
    new_points, new_labels = rings(4000, 1)
    examples = fitting.Examples(points, labels, groups.numbered(600, []), SingleLabel(), 2)
    assert np.mean(fitting.fit(examples, has_kernel=False).out_of_fold_logits.argmax(1) == labels) < 0.65
    head = fitting.fit(examples, has_kernel=True)
    logits = fitting.logits_of(head.arrays, new_points)
    accuracy = np.mean(logits.argmax(1) == new_labels)
    reference = kernel_ridge.KernelRidge(0.3, kernel="rbf", gamma=0.25).fit(points[:, 0], labels)
    assert accuracy == pytest.approx(np.mean((reference.predict(new_points[:, 0]) > 0.5) == new_labels), abs=0.01)
    assert np.mean(head.out_of_fold_logits.argmax(1) == labels) == pytest.approx(accuracy, abs=0.03)
    bins = calibration.reliability(SingleLabel(), new_labels, SingleLabel().probabilities(logits))
    assert calibration.error(bins) < 0.04


def test_near_copies_do_not_vouch_for_each_other():
    random = np.random.default_rng(0)
    originals = random.normal(size=(100, 300))
    features = np.concatenate([originals, originals + random.normal(0, 0.2, originals.shape)]).astype(np.float32)
    labels = np.tile(random.integers(0, 2, 100), 2)  # There is nothing to learn.

    def accuracy(numbers):
        head = fitting.fit(fitting.Examples(features[:, None], labels, numbers, SingleLabel(), 2), has_kernel=True)
        return np.mean(head.out_of_fold_logits.argmax(1) == labels)

    numbers = groups.numbered(200, groups.near_copies(features, labels.tolist()))
    assert (numbers[:100] == numbers[100:]).all() and len(set(numbers)) == 100
    assert accuracy(numbers) < 0.65 < 0.95 < accuracy(groups.numbered(200, []))
