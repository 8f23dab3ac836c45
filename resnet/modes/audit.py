"""--mode=audit: passes every labelled image through the start weights once, and writes what seems wrong."""

import itertools
from collections.abc import Sequence
from typing import Any

import numpy as np

from resnet.audit import copies, findings
from resnet.common.base import console, runtime
from resnet.common.base.errors import UserError, some
from resnet.common.estimator.engine import Engine
from resnet.datasets.convert import copies as identical
from resnet.datasets.discovery import DataSet
from resnet.datasets.tfrecords.records import Split
from resnet.evaluation import answering
from resnet.inference.answers import Answer
from resnet.pipeline import predict_input
from resnet.report import audit_page
from resnet.settings.params import Params
from resnet.trained.origin import Origin, estimator_for
from resnet.training.model_fn import Classifier

MOST_IMAGES, _MOST_FEATURES = 500_000, 1024


class _Narrowing:
    """A fixed random projection keeps the angles between wider features, and bounds the memory for them."""

    def __init__(self, width: int) -> None:
        self.width, random = min(width, _MOST_FEATURES), np.random.default_rng(0)
        self._matrix = random.standard_normal((width, self.width), np.float32) if width > self.width else None

    def __call__(self, features: np.ndarray) -> np.ndarray:
        return features if self._matrix is None else features @ self._matrix


def _seen(runner: answering.ModelRunner, splits: Sequence[Split], params: Params) -> tuple[findings.Images, list[int]]:
    """The images, and each one's place in its split."""
    count, rows, unread = sum(split.count for split in splits), list[tuple[Any, ...]](), []
    thumbnails, features, narrow = np.empty((count, copies.SIDE, copies.SIDE), np.uint8), np.empty((0, 0)), None
    with console.Progress("Looking at the images", count, "images") as progress:
        for split in splits:
            items, places = itertools.islice(predict_input.record_items(split), split.count), itertools.count()
            for batch in answering.batches(runner, items, params.eval_batch_size, params):
                for (item, crop), (_, answer), at in zip(batch, runner.answers(batch, True), places, strict=False):
                    if not isinstance(answer, Answer) or answer.embedding is None or item.classes is None:
                        unread.append(item.name)
                        continue
                    if narrow is None:
                        narrow = _Narrowing(len(answer.embedding))
                        features = np.empty((count, narrow.width), np.float32)
                    features[len(rows)], thumbnails[len(rows)] = narrow(answer.embedding), copies.thumbnail(crop)
                    digest, size = identical.digest(encoded := item.read()), len(encoded)
                    rows.append((item.name, split.name, tuple(sorted(item.classes)), digest, size, at))
                progress.advance(len(batch))
    if unread:
        console.warning(f"{len(unread):,} records have no image or label that can be read: {some(unread)}.")
    if len({row[3] for row in rows}) < 2:
        raise UserError("An audit needs two different images at least.")
    names, of_splits, classes, digests, sizes, found_at = zip(*rows, strict=True)
    arrays = features[: len(rows)], thumbnails[: len(rows)]
    return findings.Images(names, of_splits, classes, digests, sizes, *arrays), list(found_at)


def run(params: Params, data: DataSet, origin: Origin, engine: Engine) -> None:
    splits = [split for split in data.splits.values() if split.keys.label]
    if params.has_fake_data:
        raise UserError("Fake data has nothing to audit. Give your images as --data_dir.")
    if data.folds:
        raise UserError("An audit holds out each image by itself, and needs no folds. Drop --num_folds.")
    if (count := sum(split.count for split in splits)) > MOST_IMAGES:
        raise UserError(f"An audit compares every pair of images, so it takes {MOST_IMAGES:,} at most, not {count:,}.")
    for name in data.splits.keys() - {split.name for split in splits}:
        console.notice(f"The {name} split has no labels, so it is not audited.")
    with runtime.on_this_cpu():
        classifier = Classifier(params)
    runner = answering.ModelRunner(classifier, estimator_for(classifier, origin, engine, None))
    images, places = _seen(runner, splits, params)
    audit_page.write(params, data, images, places, findings.audit(images, params.task, params.num_label_classes))
