"""Metrics that need the whole set. Each equals scikit-learn's, and is None where that is not defined."""

from collections.abc import Iterable

import numpy as np


def mean(values: Iterable[float | None]) -> float | None:
    """Returns the mean of the values that are not None, or None if there are none."""
    defined = [value for value in values if value is not None]
    return float(np.mean(defined)) if defined else None


def _class_counts(labels: np.ndarray, predicted: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Returns, for each class, the number of its examples, of its predictions, and of the correct ones."""
    num_classes = max(labels.max(), predicted.max()) + 1
    examples = np.bincount(labels, minlength=num_classes)
    predictions = np.bincount(predicted, minlength=num_classes)
    correct = np.bincount(labels[labels == predicted], minlength=num_classes)
    return examples, predictions, correct


def f1(examples: np.ndarray, predicted: np.ndarray, correct: np.ndarray) -> float | None:
    """Returns, from counts by class, the mean F1 of the classes that occur or are predicted."""
    totals = examples + predicted
    occurs = totals > 0
    return mean(2 * correct[occurs] / totals[occurs])


def macro_f1(labels: np.ndarray, predicted: np.ndarray) -> float | None:
    examples, predictions, correct = _class_counts(labels, predicted)
    return f1(examples, predictions, correct)


def balanced_accuracy(labels: np.ndarray, predicted: np.ndarray) -> float | None:
    """Returns the mean recall of the classes that occur."""
    examples, _, correct = _class_counts(labels, predicted)
    occurs = examples > 0
    return mean(correct[occurs] / examples[occurs])


def quadratic_kappa(labels: np.ndarray, predicted: np.ndarray) -> float | None:
    """Returns Cohen's kappa with quadratic weights. The grades are the classes that occur, in their order."""
    _, grades = np.unique(np.concatenate([labels, predicted]), return_inverse=True)
    true_grades, predicted_grades = np.split(grades.astype(float), 2)
    squared_error = np.mean((true_grades - predicted_grades) ** 2)
    error_by_chance = true_grades.var() + predicted_grades.var() + (true_grades.mean() - predicted_grades.mean()) ** 2
    return float(1 - squared_error / error_by_chance) if error_by_chance else None


def roc_auc(is_true: np.ndarray, scores: np.ndarray) -> float | None:
    """Returns, for one class, how often a positive example scores above a negative one, with ties as halves."""
    positives = np.sort(scores[is_true])
    negatives = scores[~is_true]
    if len(positives) == 0 or len(negatives) == 0:
        return None
    pairs_below = np.searchsorted(positives, negatives, "left").sum()
    pairs_below_or_tied = np.searchsorted(positives, negatives, "right").sum()
    misordered_pairs = (pairs_below + pairs_below_or_tied) / 2
    return float(1 - misordered_pairs / len(positives) / len(negatives))


def counts_by_threshold(is_true: np.ndarray, scores: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Returns each distinct score from the highest down, how many examples reach it, and how many of those are true."""
    negated_scores, ranks, counts = np.unique(-scores, return_inverse=True, return_counts=True)
    true_counts = np.bincount(ranks, weights=is_true)
    return -negated_scores, np.cumsum(counts), np.cumsum(true_counts)


def average_precision(is_true: np.ndarray, scores: np.ndarray) -> float | None:
    """Returns, for one class, the mean of the precision at each positive example's score."""
    if not is_true.any():
        return None
    _, predicted, true_positives = counts_by_threshold(is_true, scores)
    new_positives = np.diff(true_positives, prepend=0)
    return float(np.sum(new_positives * true_positives / predicted) / true_positives[-1])


def best_threshold(is_true: np.ndarray, scores: np.ndarray) -> float | None:
    """Returns the threshold with the highest F1, halfway to the next score below; or None without a positive."""
    if not is_true.any():
        return None
    thresholds, predicted, true_positives = counts_by_threshold(is_true, scores)
    half_f1 = true_positives / (predicted + true_positives[-1])
    best = int(np.argmax(half_f1))
    next_below = thresholds[best + 1] if best + 1 < len(thresholds) else 0.0
    return (float(thresholds[best]) + float(next_below)) / 2


def r2(labels: np.ndarray, values: np.ndarray) -> float | None:
    """Returns the share of one number's variance that the values explain, or None if it does not vary."""
    variance = labels.var()
    return float(1 - np.mean((values - labels) ** 2) / variance) if variance else None


def ranks(values: np.ndarray) -> np.ndarray:
    """Returns each value's rank from 1. Equal values share the mean of theirs."""
    _, places, counts = np.unique(values, return_inverse=True, return_counts=True)
    return np.asarray((np.cumsum(counts) - (counts - 1) / 2)[places])


def spearman(labels: np.ndarray, values: np.ndarray) -> float | None:
    """Returns the correlation of the ranks, or None if either does not vary."""
    if not (np.ptp(labels) and np.ptp(values)):
        return None
    return float(np.corrcoef(ranks(labels), ranks(values))[0, 1])
