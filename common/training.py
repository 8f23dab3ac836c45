"""The outer loop of a training run: it calls the compiled loop for a few seconds at a time, then the hooks."""

import contextlib
import dataclasses
import math
import time
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from resnet.common import console, distribution
from resnet.common.checkpoints import Checkpoint
from resnet.common.errors import UserError
from resnet.common.specs import EstimatorSpec, Features, InputFn, Phase, RunConfig, distributed_input
from resnet.common.train_loop import LoopResult, TrainLoop
from resnet.common.weight_average import WeightAverage

_SECONDS_PER_LOOP = 2.0
_LEAST_DECAY_THAT_AVERAGES = 0.8
_LOSS_SCALE = "optimizer/loss_scale"


class DivergedError(UserError):
    """The loss or a weight is no longer finite."""

    def __init__(self, what: str, step: int) -> None:
        super().__init__(f"Training diverged: {what} is NaN or infinite at step {step}.")


@dataclasses.dataclass(frozen=True)
class Stretch:
    """One call of the compiled loop. `seconds` leaves out the hooks, and so evaluation and saving.

    The first call in each phase `compiles`, and makes one step.
    """

    steps: int
    seconds: float
    sums: LoopResult
    compiles: bool = False
    flops_per_step: float = 0.0


class Hook:
    """Called between stretches of training, in the order given. Every method is optional."""

    def begin(self, training: "Training") -> None:
        """Called once, with the weights restored."""

    def before_phase(self, training: "Training") -> None:
        """Called before the first step that this process makes in each phase."""

    def before_stretch(self, training: "Training", compiles: bool) -> None:
        """Called before `next_stop` is asked."""

    def next_stop(self, step: int) -> int | None:
        """The first step after `step` at which this hook must be called."""
        return None

    def after_stretch(self, training: "Training", stretch: Stretch) -> None:
        """Called with `training.step` already advanced."""

    def close(self) -> None:
        """Called once, however the run ends."""


