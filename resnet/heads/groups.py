"""Which images must be left out together, so that none is scored by a head that has seen its copy or its group."""

import collections
from collections.abc import Hashable, Iterable, Iterator, Sequence

import numpy as np

from resnet.common.base.disjoint_sets import DisjointSets

_PROJECTED_WIDTH = 256
_ROWS_AT_ONCE = 512
_USUAL_NEIGHBOUR = 5
_COPY_DISTANCE = 0.25  # As a share of the usual squared distance to that neighbour.


def with_same_key(keys: Iterable[Hashable | None]) -> Iterator[list[int]]:
    """Yields each set of rows that share a key. A row whose key is None is in none."""
    rows_by_key = collections.defaultdict(list)
    for row, key in enumerate(keys):
        if key is not None:
            rows_by_key[key].append(row)
    return iter(rows_by_key.values())


def _projected(features: np.ndarray) -> np.ndarray:
    """Returns the standardised features in few dimensions, with about the same distances."""
    sample = features[:: -(-len(features) // 4096)]
    deviation = sample.std(0)
    scale = 1 / np.maximum(deviation, max(0.05 * float(np.median(deviation)), 1e-4 * float(deviation.max()), 1e-12))
    projection = np.random.default_rng(0).standard_normal((len(scale), _PROJECTED_WIDTH), np.float32) * scale[:, None]
    return np.asarray(features @ projection - sample.mean(0) @ projection)


def _nearest(points: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Returns each point's nearest others and the squared distances to them, the nearest first."""
    norms = np.square(points).sum(1)
    neighbours = []
    distances = []
    for first in range(0, len(points), _ROWS_AT_ONCE):
        rows = np.arange(first, min(first + _ROWS_AT_ONCE, len(points)))
        block = norms[rows, None] + norms - 2 * points[rows] @ points.T
        block[np.arange(len(rows)), rows] = np.inf
        nearest = np.argpartition(block, _USUAL_NEIGHBOUR - 1, axis=1)[:, :_USUAL_NEIGHBOUR]
        neighbours.append(nearest)
        distances.append(np.take_along_axis(block, nearest, 1))
    return np.concatenate(neighbours), np.concatenate(distances)


def near_copies(features: np.ndarray, labels: Sequence[Hashable]) -> Iterator[list[int]]:
    """Yields pairs of rows that are far closer than neighbours of their label usually are.

    Only a copy with the same label flatters a score, so no others are compared.
    """
    points = _projected(features)
    for rows in with_same_key(labels):
        if len(rows) <= _USUAL_NEIGHBOUR:
            continue
        neighbours, distances = _nearest(points[rows])
        limit = _COPY_DISTANCE * np.median(distances.max(1))
        for index, rank in np.argwhere(distances < limit):
            yield [rows[index], rows[neighbours[index, rank]]]


def numbered(count: int, together: Iterable[Sequence[int]]) -> np.ndarray:
    """Returns each row's group, where each of `together` lies within one. The numbers are in a seeded random order."""
    sets: DisjointSets[int] = DisjointSets()
    for rows in together:
        for row in rows[1:]:
            sets.join(row, rows[0])
    return np.random.default_rng(0).permutation(count)[[sets.leader(row) for row in range(count)]]


def folds(groups: np.ndarray, count: int) -> np.ndarray:
    """Returns each row's fold. The groups are dealt out in the order of their numbers."""
    return np.asarray(np.unique(groups, return_inverse=True)[1] % count)
