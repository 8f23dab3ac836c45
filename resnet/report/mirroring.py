"""Tells whether two classes are each other's mirror images, which training with mirrored images then confuses.

It looks only at the part of an image that changes sign in a mirror. If that tells two classes apart, the mirror image
of one looks like the other.
"""

import collections
import itertools
from collections.abc import Sequence

import numpy as np
from PIL import Image

from resnet.datasets.tfrecords.records import Split
from resnet.images import reading
from resnet.report import uncertainty
from resnet.report.confusion import ConfusedPair, Confusion

_SIDE = 32
_DIRECTIONS = 12
_MOST_PAIRS = 4
_MOST_IMAGES_OF_A_CLASS = 100
_FEWEST_IMAGES_OF_A_CLASS = 8
_MOST_RECORDS_SEARCHED = 20_000
_OFTEN_CONFUSED = 0.1  # Of a class's images.
_LEAST_ACCURACY = 0.75
_PENALTY = 0.3


def _looks(pixels: np.ndarray) -> list[np.ndarray]:
    """Returns coarse pixels, and how much edge runs in each direction, wherever it lies."""
    coarse = pixels.reshape(8, _SIDE // 8, 8, _SIDE // 8, 3).mean((1, 3))
    down, across = np.gradient(pixels.mean(2))
    angles = 2 * np.pi * np.arange(_DIRECTIONS) / _DIRECTIONS
    along = np.maximum(down[..., None] * np.cos(angles) + across[..., None] * np.sin(angles), 0)
    edges = (along**4).reshape(2, -1, _DIRECTIONS).mean(1) ** 0.25
    return [coarse.ravel(), edges.ravel()]


def _odd_features(images: Sequence[np.ndarray]) -> np.ndarray:
    """Returns a row for each image, which its mirror image would negate. Both kinds of feature count alike."""
    differences = [
        np.subtract(*pair) for image in images for pair in zip(_looks(image), _looks(image[:, ::-1]), strict=True)
    ]
    blocks = [np.array(differences[kind::2]) for kind in (0, 1)]
    return np.hstack([block / max(np.sqrt(np.square(block).sum(1).mean()), 1e-9) for block in blocks])


def _left_out_accuracy(first: Sequence[np.ndarray], second: Sequence[np.ndarray]) -> float:
    """Returns the lower of the two classes' recalls, by ridge regression that leaves each image out."""
    features = _odd_features([*first, *second])
    signs = np.repeat([1.0, -1.0], [len(first), len(second)])
    inverse = np.linalg.inv(features @ features.T + _PENALTY * np.eye(len(signs)))
    is_right = signs * (signs - inverse @ signs / inverse.diagonal()) > 0
    return float(min(is_right[: len(first)].mean(), is_right[len(first) :].mean()))


def _images_by_class(split: Split, class_ids: set[int]) -> dict[int, list[np.ndarray]]:
    images: dict[int, list[np.ndarray]] = collections.defaultdict(list)
    for example in itertools.islice(split.examples(), _MOST_RECORDS_SEARCHED):
        class_id = example.classes[0] if example.classes else None
        if class_id in class_ids and len(images[class_id]) < _MOST_IMAGES_OF_A_CLASS:
            picture = reading.upright_rgb(reading.open_header(example.encoded()), _SIDE)
            images[class_id].append(np.asarray(picture.resize((_SIDE, _SIDE), Image.Resampling.BOX), float))
        if all(len(images[wanted]) == _MOST_IMAGES_OF_A_CLASS for wanted in class_ids):
            break
    return images


def _is_mirrored(pair: ConfusedPair, images: dict[int, list[np.ndarray]]) -> bool:
    first, second = images[pair.true.class_id], images[pair.predicted.class_id]
    fewest = min(len(first), len(second))
    if fewest < _FEWEST_IMAGES_OF_A_CLASS:
        return False
    accuracy = _left_out_accuracy(first, second)
    lowest, _ = uncertainty.wilson_interval(accuracy, fewest)
    return accuracy >= max(_LEAST_ACCURACY, 1 - pair.count / pair.true.examples) and lowest > 0.5


def mirrored_pairs(confusion: Confusion, split: Split) -> list[tuple[str, str]]:
    """Returns the names of the confused classes that are mirror images in that split."""
    often = [pair for pair in confusion.confused_pairs if pair.count >= max(_OFTEN_CONFUSED * pair.true.examples, 2)]
    pairs = often[:_MOST_PAIRS]
    if not pairs:
        return []
    images = _images_by_class(split, {figures.class_id for pair in pairs for figures in (pair.true, pair.predicted)})
    names = [(pair.true.name, pair.predicted.name) for pair in pairs if _is_mirrored(pair, images)]
    return sorted({(min(both), max(both)) for both in names})
