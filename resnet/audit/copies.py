"""Whether two images with like features are one photograph: their small grey copies must match, once aligned."""

import collections
import functools
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from PIL import Image

from resnet.common.base.disjoint_sets import DisjointSets

SIDE = 40  # Of a thumbnail, in pixels.
_MIN_COSINES = (0.6, 0.85, 0.85)  # For an image's first, second and third neighbour to be compared with it.
_MIN_SIMILARITY = 0.87
_CERTAIN_SIMILARITY = 0.995
_LOOK_ALIKES = 3
_MAX_SHARE_OF_THEIR_MISMATCH = 0.25
_PATCH = 16  # The side of what is compared, in samples.
_PATCH_SHARE = 0.6  # Of a thumbnail's side that a patch covers, at scale 1.
_SCALES = np.geomspace(0.72, 1 / 0.72, 13)
_SHIFTS = np.linspace(-0.2, 0.2, 17)


def thumbnail(crop: np.ndarray) -> np.ndarray:
    """Returns the small grey copy of an RGB image."""
    grey = Image.fromarray(crop).convert("L")
    return np.asarray(grey.resize((SIDE, SIDE), Image.Resampling.BOX))


def _flat_grams(matrices: np.ndarray) -> np.ndarray:
    """Returns the Gram matrix of each [scale, shift], flattened."""
    grams = matrices.swapaxes(-1, -2) @ matrices
    return np.asarray(grams.reshape(len(_SCALES), len(_SHIFTS), -1))


class _Sampling(NamedTuple):
    """Each is indexed by [scale, shift]."""

    weights: np.ndarray  # The matrix that takes one axis of a thumbnail to that of a patch.
    grams: np.ndarray
    difference_grams: np.ndarray  # Of the differences between the weights of neighbouring samples.


@functools.cache
def _sampling() -> _Sampling:
    """Returns Gaussian weights, as wide as the samples are apart."""
    spacing = (_PATCH_SHARE * _SCALES * SIDE / _PATCH)[:, None, None]
    samples_from_middle = np.arange(_PATCH) + 0.5 - _PATCH / 2
    centres = SIDE * (0.5 + _SHIFTS[:, None]) + spacing * samples_from_middle - 0.5
    distances = (centres.clip(0, SIDE - 1)[..., None] - np.arange(SIDE)) / spacing[..., None]
    weights = np.exp(-2 * distances**2)
    weights = np.where(weights > 1e-6, weights / weights.sum(-1, keepdims=True), 0).astype(np.float32)
    return _Sampling(weights, _flat_grams(weights), _flat_grams(np.diff(weights, axis=2)))


def similarity(first: np.ndarray, second: np.ndarray) -> float:
    """Returns the best correlation of the edges in the first's middle, or its mirror image, with any of the second's.

    Brightness alone would match any two flowers on a dark ground. Sampling is separable, so the second's patches are
    never made: only strips of it, sampled down the rows.
    """
    weights, grams, difference_grams = _sampling()
    scales_and_shifts = weights.shape[:2]
    first = first - first.mean(dtype=np.float32)
    second = second - second.mean(dtype=np.float32)

    # The sum of this template times another patch is the product of the two patches' edges.
    middle = weights[len(_SCALES) // 2, len(_SHIFTS) // 2]
    patch = middle @ first @ middle.T
    differences = np.diff(np.eye(_PATCH, dtype=np.float32), axis=0)
    template = differences.T @ differences @ patch + patch @ differences.T @ differences
    patch_energy = (template * patch).sum()

    strips = (weights.reshape(-1, SIDE) @ second).reshape(weights.shape)
    energies_across = _flat_grams(strips) @ difference_grams.swapaxes(1, 2)
    energies_down = _flat_grams(np.diff(strips, axis=2)) @ grams.swapaxes(1, 2)
    norms = np.sqrt(np.maximum(energies_across + energies_down, 1) * max(patch_energy, 1))
    column_weights = weights.reshape(*scales_and_shifts, -1).swapaxes(1, 2)

    def best_correlation(transposed_template: np.ndarray) -> float:
        products = (transposed_template @ strips).reshape(*scales_and_shifts, -1) @ column_weights
        return float((products / norms).max())

    mirrored = template.T[::-1].copy()
    return max(best_correlation(template.T), best_correlation(mirrored))


class Groups:
    """Images that are one photograph, directly or by way of others, by their indices."""

    def __init__(self) -> None:
        self._sets: DisjointSets[int] = DisjointSets()
        self._scores: dict[int, float] = {}

    def leader(self, image: int) -> int:
        """Returns the image that stands for this one's group, which is itself if it has no copy."""
        return self._sets.leader(image)

    def join(self, first: int, second: int, score: float) -> None:
        self._sets.join(first, second)
        for image in (first, second):
            self._scores[image] = min(score, self._scores.get(image, 1.0))

    def score(self, image: int) -> float:
        """Returns the lowest similarity by which the image was joined to another."""
        return self._scores[image]

    def members(self) -> list[list[int]]:
        """Returns the images of each group of two or more."""
        by_leader = collections.defaultdict(list)
        for image in sorted(self._scores):
            by_leader[self.leader(image)].append(image)
        return list(by_leader.values())


def _stands_out(score: float, image: np.ndarray, look_alikes: np.ndarray) -> bool:
    """Returns whether a match with this score is a copy of the image.

    In a catalogue every pair of trousers has the same edges, so a copy must match far better than such images do.
    """
    if score >= _CERTAIN_SIMILARITY:
        return True
    if score < _MIN_SIMILARITY:
        return False
    return all(1 - score <= _MAX_SHARE_OF_THEIR_MISMATCH * (1 - similarity(image, other)) for other in look_alikes)


def grouped(digests: Sequence[int], thumbnails: np.ndarray, neighbours: np.ndarray, cosines: np.ndarray) -> Groups:
    """Returns the groups of copies. `neighbours` and `cosines` are of each image's nearest others."""
    groups = Groups()
    first_with_digest: dict[int, int] = {}
    for image, digest in enumerate(digests):
        first = first_with_digest.setdefault(digest, image)
        if first != image:
            groups.join(image, first, 1.0)

    ranks = min(len(_MIN_COSINES), neighbours.shape[1])
    is_near = cosines[:, :ranks] >= _MIN_COSINES[:ranks]
    compared: set[frozenset[int]] = set()
    for image, rank in np.argwhere(is_near).tolist():
        other = int(neighbours[image, rank])
        pair = frozenset((image, other))
        if pair in compared or groups.leader(image) == groups.leader(other):
            continue
        compared.add(pair)
        score = similarity(thumbnails[image], thumbnails[other])
        look_alikes = neighbours[image, ranks:][-_LOOK_ALIKES:]
        if _stands_out(score, thumbnails[image], thumbnails[look_alikes]):
            groups.join(image, other, min(score, 1.0))
    return groups
