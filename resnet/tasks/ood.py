"""How like the training images an image is: the cosine of its features to the nearest of theirs (Sun et al., 2022)."""

import dataclasses
import math
from collections.abc import Sequence

import numpy as np

_PROTOTYPES, _OF_A_CLASS, _ROUNDS = 128, 2, 8


def unit(rows: np.ndarray) -> np.ndarray:
    return np.asarray(rows / np.maximum(np.linalg.norm(rows, axis=-1, keepdims=True), 1e-12))


@dataclasses.dataclass(frozen=True, eq=False)
class OodDetector:
    """`mask` is 1 for the features that count, and `prototypes`, of unit length, stand for the training images'.

    From `threshold` on, an image is known. Features are not centred: that would make strangers like the vaguest images.
    """

    mask: np.ndarray
    prototypes: np.ndarray
    threshold: float = -1.0

    def of(self, embeddings: np.ndarray) -> np.ndarray:
        return np.asarray((unit(embeddings * self.mask) @ self.prototypes.T).max(-1))


def _clustered(rows: np.ndarray, count: int) -> np.ndarray:
    """Spherical k-means, which keeps an export small however many images there are."""
    means = rows[np.linspace(0, len(rows) - 1, min(count, len(rows))).astype(int)]
    for _ in range(_ROUNDS * (count < len(rows))):
        np.add.at(sums := 1e-6 * means, (rows @ means.T).argmax(1), rows)
        means = unit(sums)
    return means


def fitted(embeddings: np.ndarray, classes: int, counted: slice) -> OodDetector:
    (mask := np.zeros(embeddings.shape[1], np.float32))[counted] = 1
    return OodDetector(mask, _clustered(unit(embeddings * mask), max(_PROTOTYPES, _OF_A_CLASS * classes)))


def threshold(scores: Sequence[float], share: float) -> float:
    """Keeps that share of the scores at least. It lies between two of them, where rounding moves none across."""
    ranked, dropped = sorted(scores), math.floor((1 - share) * len(scores) + 1e-9)
    return min((ranked[dropped - 1] + ranked[dropped]) / 2, ranked[dropped] - 1e-5) if dropped else ranked[0] - 1e-3
