"""The pictures of the report: a training batch, and evaluation examples by their place in the split."""

import dataclasses
from collections.abc import Collection, Mapping

import numpy as np
import tensorflow as tf
from PIL import Image

from resnet.catalog import sizes
from resnet.common.base import runtime
from resnet.common.estimator.specs import InputContext
from resnet.datasets.tfrecords.records import Split
from resnet.imagenet_input import ImageNetInput
from resnet.images import heat, reading
from resnet.inference.answers import Runner
from resnet.pipeline import data_order
from resnet.pipeline.features import IMAGES
from resnet.report import stored
from resnet.settings.params import Params
from resnet.settings.phases import Phase

GRID = 24
_MOST_CLASSES, _OF_A_CLASS, _MOST_RECORDS = 40, 4, 20_000


def training_batch(split: Split, params: Params, phase: Phase) -> stored.Batch:
    """From a pipeline of its own, so that training loses no batch. Several small batches show several mixings."""
    pipeline = ImageNetInput(split, dataclasses.replace(params, num_parallel_calls=1))
    images = []
    with runtime.on_this_cpu():
        training = tf.autograph.experimental.do_not_convert(pipeline.training)
        batches = iter(training(InputContext(GRID // 4), phase.augmented, phase.image_size))
        for _ in range(4):
            features, labels = next(batches)
            for pixels, label in zip(features[IMAGES].numpy(), labels.numpy(), strict=True):
                shown = stored.thumbnail(Image.fromarray(pixels.clip(0, 255).astype(np.uint8)))
                images.append((shown, params.task.caption(label, params.class_names)))
    return stored.Batch(phase.image_size if isinstance(phase.image_size, int) else sizes.text(phase.image_size), images)


def picture(encoded: bytes) -> str:
    try:
        return stored.thumbnail(reading.upright_rgb(reading.open_header(encoded), stored.PICTURE_SIDE))
    except reading.BadImageError:
        return ""


def of_each_class(split: Split, params: Params) -> dict[str, list[tuple[str, str]]]:
    """Pictures with their files' names, from the first records of a shuffled epoch."""
    found: dict[int, list[tuple[str, str]]] = {}
    most, done = min(_MOST_CLASSES, params.num_label_classes), 0
    for example in data_order.shuffled_examples(split, params.seed, _MOST_RECORDS):
        for index in example.classes or ():
            if (index in found or len(found) < most) and len(shown := found.setdefault(index, [])) < _OF_A_CLASS:
                shown.append((picture(example.encoded()), example.name))
                done += 1
        if done == most * _OF_A_CLASS:
            break
    return {params.class_names[index]: found[index] for index in sorted(found)}


class ExamplePictures:
    """Remembers the last ones asked for: the sample is the same at every evaluation, and most mistakes are."""

    def __init__(self, split: Split) -> None:
        self._split = split
        self._known: dict[int, tuple[str, str]] = {}

    def get(self, places: Collection[int]) -> dict[int, tuple[str, str]]:
        """Each example's picture and file name."""
        for place, example in self._split.examples_at(set(places) - self._known.keys()):
            self._known[place] = picture(example.encoded()), example.name
        self._known = {place: self._known.get(place, ("", "")) for place in places}
        return self._known


def heat_maps(split: Split, classes: Mapping[int, int], runner: Runner) -> dict[int, str]:
    """`classes` has the class to explain for each place."""
    images = {at: heat.canvas(example.encoded()) for at, example in split.examples_at(classes)}
    found = runner.heat_maps(list(images.values()), [classes[at] for at in images]) if images else []
    return dict(zip(images, map(stored.thumbnail, found), strict=True))
