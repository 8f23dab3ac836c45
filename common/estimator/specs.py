"""What an Executor is told: the model, the batches, and what its input functions must deliver."""

import dataclasses
import math
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from resnet.common.base import runtime
from resnet.common.optim.rules import Rule

Features = Mapping[str, tf.Tensor]
Forward = Callable[[Features], tf.Tensor]
PerExample = Callable[[tf.Tensor, tf.Tensor], tf.Tensor]  # (labels, outputs) to one value per example.
WholeSetMetric = Callable[[np.ndarray, np.ndarray], float]  # From all labels and all probabilities.


@dataclasses.dataclass(frozen=True)
class TrainingPass:
    """What one phase of a run trains. Other trained variables than in the phase before mean a fresh optimizer."""

    first_step: int
    forward: Forward
    trained: Sequence[str]
    statistics: Mapping[str, float] = dataclasses.field(default_factory=dict)  # Updated by forward; their decay.


@dataclasses.dataclass(frozen=True)
class EstimatorSpec:
    """What a `model_fn` returns. Variables are named everywhere by their keys in `variables`."""

    variables: Mapping[str, tf.Variable]
    infer: Forward
    passes: Sequence[TrainingPass]
    loss: PerExample
    train_metric: PerExample
    eval_metrics: Mapping[str, PerExample]
    rule: Rule
    decayed: Collection[str]
    learning_rate: Callable[[tf.Tensor], tf.Tensor]
    train_metric_name: str = "train_accuracy"
    rate_factors: Mapping[str, float] = dataclasses.field(default_factory=dict)
    clip_norm: float = 0.0
    average_decay: float = 0.0  # Above 0, the run keeps an EMA of what it trains.
    constraints: Mapping[str, Callable[[tf.Tensor], tf.Tensor]] = dataclasses.field(default_factory=dict)
    unsaved: Mapping[str, tf.Variable] = dataclasses.field(default_factory=dict)  # Set by hooks, read by the step.
    describe: PerExample | None = None  # A row of numbers for each evaluated example, for the report.
    whole_set_metrics: Mapping[str, WholeSetMetric] = dataclasses.field(default_factory=dict)
    # From a training batch's features, labels, outputs and losses to the labels and losses that count.
    distillation_loss: Callable[[Features, tf.Tensor, tf.Tensor, tf.Tensor], Sequence[tf.Tensor]] | None = None

    def rate_at(self, step: int) -> float:
        """Returns the learning rate of a step, computed on this host."""
        with runtime.on_this_cpu():
            return float(self.learning_rate(tf.constant(step, tf.int64)))


@dataclasses.dataclass(frozen=True)
class RunConfig:
    """How the work is laid on the devices. Batch sizes are global."""

    train_batch_size: int
    eval_batch_size: int
    iterations_per_loop: int = 1000
    accumulation_steps: int = 1  # The micro-batches of each step.
    refresh_batches: int = 0  # Over which batch norm's statistics are measured again before a save.
    scales_loss: bool = False  # Dynamic loss scaling, for float16.
    jit_compile: bool = False
    static_shapes: bool = False


@dataclasses.dataclass(frozen=True)
class InputContext:
    """One host's share of the input. `batch_size` is per replica; training input starts after `examples_seen`."""

    batch_size: int
    replicas: int = 1
    host: int = 0
    hosts: int = 1
    examples_seen: int = 0
    phase: int = 0
    static_shapes: bool = False

    @property
    def host_batch_size(self) -> int:
        return self.batch_size * self.replicas // self.hosts


# Training input is an endless (features, labels). Evaluation input is (features, labels, weights), 0 for padding.
InputFn = Callable[[InputContext], tf.data.Dataset]


def without_autotuning(dataset: tf.data.Dataset) -> tf.data.Dataset:
    """Returns the dataset with tf.data's autotuner off, as any long-lived iterator needs.

    Releasing an iterator waits for the autotuner's thread, which sleeps for up to a minute.
    """
    options = tf.data.Options()
    options.autotune.enabled = False
    return dataset.with_options(options)


def elements_of(dataset: Any) -> Iterator[Any]:
    """Yields the elements of a dataset or a distributed iterator.

    Use it in place of a for loop: beside a remote worker, TensorFlow prints the end of each dataset as an error.
    """
    if isinstance(dataset, tf.data.Dataset):
        dataset = without_autotuning(dataset)
    iterator = iter(dataset)
    while True:
        element = iterator.get_next_as_optional()
        if not element.has_value():
            return
        yield element.get_value()


def host_input(
    input_fn: InputFn,
    config: RunConfig,
    batch_size: int,
    *,
    replicas: int,
    host: int = 0,
    hosts: int = 1,
    examples_seen: int = 0,
    phase: int = 0,
) -> tf.data.Dataset:
    """Returns one host's part of global batches of `batch_size`, as a batch for each of its replicas in turn."""
    context = InputContext(
        batch_size=math.ceil(batch_size / replicas),
        replicas=replicas,
        host=host,
        hosts=hosts,
        examples_seen=examples_seen,
        phase=phase,
        static_shapes=config.static_shapes or replicas > 1,
    )
    # AutoGraph would take time to convert every mapped function, and none needs it.
    without_autograph = tf.autograph.experimental.do_not_convert(input_fn)
    return without_autotuning(without_autograph(context))
