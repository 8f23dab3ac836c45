"""Trains, evaluates and predicts with the model of a `model_fn`."""

import math
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any

import numpy as np

from resnet.common.base.errors import UserError, short_list
from resnet.common.estimator import evaluation
from resnet.common.estimator.engine import Engine
from resnet.common.estimator.specs import EstimatorSpec, Forward, InputFn, RunConfig
from resnet.common.estimator.training import LoopHook, Training
from resnet.common.storage.checkpoints import Arrays, Checkpoint


class Executor:
    """Holds one live copy of the model; `evaluate` and `predict` use its weights as they are."""

    def __init__(self, model_fn: Callable[[], EstimatorSpec], config: RunConfig, engine: Engine) -> None:
        self.config = config
        self.engine = engine
        self.model = engine.build(model_fn, config)
        self.spec = self.model.spec
        self._largest_replica_batch = 0  # The most examples that a replica has predicted at once.

    def load_weights(self, arrays: Arrays, skip: Collection[str] = ()) -> None:
        """Sets every variable but those in `skip`. Raises UserError if an array is missing or of another shape."""
        shapes = {name: variable.shape for name, variable in self.spec.variables.items() if name not in skip}
        unfit = [name for name, shape in shapes.items() if name not in arrays or arrays[name].shape != shape]
        if unfit:
            raise UserError(f"The weights do not fit the network; missing or of another shape: {short_list(unfit)}.")
        self.model.write({name: arrays[name] for name in shapes})

    def train(
        self, input_fn: InputFn, max_steps: int, hooks: Sequence[LoopHook] = (), resume_from: Checkpoint | None = None
    ) -> Training:
        """Trains up to the absolute step `max_steps`, and returns the finished run. Hooks log, save and evaluate."""
        if resume_from is not None:
            self.load_weights(resume_from.arrays)
        training = Training(self.engine, self.model, self.config, input_fn, max_steps, resume_from)
        training.run(hooks)
        return training

    def evaluate(
        self,
        input_fn: InputFn,
        expected: int | None = None,
        after_batch: Callable[[], None] = lambda: None,
        keeps_outputs: bool = False,
    ) -> evaluation.Evaluated:
        """Returns the spec's metrics over one pass of `input_fn`, which is `expected` to hold so many examples."""

        def answer(batch: Any) -> tuple[np.ndarray, np.ndarray]:
            outputs, labels, weights = self.model.infer(batch)
            after_batch()
            is_real = weights > 0  # The rest pads the batch.
            return labels[is_real], outputs[is_real]

        batches = self.model.batches(input_fn, self.config.eval_batch_size, endless=False)
        return evaluation.evaluate(
            batches,
            answer,
            metrics=self.spec.eval_metrics,
            describe=self.spec.describe,
            expected=expected,
            keeps_outputs=keeps_outputs,
        )

    def predict(self, features: Mapping[str, Any], forward: Forward | None = None) -> np.ndarray:
        """Returns the outputs for one batch. It is padded with its last example, to a shape that the devices know."""
        arrays = {key: np.asarray(value) for key, value in features.items()}
        count = len(next(iter(arrays.values())))
        replicas = self.engine.devices.replicas
        replica_batch = math.ceil(count / replicas)
        if self.config.static_shapes:  # A smaller batch would be compiled anew.
            replica_batch = max(replica_batch, self._largest_replica_batch)
            self._largest_replica_batch = replica_batch
        padded_rows = np.minimum(np.arange(replica_batch * replicas), count - 1)
        replica_features = []
        for rows in padded_rows.reshape(replicas, -1):
            replica_features.append({key: array[rows] for key, array in arrays.items()})
        outputs = self.model.predict(replica_features, forward or self.spec.infer)
        return outputs[:count]
