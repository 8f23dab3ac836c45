"""Eval and predict with an export in place of a model folder."""

import dataclasses
import itertools
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np

from resnet import image_files, predict_input
from resnet.common import console, parallel
from resnet.common.errors import UserError
from resnet.common.estimator import Evaluated
from resnet.common.stopwatch import Pace
from resnet.export_runners import Answer, Runner
from resnet.image_files import BadImageError
from resnet.job import Job
from resnet.predict_input import Item


def answers(
    runner: Runner, items: Iterable[Item], batch_size: int, workers: int, embeddings: bool, pace: Pace
) -> Iterator[tuple[Item, Answer | BadImageError]]:
    def prepare(item: Item) -> tuple[Item, Any]:
        try:
            data = image_files.read(item.name) if item.encoded is None else item.encoded
            return dataclasses.replace(item, encoded=None), runner.prepare(data)
        except BadImageError as error:
            return item, error

    prepared = parallel.ordered_map(prepare, items, workers)
    for batch in pace.watch(iter(lambda: list(itertools.islice(prepared, batch_size)), [])):
        good = [image for _, image in batch if not isinstance(image, BadImageError)]
        results = iter(runner.run(good, embeddings) if good else ())
        pace.count(len(good))
        yield from [(item, image if isinstance(image, BadImageError) else next(results)) for item, image in batch]


def evaluate(job: Job, runner: Runner) -> Evaluated:
    params, pace, rows = job.params, Pace(), []
    split = job.require_data().split(params.eval_split)
    if not split.shards:
        raise UserError("An export cannot be evaluated on fake data.")
    count = min(params.num_eval_images, split.count)
    items = itertools.islice(predict_input.record_items(split, job.label_map), count)
    with console.Progress("Evaluating", count, "images") as progress:
        for item, answer in answers(runner, items, params.eval_batch_size, params.num_parallel_calls, False, pace):
            if isinstance(answer, BadImageError) or item.class_id is None:
                cause = answer if isinstance(answer, BadImageError) else "its label is not one of the model's"
                raise UserError(f"{item.name} of the {split.name} split cannot be evaluated: {cause}.")
            ranked, shares = np.argsort(-answer.logits, kind="stable")[:5].tolist(), answer.probabilities
            loss = -np.log(max(shares[item.class_id], 1e-38))
            rows.append(
                (item.class_id == ranked[0], item.class_id in ranked, loss, item.class_id, ranked[0], shares.max())
            )
            progress.advance(1)
    table = np.array(rows, np.float64)
    means = dict(zip(("top_1_accuracy", "top_5_accuracy", "loss"), table[:, :3].mean(0).tolist(), strict=True))
    return Evaluated(means | {"num_examples": len(table)}, table[:, 3:], pace)
