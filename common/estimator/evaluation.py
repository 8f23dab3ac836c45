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
    """`metrics` has the mean of each, and `num_examples`. `examples` has the description of each, in order."""

    metrics: dict[str, float]
    examples: np.ndarray
    pace: Pace
    labels: np.ndarray
    outputs: np.ndarray | None  # Only where they were asked for.


def _per_example(name: str, metric: PerExample, labels: tf.Tensor, outputs: tf.Tensor) -> np.ndarray:
    if (values := np.asarray(metric(labels, outputs))).shape not in ((len(labels),), (len(labels), 1)):
        raise UserError(
            f"The metric {name} must give one value for each example, but for {len(labels)} it gave "
            f"{f'the shape {values.shape}' if values.ndim else 'a single number'}. Leave out its mean, or put a "
            "function of all labels and probabilities in the spec's whole_set_metrics."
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
    """`answer` gives a batch's labels and outputs. The metrics are computed on this host."""
    values, described, all_labels, all_outputs, pace = [], [], [], [], Pace()
    with console.Progress("Evaluating", expected, "images") as progress:
        for batch in pace.watch(batches):
            labels, outputs = answer(batch)
            with runtime.on_this_cpu():
                pair = tf.constant(labels), tf.constant(outputs)
                values.append(np.stack([_per_example(name, metric, *pair) for name, metric in metrics.items()], 1))
                described.append(np.asarray(describe(*pair)) if describe else np.empty((len(labels), 0)))
            all_labels.append(labels)
            all_outputs += [outputs] * keeps_outputs
            pace.count(len(labels))
            progress.advance(len(labels))
    if not (count := sum(map(len, values))):
        raise UserError("There was no example to evaluate.")
    means = dict(zip(metrics, np.concatenate(values).mean(0, np.float64).tolist(), strict=True))
    kept = np.concatenate(all_labels), np.concatenate(all_outputs) if keeps_outputs else None
    return Evaluated(means | {"num_examples": count}, np.concatenate(described), pace, *kept)
