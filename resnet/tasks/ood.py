"""Out-of-distribution detection by the cosine to the nearest centre of the training features (Sun et al., 2022).

The outputs call that cosine `familiarity`, and an image that reaches the threshold `known`.
"""

import dataclasses
import math
from collections.abc import Sequence

import numpy as np

from resnet.tasks import margins

_FEWEST_PROTOTYPES = 128
_PROTOTYPES_PER_CLASS = 2
_KMEANS_ROUNDS = 8
_LEAST_DROPPED_SHARE = 0.005


def unit_length(rows: np.ndarray) -> np.ndarray:
    return np.asarray(rows / np.maximum(np.linalg.norm(rows, axis=-1, keepdims=True), 1e-12))


@dataclasses.dataclass(frozen=True, eq=False)
class OodDetector:
    """`mask` is 1 for the features that count, and `prototypes` are the centres, of unit length.

    Features are not centred: that would make out-of-distribution images resemble the vaguest training images.
    """

    mask: np.ndarray
    prototypes: np.ndarray
    threshold: float = -1.0

    def score(self, embeddings: np.ndarray) -> np.ndarray:
        """Returns each image's familiarity."""
        cosines = unit_length(embeddings * self.mask) @ self.prototypes.T
        return np.asarray(cosines.max(-1))


def _spherical_kmeans(rows: np.ndarray, count: int) -> np.ndarray:
    """Returns at most `count` centres, which keeps an export small however many images there are."""
    if count >= len(rows):
        return rows
    centres = rows[np.linspace(0, len(rows) - 1, count).astype(int)]
    for _ in range(_KMEANS_ROUNDS):
        nearest = (rows @ centres.T).argmax(1)
        sums = 1e-6 * centres  # A centre without rows stays where it is.
        np.add.at(sums, nearest, rows)
        centres = unit_length(sums)
    return centres


def fit(embeddings: np.ndarray, num_classes: int, counted_features: slice) -> OodDetector:
    """Returns a detector of these training images, without a threshold."""
    mask = np.zeros(embeddings.shape[1], np.float32)
    mask[counted_features] = 1
    count = max(_FEWEST_PROTOTYPES, _PROTOTYPES_PER_CLASS * num_classes)
    return OodDetector(mask, _spherical_kmeans(unit_length(embeddings * mask), count))


def threshold(scores: Sequence[float], kept_share: float) -> float:
    """Returns a threshold that keeps at least that share. It lies between two scores, so rounding moves none across."""
    return _dropping(sorted(scores), math.floor((1 - kept_share) * len(scores) + 1e-9))


def _dropping(ranked: Sequence[float], dropped: int) -> float:
    if not dropped:
        return ranked[0] - 1e-3
    halfway = (ranked[dropped - 1] + ranked[dropped]) / 2
    return min(halfway, ranked[dropped] - 1e-5)


def threshold_with_margin(scores: Sequence[float], kept_share: float) -> float:
    """Returns a threshold that keeps that share of new images too.

    Where the scores are too few to show one, it lies below them all, by what an exponential tail would need.
    """
    ranked = sorted(scores)
    dropped = margins.failures_allowed(len(ranked), kept_share)
    if dropped is not None:
        return _dropping(ranked, dropped)
    spread = float(np.std(ranked, ddof=1)) if len(ranked) > 1 else 1 - ranked[0]
    shortfall = (1 - margins.assured_share(0, len(ranked))) / max(1 - kept_share, _LEAST_DROPPED_SHARE)
    return _dropping(ranked, 0) - spread * math.log(max(shortfall, 1))
