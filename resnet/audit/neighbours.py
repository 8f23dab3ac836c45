"""Each image's nearest others, a block at a time so that memory does not grow with the square of their count."""

import numpy as np

_CELLS_AT_ONCE = 2**23


def to_unit_length(features: np.ndarray) -> None:
    """In place, as is the next."""
    features /= np.maximum(np.sqrt(np.einsum("ij,ij->i", features, features)), 1e-12)[:, None]


def standardise(features: np.ndarray) -> None:
    """Centres them, evens out their spreads a little, and gives each unit length."""
    features -= features.mean(0, dtype=np.float64).astype(features.dtype)
    deviation = np.sqrt(np.einsum("ij,ij->j", features, features) / len(features))
    features /= np.maximum(deviation + deviation.mean(), 1e-9)
    to_unit_length(features)


def nearest(features: np.ndarray, count: int) -> tuple[np.ndarray, np.ndarray]:
    """Their places and cosines, the nearest first."""
    count, block = min(count, len(features) - 1), max(_CELLS_AT_ONCE // len(features), 1)
    places, cosines = np.empty((len(features), count), int), np.empty((len(features), count), np.float32)
    for first in range(0, len(features), block):
        rows = slice(first, first + block)
        distances = -features[rows] @ features.T
        np.fill_diagonal(distances[:, first:], np.inf)
        near = np.argpartition(distances, count - 1, axis=1)[:, :count]
        places[rows] = np.take_along_axis(near, np.take_along_axis(distances, near, 1).argsort(1, kind="stable"), 1)
        cosines[rows] = -np.take_along_axis(distances, places[rows], 1)
    return places, cosines
