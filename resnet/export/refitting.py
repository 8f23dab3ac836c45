"""Fits the operating points again for a file whose rounding moves the probabilities.

Each held-out answer is moved, in log-odds, by what the rounding does to that image. For validation images that gives
the file's own answers. Out-of-fold answers came from other weights, and so take on only the file's error.
"""

import dataclasses
import itertools
from collections.abc import Sequence

import numpy as np

from resnet.common.base import console
from resnet.common.base.errors import UserError
from resnet.datasets.tfrecords.records import Split
from resnet.inference import answers
from resnet.inference.answers import Answer, Runner
from resnet.tasks import classification, operating_point
from resnet.tasks.operating_point import OperatingPoint, Target
from resnet.trained.model import TrainedModel

MOST_IMAGES = 500  # Those nearest to a threshold are run. The others move by the median.
_BATCH_SIZE = 16
_TINY = 1e-12


def _log_odds(probabilities: np.ndarray) -> np.ndarray:
    probabilities = probabilities.astype(float)
    return np.asarray(np.log(np.maximum(probabilities, _TINY)) - np.log(np.maximum(1 - probabilities, _TINY)))


class Refitting:
    """`split` has the images of `model.held_out`, and `exact` runs the model unrounded."""

    def __init__(self, model: TrainedModel, split: Split, exact: Runner) -> None:
        assert model.held_out is not None, "it has operating points"
        self._model = model
        self._split = split
        self._labels = model.held_out.labels
        self._class_ids = [point.class_id for point in model.operating_points]
        self._held_out = _log_odds(model.held_out.probabilities[:, self._class_ids])
        thresholds = _log_odds(np.array([point.threshold for point in model.operating_points]))
        distances = np.abs(self._held_out - thresholds).min(1)
        self._rows = np.sort(np.argsort(distances, kind="stable")[:MOST_IMAGES])
        is_out_of_fold = model.held_out.split == "train"
        self._exact = self._answers_of(exact) if is_out_of_fold else self._held_out[self._rows]

    def _answers_of(self, runner: Runner) -> np.ndarray:
        """Returns the log-odds of the points' classes, for each of the rows."""
        images = (example.encoded() for _, example in self._split.examples_at(self._rows.tolist()))
        batches = answers.batches(runner.prepare, images, _BATCH_SIZE, self._model.params.num_parallel_calls)
        probabilities = []
        for _, answer in itertools.chain.from_iterable(map(runner.answers, batches)):
            if not isinstance(answer, Answer):
                raise UserError(f"An image of the {self._split.name} split cannot be run through the export: {answer}.")
            probabilities.append(answer.probabilities[self._class_ids])
        return _log_odds(np.array(probabilities))

    def model_for(self, name: str, runner: Runner) -> TrainedModel:
        """Returns the model with the points that suit the file which `runner` runs. `name` is its format's."""
        shifts = self._answers_of(runner) - self._exact
        moved = self._held_out + np.median(shifts, axis=0)
        moved[self._rows] = self._held_out[self._rows] + shifts
        task = classification.required(self._model.task)
        points = []
        for point, log_odds in zip(self._model.operating_points, moved.T, strict=True):
            target = Target(point.class_id, point.metric, point.target)
            scores = np.exp(-np.logaddexp(0, -log_odds))
            points.append(operating_point.fit(target, task.has_class(self._labels, point.class_id), scores))
        self._announce(name, points)
        return dataclasses.replace(self._model, operating_points=tuple(points))

    def _announce(self, name: str, points: Sequence[OperatingPoint]) -> None:
        for before, point in zip(self._model.operating_points, points, strict=True):
            class_name = self._model.params.class_names[point.class_id]
            text = f"{class_name} from {point.threshold:.4g} as {name}, where the model has {before.threshold:.4g}"
            console.titled([("Threshold", text)])
            if point.is_loose and not before.is_loose:
                console.warning(f"As {name}, the model assures a {point.metric} of only {point.assured:.1%}.")
