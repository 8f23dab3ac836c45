"""Each image's probabilities from a linear model that never saw its label.

Ridge regression gives all those leave-one-out answers from one decomposition: as many folds as there are images.
"""

import math
from collections.abc import Callable, Iterator

import numpy as np

from resnet.tasks import calibration
from resnet.tasks.classification import Classification

_ROWS_AT_ONCE = 4096
_MAX_ROWS_TO_TUNE_ON = 4096
_PENALTIES = 10.0 ** np.arange(-1, 2.1, 0.5)


class _Ridge:
    """`targets` gives the 0 or 1 of each class for a slice of the images. `blocks` are slices that cover them all."""

    def __init__(self, features: np.ndarray, targets: Callable[[slice], np.ndarray]) -> None:
        count, width = features.shape
        self._features = features
        self._targets = targets
        self.blocks = [slice(first, first + _ROWS_AT_ONCE) for first in range(0, count, _ROWS_AT_ONCE)]
        self._feature_mean = features.mean(0)
        self._target_mean = sum(targets(rows).sum(0) for rows in self.blocks) / count

        gram = np.zeros((width, width))
        moments = np.zeros((width, np.size(self._target_mean)))
        for rows in self.blocks:
            centred = features[rows] - self._feature_mean
            gram += centred.T @ centred
            moments += centred.T @ targets(rows)
        self._eigenvalues, eigenvectors = np.linalg.eigh(gram)
        self._eigenvectors = eigenvectors.astype(np.float32)
        self._rotated_moments = eigenvectors.T @ moments

    def left_out(self, rows: slice, *penalties: float) -> Iterator[np.ndarray]:
        """Yields, for each penalty, the scores of these images: each from a fit to all the images but itself."""
        rotated = (self._features[rows] - self._feature_mean) @ self._eigenvectors
        targets = self._targets(rows)
        for penalty in penalties:
            shrinkage = 1 / (self._eigenvalues + penalty)
            leverage = (rotated**2 @ shrinkage + 1 / len(self._features))[:, None]
            fitted = rotated @ (self._rotated_moments * shrinkage[:, None]) + self._target_mean
            yield (fitted - leverage * targets) / np.maximum(1 - leverage, 1e-6)


def probabilities(features: np.ndarray, labels: np.ndarray, task: Classification, classes: int) -> Iterator[np.ndarray]:
    """Yields the images' probabilities, a block at a time. The penalty and a temperature are tuned on a sample."""

    def targets(rows: slice) -> np.ndarray:
        return task.targets(labels[rows], classes)

    ridge = _Ridge(features, targets)
    sample = slice(None, None, math.ceil(len(features) / _MAX_ROWS_TO_TUNE_ON))
    errors = [np.square(scores - targets(sample)).sum() for scores in ridge.left_out(sample, *_PENALTIES)]
    penalty = float(_PENALTIES[np.argmin(errors)])

    def logits(rows: slice) -> np.ndarray:
        [scores] = ridge.left_out(rows, penalty)
        return np.asarray(10 * (scores - 0.5))

    temperature = calibration.temperature(task, labels[sample], logits(sample))
    for rows in ridge.blocks:
        yield task.probabilities(logits(rows) / temperature)
