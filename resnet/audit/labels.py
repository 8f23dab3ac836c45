"""Each image's probabilities from a linear model that never saw its label.

Ridge regression gives all those leave-one-out answers from one decomposition: as many folds as there are images.
"""

from collections.abc import Callable, Iterator

import numpy as np

from resnet.tasks import calibration
from resnet.tasks.task import Task

_ROWS_AT_ONCE, _MOST_TO_TUNE_ON = 4096, 4096
_PENALTIES = 10.0 ** np.arange(-1, 2.1, 0.5)


class _Ridge:
    """`targets` gives the 0 or 1 of each class for a slice of the images."""

    def __init__(self, features: np.ndarray, targets: Callable[[slice], np.ndarray]) -> None:
        self._features, self._targets, count = features, targets, len(features)
        self.blocks = [slice(first, first + _ROWS_AT_ONCE) for first in range(0, count, _ROWS_AT_ONCE)]
        self._mean, self._shares = features.mean(0), sum(targets(rows).sum(0) for rows in self.blocks) / count
        gram, moments = np.zeros((features.shape[1],) * 2), np.zeros((features.shape[1], np.size(self._shares)))
        for rows in self.blocks:
            centred = features[rows] - self._mean
            gram, moments = gram + centred.T @ centred, moments + centred.T @ targets(rows)
        self._values, vectors = np.linalg.eigh(gram)
        self._vectors, self._moments = vectors.astype(np.float32), vectors.T @ moments

    def left_out(self, rows: slice, *penalties: float) -> Iterator[np.ndarray]:
        turned, own = (self._features[rows] - self._mean) @ self._vectors, self._targets(rows)
        for penalty in penalties:
            damped = 1 / (self._values + penalty)
            leverage = (turned**2 @ damped + 1 / len(self._features))[:, None]
            fitted = turned @ (self._moments * damped[:, None]) + self._shares
            yield (fitted - leverage * own) / np.maximum(1 - leverage, 1e-6)


def probabilities(features: np.ndarray, labels: np.ndarray, task: Task, classes: int) -> Iterator[np.ndarray]:
    """A block of images at a time."""

    def targets(rows: slice) -> np.ndarray:
        return task.targets(labels[rows], classes)

    def logits(scores: np.ndarray) -> np.ndarray:
        return np.asarray(10 * (scores - 0.5))

    ridge, sample = _Ridge(features, targets), slice(None, None, -(-len(features) // _MOST_TO_TUNE_ON))
    errors = [np.square(found - targets(sample)).sum() for found in ridge.left_out(sample, *_PENALTIES)]
    penalty = float(_PENALTIES[np.argmin(errors)])
    temperature = calibration.temperature(task, labels[sample], logits(next(ridge.left_out(sample, penalty))))
    for rows in ridge.blocks:
        yield task.probabilities(logits(next(ridge.left_out(rows, penalty))) / temperature)
