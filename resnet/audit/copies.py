"""Whether two images with like features are one photograph: their small grey copies must match, once aligned."""

import collections
import functools
from collections.abc import Sequence

import numpy as np
from PIL import Image

SIDE = 40
_LEAST_COSINES, _LEAST_LIKENESS, _SURE_LIKENESS = (0.6, 0.85, 0.85), 0.87, 0.995
_LOOK_ALIKES, _SHARE_OF_THEIR_MISMATCH = 3, 0.25
_PATCH, _SHARE, _SCALES, _SHIFTS = 16, 0.6, np.geomspace(0.72, 1 / 0.72, 13), np.linspace(-0.2, 0.2, 17)


def thumbnail(crop: np.ndarray) -> np.ndarray:
    return np.asarray(Image.fromarray(crop).convert("L").resize((SIDE, SIDE), Image.Resampling.BOX))


def _gram(weights: np.ndarray) -> np.ndarray:
    return np.asarray((weights.swapaxes(-1, -2) @ weights).reshape(len(_SCALES), len(_SHIFTS), -1))


@functools.cache
def _sampling() -> tuple[np.ndarray, ...]:
    """For each scale and shift, the weights that take one axis to a patch's; and the Grams of them and their steps."""
    step = (_SHARE * _SCALES * SIDE / _PATCH)[:, None, None]
    at = SIDE * (0.5 + _SHIFTS[:, None]) + step * (np.arange(_PATCH) + 0.5 - _PATCH / 2) - 0.5
    weights = np.exp(-2 * ((at.clip(0, SIDE - 1)[..., None] - np.arange(SIDE)) / step[..., None]) ** 2)
    weights = np.where(weights > 1e-6, weights / weights.sum(-1, keepdims=True), 0).astype(np.float32)
    return weights, _gram(weights), _gram(np.diff(weights, axis=2))


def likeness(first: np.ndarray, second: np.ndarray) -> float:
    """The best correlation of the edges of the first's middle, or its mirror image, with any part of the second's.

    Brightness alone would match any two flowers on a dark ground. Sampling is separable, so no part is ever made.
    """
    (weights, plain, stepped), steps = _sampling(), np.diff(np.eye(_PATCH, dtype=np.float32), axis=0)
    first, second = (one - one.mean(dtype=np.float32) for one in (first, second))
    middle = weights[len(_SCALES) // 2, len(_SHIFTS) // 2]
    patch = middle @ first @ middle.T
    template = steps.T @ steps @ patch + patch @ steps.T @ steps
    strips = (weights.reshape(-1, SIDE) @ second).reshape(weights.shape)
    energies = _gram(strips) @ stepped.swapaxes(1, 2) + _gram(np.diff(strips, axis=2)) @ plain.swapaxes(1, 2)
    lengths = np.sqrt(np.maximum(energies, 1) * max((template * patch).sum(), 1))
    columns = weights.reshape(*weights.shape[:2], -1).swapaxes(1, 2)
    products = (
        (one @ strips).reshape(*strips.shape[:2], -1) @ columns for one in (template.T, template.T[::-1].copy())
    )
    return max(float((one / lengths).max()) for one in products)


class Groups:
    """Images that are one photograph, directly or by way of others."""

    def __init__(self) -> None:
        self._above, self._scores = dict[int, int](), dict[int, float]()

    def leader(self, image: int) -> int:
        while (above := self._above.get(image, image)) != image:
            self._above[image] = self._above.get(above, above)
            image = above
        return image

    def join(self, first: int, second: int, score: float) -> None:
        self._above[self.leader(first)] = self.leader(second)
        self._scores |= {at: min(score, self._scores.get(at, 1.0)) for at in (first, second)}

    def score(self, image: int) -> float:
        return self._scores[image]

    def members(self) -> list[list[int]]:
        found = collections.defaultdict(list)
        for image in sorted(self._scores):
            found[self.leader(image)].append(image)
        return list(found.values())


def _stands_out(score: float, image: np.ndarray, look_alikes: np.ndarray) -> bool:
    """In a catalogue every pair of trousers has the same edges, so a copy must match far better than such images do."""
    if not _LEAST_LIKENESS <= score < _SURE_LIKENESS:
        return score >= _SURE_LIKENESS
    return all(1 - score <= _SHARE_OF_THEIR_MISMATCH * (1 - likeness(image, other)) for other in look_alikes)


def grouped(digests: Sequence[int], thumbnails: np.ndarray, places: np.ndarray, cosines: np.ndarray) -> Groups:
    """`places` and `cosines` are of each image's nearest others."""
    groups, first_with, tried = Groups(), dict[int, int](), set[frozenset[int]]()
    for at, digest in enumerate(digests):
        if (first := first_with.setdefault(digest, at)) != at:
            groups.join(at, first, 1.0)
    ranks = min(len(_LEAST_COSINES), places.shape[1])
    for at, rank in np.argwhere(cosines[:, :ranks] >= _LEAST_COSINES[:ranks]).tolist():
        other = int(places[at, rank])
        if groups.leader(at) != groups.leader(other) and (pair := frozenset((at, other))) not in tried:
            tried.add(pair)
            score = likeness(thumbnails[at], thumbnails[other])
            if _stands_out(score, thumbnails[at], thumbnails[places[at, ranks:][-_LOOK_ALIKES:]]):
                groups.join(at, other, min(score, 1.0))
    return groups
