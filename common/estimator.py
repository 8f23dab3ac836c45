"""Trains, evaluates and predicts with the model of a `model_fn`."""

import dataclasses
import functools
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, Generic, TypeVar

import numpy as np
import tensorflow as tf

from resnet.common import console
from resnet.common.checkpoints import Arrays, Checkpoint
from resnet.common.errors import UserError, some
from resnet.common.specs import EstimatorSpec, Features, Forward, InputFn, RunConfig, distributed_input, until_the_end
from resnet.common.stopwatch import Pace
from resnet.common.training import Hook, Training

P = TypeVar("P")
Tag = TypeVar("Tag")


@dataclasses.dataclass(frozen=True)
class Evaluated:
    """`metrics` has the mean of each, and `num_examples`. `examples` has the spec's description of each, in order."""

    metrics: dict[str, float]
    examples: np.ndarray
    pace: Pace


class Estimator(Generic[P]):
    """Holds one live copy of the model; `evaluate` and `predict` use its weights as they are."""

    def __init__(self, model_fn: Callable[[P], EstimatorSpec], model_dir: str, config: RunConfig, params: P) -> None:
        self._model_fn = model_fn
        self.model_dir, self.config, self.params = model_dir, config, params
        self._compiled: dict[Any, Any] = {}

    @functools.cached_property
    def spec(self) -> EstimatorSpec:
        with self.config.strategy.scope():
            return self._model_fn(self.params)

    def weights(self) -> Arrays:
        return {name: variable.numpy() for name, variable in self.spec.variables.items()}

    def load_weights(self, arrays: Arrays, skip: Sequence[str] = ()) -> None:
        """Sets every variable but those in `skip`."""
        wanted = {name: variable for name, variable in self.spec.variables.items() if name not in skip}
        unfit = [
            name for name, variable in wanted.items() if name not in arrays or arrays[name].shape != variable.shape
        ]
        if unfit:
            raise UserError(f"The weights do not fit the network; missing or of another shape: {some(unfit)}.")
        for name, variable in wanted.items():
            variable.assign(arrays[name])

    def train(
        self, input_fn: InputFn, max_steps: int, hooks: Sequence[Hook] = (), resume_from: Checkpoint | None = None
    ) -> Training:
        """Trains up to the absolute step `max_steps`. Hooks do all logging, saving and evaluating."""
        if resume_from is not None:
            self.load_weights(resume_from.arrays)
        training = Training(self.spec, self.config, input_fn, max_steps, resume_from)
        training.run(hooks)
        return training

    def _on_replicas(self, key: Any, function: Callable[..., Any], combine: Callable[[Any], Any]) -> Any:
        """Compiles `function` for all replicas, once."""
        if key not in self._compiled:
            if self.config.jit_compile:
                function = tf.function(function, jit_compile=True, autograph=False)

            def on_replicas(*batch: Any) -> Any:  # Not a lambda: TPUStrategy names a scope after it.
                return combine(self.config.strategy.run(function, args=batch))

            self._compiled[key] = tf.function(
                on_replicas, autograph=False, reduce_retracing=not self.config.static_shapes
            )
        return self._compiled[key]

    def eval_step(self, features: Features, labels: tf.Tensor, weights: tf.Tensor) -> tf.Tensor:
        """A row for each of one replica's examples: its weight, each metric, then its description."""
        outputs = self.spec.infer(features)
        rows = tf.stack([weights, *(metric(labels, outputs) for metric in self.spec.eval_metrics.values())], 1)
        return tf.concat([rows, self.spec.describe(labels, outputs)], 1) if self.spec.describe else rows

    def evaluate(
        self, input_fn: InputFn, expected: int | None = None, after_batch: Callable[[], None] = lambda: None
    ) -> Evaluated:
        names, found, pace = list(self.spec.eval_metrics), [], Pace()
        step = self._on_replicas("eval", self.eval_step, lambda rows: self.config.strategy.gather(rows, 0))
        with console.Progress("Evaluating", expected, "images") as progress:
            batches = distributed_input(self.config, input_fn, self.config.eval_batch_size)
            for batch in pace.watch(until_the_end(batches)):
                rows = step(*batch).numpy()
                found.append(rows[rows[:, 0] > 0, 1:])
                pace.count(len(found[-1]))
                progress.advance(len(found[-1]))
                after_batch()
        if not sum(map(len, found)):
            raise UserError("There was no example to evaluate.")
        rows = np.concatenate(found)
        means = rows[:, : len(names)].mean(0, np.float64).tolist()
        return Evaluated(
            dict(zip(names, means, strict=True)) | {"num_examples": len(rows)}, rows[:, len(names) :], pace
        )

    def predict(
        self, batches: Iterable[tuple[Mapping[str, Any], Tag]], forward: Forward | None = None
    ) -> Iterator[tuple[np.ndarray, Tag]]:
        """Yields the outputs for each batch of features, beside the tag that came with it."""
        strategy, forward = self.config.strategy, forward or self.spec.infer
        step = self._on_replicas(forward, forward, lambda outputs: strategy.gather(outputs, 0))
        replicas, size = strategy.num_replicas_in_sync, 0
        for features, tag in batches:
            count = len(next(iter(features.values())))
            size = max(-(-count // replicas), size if self.config.static_shapes else 0)
            rows = np.minimum(np.arange(size * replicas), count - 1).reshape(replicas, size)  # Pads with the last.

            def share(context: Any, features: Mapping[str, Any] = features, rows: np.ndarray = rows) -> Features:
                return {
                    key: tf.gather(value, rows[context.replica_id_in_sync_group]) for key, value in features.items()
                }

            yield step(strategy.experimental_distribute_values_from_function(share)).numpy()[:count], tag
