"""Answers for encoded images, from a model on its devices; and the evaluation of an export."""

import itertools
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import numpy as np
import tensorflow as tf
from PIL import Image

from resnet.common.base import runtime
from resnet.common.base.errors import UserError
from resnet.common.estimator import evaluation
from resnet.common.estimator.executor import Executor
from resnet.datasets.tfrecords.records import Split
from resnet.evaluation import scoring
from resnet.images import cropping, reading
from resnet.inference import answers
from resnet.inference.answers import Answer, Runner
from resnet.pipeline import predict_input, preprocessing
from resnet.pipeline.features import ASKED, IMAGES
from resnet.pipeline.predict_input import Item
from resnet.settings.params import Params
from resnet.training import losses
from resnet.training.model_fn import Classifier

_GRADIENTS_TAKE_MORE = 4


class ModelRunner(Runner):
    """Prepares images as the export does, and through Pillow those that TensorFlow cannot decode."""

    def __init__(self, classifier: Classifier, estimator: Executor) -> None:
        self._classifier, self._estimator = classifier, estimator
        self._familiarity = classifier.params.learnt.familiarity
        self.preprocessing, self.rejects = preprocessing.described(classifier.params), self._familiarity is not None
        self._crop = tf.function(
            lambda encoded: preprocessing.for_serving(encoded, classifier.params),
            [tf.TensorSpec([], tf.string)],
            autograph=False,
        )

    def prepare(self, image: bytes | Image.Image) -> np.ndarray:
        image = image if isinstance(image, bytes) else reading.as_bmp(image)
        opened = reading.open_header(image)
        if opened.has_transparency_data and opened.format != "PNG":  # The graph knows only the usual kinds.
            image, opened = (plain := reading.as_bmp(opened)), reading.open_header(plain)
        with runtime.on_this_cpu():
            try:
                return np.asarray(self._crop(tf.constant(image)))
            except tf.errors.OpError:
                return np.asarray(self._crop(tf.constant(reading.as_bmp(opened))))

    def run(self, prepared: Sequence[np.ndarray], embeddings: bool = False) -> list[Answer]:
        forward, classes = self._classifier.with_embeddings, self._classifier.params.num_label_classes
        rows = self._estimator.predict({IMAGES: np.stack(prepared)}, forward if embeddings or self.rejects else None)
        (logits, features), own = np.split(rows, [classes], 1), self._familiarity
        scores, least = (own.of(features), own.threshold) if own else (None, None)
        return answers.of_batch(self._classifier.params.task, logits, features if embeddings else None, scores, least)

    def evidence(self, images: Sequence[Image.Image], classes: Sequence[int]) -> Sequence[np.ndarray]:
        grids, size = [], max(self._classifier.params.eval_batch_size // _GRADIENTS_TAKE_MORE, 2)
        crops = np.stack([cropping.fitted(image, self.preprocessing) for image in images])
        for first in range(0, len(crops), size):
            rows = np.arange(first, min(first + size, len(crops)))
            padded = np.resize(rows, max(len(rows), 2))  # oneDNN is slow at batch 1.
            features = {IMAGES: crops[padded], ASKED: np.array(classes, np.int32)[padded]}
            grids += list(self._estimator.predict(features, self._classifier.evidence)[: len(rows)])
        return grids


def on_one_host(classifier: Classifier, estimator: Executor) -> ModelRunner | None:
    """None where the other hosts would have to join in each call."""
    return ModelRunner(classifier, estimator) if estimator.engine.devices.is_one_process else None


def batches(runner: Runner, items: Iterable[Item], size: int, params: Params) -> Iterator[list[tuple[Item, Any]]]:
    return answers.batches(lambda item: runner.prepare(item.read()), items, size, params.num_parallel_calls)


def evaluate(runner: Runner, split: Split, params: Params) -> evaluation.Evaluated:
    if not split.shards:
        raise UserError("An export cannot be evaluated on fake data.")

    def labels_and_logits(batch: list[tuple[Item, Any]]) -> tuple[np.ndarray, np.ndarray]:
        logits = []
        for item, answer in runner.answers(batch):
            if not isinstance(answer, Answer) or item.classes is None:
                cause = "its label is not one of the model's" if isinstance(answer, Answer) else answer
                raise UserError(f"{item.name} of the {split.name} split cannot be evaluated: {cause}.")
            logits.append(answer.logits)
        labels = params.task.labels([item.classes or () for item, _ in batch], params.num_label_classes)
        return labels, np.array(logits, np.float32)

    count = min(params.num_eval_images, split.count)
    found = batches(runner, itertools.islice(predict_input.record_items(split), count), params.eval_batch_size, params)
    keeps = scoring.keeps_outputs(params, count)
    return evaluation.evaluate(found, labels_and_logits, losses.eval_metrics(params), losses.answer, count, keeps)
