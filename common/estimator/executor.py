"""Trains, evaluates and predicts with the model of a `model_fn`."""

from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any

import numpy as np

from resnet.common.base.errors import UserError, some
from resnet.common.estimator import evaluation
from resnet.common.estimator.engine import Engine
from resnet.common.estimator.specs import EstimatorSpec, Forward, InputFn, RunConfig
from resnet.common.estimator.training import LoopHook, Training
from resnet.common.storage.checkpoints import Arrays, Checkpoint


class Executor:
    """Holds one live copy of the model; `evaluate` and `predict` use its weights as they are."""

    def __init__(self, model_fn: Callable[[], EstimatorSpec], config: RunConfig, engine: Engine) -> None:
        self.config, self.engine, self.model = config, engine, engine.build(model_fn, config)
        self.spec = self.model.spec
        self._share = 0  # The most examples that a replica has predicted at once.

    def load_weights(self, arrays: Arrays, skip: Collection[str] = ()) -> None:
        """Sets every variable but those in `skip`."""
        wanted = {name: variable.shape for name, variable in self.spec.variables.items() if name not in skip}
        if unfit := [name for name, shape in wanted.items() if name not in arrays or arrays[name].shape != shape]:
            raise UserError(f"The weights do not fit the network; missing or of another shape: {some(unfit)}.")
        self.model.write({name: arrays[name] for name in wanted})

    def train(
        self, input_fn: InputFn, max_steps: int, hooks: Sequence[LoopHook] = (), resume_from: Checkpoint | None = None
    ) -> Training:
        """Trains up to the absolute step `max_steps`. Hooks do all logging, saving and evaluating."""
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
        def answer(batch: Any) -> tuple[np.ndarray, np.ndarray]:
            outputs, labels, weights = self.model.infer(batch)
            after_batch()
            return labels[weights > 0], outputs[weights > 0]

        batches = self.model.batches(input_fn, self.config.eval_batch_size, endless=False)
        return evaluation.evaluate(batches, answer, self.spec.eval_metrics, self.spec.describe, expected, keeps_outputs)

    def predict(self, features: Mapping[str, Any], forward: Forward | None = None) -> np.ndarray:
        """The outputs for one batch. It is padded with its last example, to a shape that the devices know."""
        count, replicas = len(next(iter(features.values()))), self.engine.devices.replicas
        self._share = max(-(-count // replicas), self._share if self.config.static_shapes else 0)
        rows = np.minimum(np.arange(self._share * replicas), count - 1).reshape(replicas, -1)
        shares = [{key: np.asarray(value)[own] for key, value in features.items()} for own in rows]
        return self.model.predict(shares, forward or self.spec.infer)[:count]