class Training:
    """A run in progress. `state` is saved in each checkpoint, for hooks to keep what a resumed run needs."""

    def __init__(
        self, spec: EstimatorSpec, config: RunConfig, input_fn: InputFn, max_steps: int, start: Checkpoint | None
    ) -> None:
        self.spec, self.config, self.max_steps = spec, config, max_steps
        self._input_fn = input_fn
        self.step = start.step if start else 0
        self.state: dict[str, Any] = {"examples_seen": 0} | (start.state if start else {})
        self.average = WeightAverage(spec, config.strategy)
        self._enter_phase(None)
        if start is not None:
            self._restore_optimizer(start)
            self.average.restore(start.arrays)

    @property
    def finished(self) -> bool:
        return self.step >= self.max_steps

    def end_here(self) -> None:
        self.max_steps = self.step

    def _enter_phase(self, before: Phase | None) -> None:
        self.phase_index = max(index for index, phase in enumerate(self.spec.phases) if phase.first_step <= self.step)
        self._phase = self.spec.phases[self.phase_index]
        optimizer = self._loop.optimizer if before is not None and before.trained == self._phase.trained else None
        self._loop: TrainLoop = TrainLoop(self.spec, self._phase, self.config, optimizer, self.average)
        self._iterator: Iterator[Any] | None = None
        self._seconds_per_step = math.inf
        self._forward_only = tf.function(self._forward_on_replicas, autograph=False)

    def _forward_on_replicas(self, features: Features, labels: tf.Tensor) -> Any:
        return self.config.strategy.run(self._phase.forward, args=(features,))

    def _restore_optimizer(self, start: Checkpoint) -> None:
        optimizer = self._loop.optimizer
        if all(name in start.arrays for name in optimizer.state):
            for name, variable in optimizer.state.items():
                variable.assign(start.arrays[name])
            if optimizer.loss_scale is not None and _LOSS_SCALE in start.arrays:
                optimizer.loss_scale.assign(start.arrays[_LOSS_SCALE])
        elif self.step != self._phase.first_step and not self.finished:
            console.notice("The optimizer or the trained layers have changed, so the optimizer's state starts afresh.")

    def _batches(self) -> Iterator[Any]:
        size = self.config.train_batch_size // self.config.accumulation_steps
        position = {"examples_seen": self.state["examples_seen"], "phase": self.phase_index}
        # Declared endless, or the workers would ask each other on every step whether any has data left.
        endless = tf.data.experimental.assert_cardinality(tf.data.INFINITE_CARDINALITY)
        return iter(distributed_input(self.config, lambda host: self._input_fn(host).apply(endless), size, **position))

    def run(self, hooks: Sequence[Hook]) -> None:
        with contextlib.ExitStack() as stack:
            for hook in hooks:
                stack.callback(hook.close)
                hook.begin(self)
            while not self.finished:
                if any(phase.first_step == self.step for phase in self.spec.phases[self.phase_index + 1 :]):
                    self._enter_phase(self._phase)
                if self._iterator is None:
                    for hook in hooks:
                        hook.before_phase(self)
                    self._iterator = self._batches()
                for hook in hooks:
                    hook.before_stretch(self, math.isinf(self._seconds_per_step))
                stretch = self._advance(self._iterator, self._next_stop(hooks) - self.step)
                for hook in hooks:
                    hook.after_stretch(self, stretch)
        self._iterator = None

    def _next_stop(self, hooks: Sequence[Hook]) -> int:
        steps = min(self.config.iterations_per_loop, max(1, int(_SECONDS_PER_LOOP / self._seconds_per_step)))
        wishes = [*(hook.next_stop(self.step) for hook in hooks), *(phase.first_step for phase in self.spec.phases)]
        return min(self.max_steps, self.step + steps, *(stop for stop in wishes if stop and stop > self.step))

    def _advance(self, iterator: Iterator[Any], steps: int) -> Stretch:
        started, compiles = time.perf_counter(), math.isinf(self._seconds_per_step)
        sums = self._loop.run(iterator, self.step, steps)
        seconds = time.perf_counter() - started
        if not math.isfinite(sums.loss):
            raise DivergedError("the loss", self.step + min(sums.finite_steps + 1, steps))
        self._seconds_per_step = self.agree(seconds / steps)
        self.step += steps
        self.state["examples_seen"] += steps * self.config.train_batch_size
        return Stretch(steps, seconds, sums, compiles, self._loop.flops_per_step)

    def agree(self, value: float) -> float:
        """Returns the largest of the workers' values. Whatever depends on a clock or a signal goes through here."""
        return distribution.largest(self.config.strategy, value)

    def refresh_moving_averages(self, give_up: Callable[[], bool]) -> bool:
        """Measures them again with the present weights, which the averages of a short run lag far behind.

        Training never reads them, so when this is called changes no later step. Returns False if it gave up.
        """
        if not (self.config.refresh_batches and self._phase.moving_averages):
            return True
        if not self._measure_statistics(give_up):
            return False
        if not self.average.is_kept:
            return True
        with self.average.in_place():  # The averaged weights have statistics of their own.
            done = self._measure_statistics(give_up)
            self.average.take(self._phase.moving_averages)
        return done

    def _measure_statistics(self, give_up: Callable[[], bool]) -> bool:
        if give_up():
            return False
        decays = self._phase.moving_averages
        variables = {name: self.spec.variables[name] for name in decays}
        before = {name: variable.numpy() for name, variable in variables.items()}
        # With a fast decay only the last batch would count, so then each is read by itself.
        rounds = self.config.refresh_batches if min(decays.values()) < _LEAST_DECAY_THAT_AVERAGES else 1
        passes, means, batches = self.config.refresh_batches // rounds, dict.fromkeys(decays, 0.0), self._batches()
        for _ in range(rounds):
            for variable in variables.values():
                variable.assign(tf.zeros(variable.shape))
            for _ in range(passes):
                self._forward_only(*next(batches))
                if give_up():
                    for name, variable in variables.items():
                        variable.assign(before[name])
                    return False
            for name, variable in variables.items():  # Undoes the pull towards the zero they started from.
                means[name] += variable.numpy() / (1.0 - decays[name] ** passes) / rounds
        for name, variable in variables.items():
            variable.assign(means[name])
        return True

    def snapshot(self) -> Checkpoint:
        """Copies the run's state out of the devices. Weights that are not finite never become a checkpoint."""
        optimizer = self._loop.optimizer
        variables = {**self.spec.variables, **optimizer.state, **self.average.state}
        if optimizer.loss_scale is not None:
            variables[_LOSS_SCALE] = optimizer.loss_scale
        arrays = {name: np.asarray(variable.numpy()) for name, variable in variables.items()}
        for name, array in arrays.items():
            if not np.isfinite(array).all():
                raise DivergedError(name, self.step)
        return Checkpoint(self.step, arrays, dict(self.state), self.finished)
