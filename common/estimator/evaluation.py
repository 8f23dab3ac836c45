"""The one evaluator. It takes anything that maps a batch to outputs: a model on its devices, or an export."""

import dataclasses
from collections.abc import Callable, Iterable, Mapping
from typing import TypeVar

import numpy as np
import tensorflow as tf

from resnet.common.base import console, runtime
from resnet.common.base.errors import UserError
from resnet.common.base.stopwatch import Pace
from resnet.common.estimator.specs import PerExample

Batch = TypeVar("Batch")


@dataclasses.dataclass(frozen=True)
class Evaluated:
    """The result of an evaluation. Its arrays have a row for each example, in order."""

    metrics: dict[str, float]  # The mean of each, and `num_examples`.
    examples: np.ndarray  # What `describe` gave.
    pace: Pace
    labels: np.ndarray
    outputs: np.ndarray | None  # Only where they were asked for.


def _per_example(name: str, metric: PerExample, labels: tf.Tensor, outputs: tf.Tensor) -> np.ndarray:
    """Returns the metric's value for each example. Raises UserError if it gives another shape."""
    values = np.asarray(metric(labels, outputs))
    count = len(labels)
    if values.shape not in ((count,), (count, 1)):
        given = f"the shape {values.shape}" if values.ndim else "a single number"
        raise UserError(
            f"The metric {name} must give one value for each example, but for {count} it gave {given}. "
            "Leave out its mean, or put a function of all labels and probabilities in the spec's whole_set_metrics."
        )
    return values.ravel()


def evaluate(
    batches: Iterable[Batch],
    answer: Callable[[Batch], tuple[np.ndarray, np.ndarray]],
    metrics: Mapping[str, PerExample],
    describe: PerExample | None = None,
    expected: int | None = None,
    keeps_outputs: bool = False,
) -> Evaluated:
    """Returns the metrics over all batches, computed on this host. Raises UserError if there is no example.

    `answer` gives a batch's labels and outputs. `expected` is the number of examples, for the progress bar.
    """
    metric_tables = []  # For each batch: a row for each example, and a column for each metric.
    descriptions = []
    all_labels = []
    all_outputs = []
    pace = Pace()
    with console.Progress("Evaluating", expected, "images") as progress:
        for batch in pace.watch(batches):
            labels, outputs = answer(batch)
            with runtime.on_this_cpu():
                label_tensor = tf.constant(labels)
                output_tensor = tf.constant(outputs)
                columns = [_per_example(name, metric, label_tensor, output_tensor) for name, metric in metrics.items()]
                metric_tables.append(np.stack(columns, axis=1))
                if describe:
                    descriptions.append(np.asarray(describe(label_tensor, output_tensor)))
                else:
                    descriptions.append(np.empty((len(labels), 0)))
            all_labels.append(labels)
            if keeps_outputs:
                all_outputs.append(outputs)
            pace.count(len(labels))
            progress.advance(len(labels))
    count = sum(len(table) for table in metric_tables)
    if not count:
        raise UserError("There was no example to evaluate.")
    means = np.concatenate(metric_tables).mean(axis=0, dtype=np.float64)
    means_by_name = dict(zip(metrics, means.tolist(), strict=True))
    return Evaluated(
        metrics=means_by_name | {"num_examples": count},
        examples=np.concatenate(descriptions),
        pace=pace,
        labels=np.concatenate(all_labels),
        outputs=np.concatenate(all_outputs) if keeps_outputs else None,
    )
