"""Runs images from files or records through a runner, and evaluates an export that way."""

import itertools
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np

from resnet.common.base.errors import UserError
from resnet.common.estimator import evaluation
from resnet.datasets.tfrecords.records import Split
from resnet.evaluation import scoring
from resnet.inference import answers
from resnet.inference.answers import Answer, Runner
from resnet.pipeline import predict_input
from resnet.pipeline.predict_input import Item
from resnet.settings.params import Params

Batch = list[tuple[Item, Any]]


def batches(runner: Runner, items: Iterable[Item], size: int, params: Params) -> Iterator[Batch]:
    """Returns batches of items, each with its prepared image or the error that reading it raised."""
    return answers.batches(lambda item: runner.prepare(item.read()), items, size, params.num_parallel_calls)


def evaluate(runner: Runner, split: Split, params: Params) -> evaluation.Evaluated:
    """Returns the runner's results on the first num_eval_images of a split. An unreadable image is an error."""
    if not split.shards:
        raise UserError("An export cannot be evaluated on fake data.")
    task = runner.task

    def labels_and_logits(batch: Batch) -> tuple[np.ndarray, np.ndarray]:
        class_ids = []
        logits = []
        for item, answer in runner.answers(batch):
            problem = f"{item.name} of the {split.name} split cannot be evaluated"
            if not isinstance(answer, Answer):
                raise UserError(f"{problem}: {answer}.")
            if item.classes is None:
                raise UserError(f"{problem}: its label is not one of the model's.")
            class_ids.append(item.classes)
            logits.append(answer.logits)
        return task.labels(class_ids, params.num_label_classes), np.array(logits, np.float32)

    count = min(params.num_eval_images, split.count)
    items = itertools.islice(predict_input.record_items(split), count)
    return evaluation.evaluate(
        batches(runner, items, params.eval_batch_size, params),
        labels_and_logits,
        task.eval_metrics(),
        task.summarize_examples,
        count,
        scoring.keeps_outputs(params, count, task),
    )
