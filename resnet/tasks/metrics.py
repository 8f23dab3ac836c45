"""Metrics that need the whole set. Each equals scikit-learn's, and is None where that is not defined."""

from collections.abc import Iterable

import numpy as np


def mean(values: Iterable[float | None]) -> float | None:
    known = [value for value in values if value is not None]
    return float(np.mean(known)) if known else None


def _counts(labels: np.ndarray, predicted: np.ndarray) -> list[np.ndarray]:
    """For each class: its examples, its predictions, and the right ones."""
    classes = max(labels.max(), predicted.max()) + 1
    return [np.bincount(ids, minlength=classes) for ids in (labels, predicted, labels[labels == predicted])]


def f1(examples: np.ndarray, predicted: np.ndarray, correct: np.ndarray) -> float | None:
    """The mean over the classes that occur or are predicted."""
    occurs = examples + predicted > 0
    return mean(2 * correct[occurs] / (examples + predicted)[occurs])


def macro_f1(labels: np.ndarray, predicted: np.ndarray) -> float | None:
    return f1(*_counts(labels, predicted))


def balanced_accuracy(labels: np.ndarray, predicted: np.ndarray) -> float | None:
    examples, _, correct = _counts(labels, predicted)
    return mean(correct[examples > 0] / examples[examples > 0])


def quadratic_kappa(labels: np.ndarray, predicted: np.ndarray) -> float | None:
    """The grades are the classes that occur, in their order."""
    first, second = np.unique(np.concatenate([labels, predicted]), return_inverse=True)[1].reshape(2, -1).astype(float)
    by_chance = first.var() + second.var() + (first.mean() - second.mean()) ** 2
    return float(1 - np.mean((first - second) ** 2) / by_chance) if by_chance else None


def roc_auc(is_true: np.ndarray, scores: np.ndarray) -> float | None:
    """Of one class: how often one of its examples scores above another's, with ties as halves."""
    own, others = np.sort(scores[is_true]), scores[~is_true]
    if not (len(own) and len(others)):
        return None
    below = np.searchsorted(own, others, "left").sum() + np.searchsorted(own, others, "right").sum()
    return float(1 - below / 2 / len(own) / len(others))


def _cuts(is_true: np.ndarray, scores: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Each different score from the highest down, with how many examples reach it, and how many true ones."""
    values, places, counts = np.unique(-scores, return_inverse=True, return_counts=True)
    return -values, np.cumsum(counts), np.cumsum(np.bincount(places, is_true))


def average_precision(is_true: np.ndarray, scores: np.ndarray) -> float | None:
    if not is_true.any():
        return None
    _, taken, correct = _cuts(is_true, scores)
    return float(np.sum(np.diff(correct, prepend=0) * correct / taken) / correct[-1])


def best_threshold(is_true: np.ndarray, scores: np.ndarray) -> float | None:
    """The one with the highest F1, halfway to the next score below."""
    if not is_true.any():
        return None
    values, taken, correct = _cuts(is_true, scores)
    best = int(np.argmax(correct / (taken + correct[-1])))
    return float(np.append(values, 0.0)[best : best + 2].mean())
