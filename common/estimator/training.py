"""The outer loop of a training run: it calls the compiled loop for a few seconds at a time, then the hooks."""

import contextlib
import dataclasses
import math
import time
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from resnet.common.base import console
from resnet.common.base.errors import UserError
from resnet.common.estimator.engine import Engine, LoopSums, Model
from resnet.common.estimator.specs import InputFn, RunConfig
from resnet.common.estimator.step import Step
from resnet.common.optim.optimizers import LOSS_SCALE
from resnet.common.storage.checkpoints import AVERAGE, Checkpoint

_SECONDS_PER_LOOP = 2.0
_LEAST_DECAY_THAT_AVERAGES = 0.8  # Under a lower one, batch norm's statistics are mostly those of the last batch.


class DivergedError(UserError):
    """The loss or a weight is no longer finite."""

    def __init__(self, what: str, step: int) -> None:
        super().__init__(f"Training diverged: {what} is NaN or infinite at step {step}.")
        self.step = step


@dataclasses.dataclass(frozen=True)
class LoopResult:
    """One call of the compiled loop. `seconds` leaves out the hooks, and so evaluation and saving.

    The first call in each phase `compiles`, and makes one step.
    """

    steps: int
    seconds: float
    sums: LoopSums
    compiles: bool = False
    flops_per_step: float = 0.0


def next_multiple(step: int, every: int) -> int:
    """Returns the first multiple of `every` after `step`."""
    return (step // every + 1) * every


class LoopHook:
    """Called between the compiled loops, in the order given. Every method is optional."""

    def begin(self, training: "Training") -> None:
        """Called once, with the weights restored."""

    def before_phase(self, training: "Training") -> None:
        """Called before the first step that this process makes in each phase."""

    def before_loop(self, training: "Training", compiles: bool) -> None:
        """Called before `next_stop` is asked."""

    def next_stop(self, step: int) -> int | None:
        """Returns the first step after `step` at which this hook must be called, or None if any will do."""
        return None

    def after_loop(self, training: "Training", loop: LoopResult) -> None:
        """Called with `training.step` already advanced."""

    def close(self) -> None:
        """Called once, however the run ends."""


class Training:
    """A run in progress. `state` is saved in each checkpoint, for hooks to keep what a resumed run needs."""

    def __init__(
        self,
        engine: Engine,
        model: Model,
        config: RunConfig,
        input_fn: InputFn,
        max_steps: int,
        resume_from: Checkpoint | None,
    ) -> None:
        self.engine = engine
        self.model = model
        self.spec = model.spec
        self.config = config
        self.max_steps = max_steps
        self._input_fn = input_fn
        self.step = 0
        self.state: dict[str, Any] = {"examples_seen": 0}
        if resume_from is not None:
            self.step = resume_from.step
            self.state.update(resume_from.state)
        self._enter_phase(before=None)
        average_names = [name for name in self._replica_step.state if name.startswith(AVERAGE)]
        self._averaged_variables = [name.removeprefix(AVERAGE) for name in average_names]
        self._copy_to_averages(self._averaged_variables)
        if resume_from is not None:
            self._restore(resume_from)

    @property
    def finished(self) -> bool:
        return self.step >= self.max_steps

    def end_here(self) -> None:
        """Makes the present step the run's last."""
        self.max_steps = self.step

    def _current_phase(self) -> int:
        """Returns the index of the last pass that has begun."""
        passes = self.spec.passes
        return max(index for index, training_pass in enumerate(passes) if training_pass.first_step <= self.step)

    def _enter_phase(self, before: Step | None) -> None:
        self.phase = self._current_phase()
        self._replica_step = self.model.enter(self.phase, before)
        self._iterator: Iterator[Any] | None = None
        self._seconds_per_step = math.inf  # Until the phase's first loop, which therefore makes one step.

    @property
    def _next_loop_compiles(self) -> bool:
        return math.isinf(self._seconds_per_step)

    def _restore(self, checkpoint: Checkpoint) -> None:
        """Restores the step's state. The optimizer's is restored whole or not at all."""
        restored_names = self._replica_step.state.keys() & checkpoint.arrays.keys()
        optimizer_names = self._replica_step.optimizer.state.keys()
        missing_names = optimizer_names - restored_names - {LOSS_SCALE}
        if missing_names:
            restored_names -= optimizer_names
            starts_a_phase = self.step == self._replica_step.training_pass.first_step
            if not starts_a_phase and not self.finished:
                console.notice("The optimizer or the trained layers have changed, so its state starts afresh.")
        self.model.write({name: checkpoint.arrays[name] for name in sorted(restored_names)})

    def _copy_to_averages(self, names: Iterable[str]) -> None:
        """Sets the EMA of each of these variables to its present value."""
        self.model.write({AVERAGE + name: array for name, array in self.model.read(names).items()})

    @contextlib.contextmanager
    def with_averaged_weights(self) -> Iterator[None]:
        """Puts the EMA of the weights into the model during the block, where the run keeps one."""
        names = self._averaged_variables
        weights = self.model.read(names)
        averages = self.model.read([AVERAGE + name for name in names])
        try:
            self.model.write({name: averages[AVERAGE + name] for name in names})
            yield
        finally:
            self.model.write(weights)

    def _batches(self) -> Iterator[Any]:
        """Returns the training input's micro-batches, from the run's present place in the data."""
        return self.model.batches(
            self._input_fn,
            batch_size=self.config.train_batch_size // self.config.accumulation_steps,
            endless=True,
            examples_seen=self.state["examples_seen"],
            phase=self.phase,
        )

    def run(self, hooks: Sequence[LoopHook]) -> None:
        """Trains until `max_steps`, calling the hooks around each loop."""
        with contextlib.ExitStack() as stack:
            for hook in hooks:
                stack.callback(hook.close)
                hook.begin(self)
            while not self.finished:
                if self._current_phase() != self.phase:
                    self._enter_phase(before=self._replica_step)
                if self._iterator is None:
                    for hook in hooks:
                        hook.before_phase(self)
                    self._iterator = self._batches()
                for hook in hooks:
                    hook.before_loop(self, self._next_loop_compiles)
                steps = self._next_stop(hooks) - self.step
                loop = self._run_loop(self._iterator, steps)
                for hook in hooks:
                    hook.after_loop(self, loop)
        self._iterator = None

    def _next_stop(self, hooks: Sequence[LoopHook]) -> int:
        """Returns the step at which the next loop ends: after a few seconds, or where a hook or a phase needs it."""
        steps_in_time = max(1, int(_SECONDS_PER_LOOP / self._seconds_per_step))
        steps = min(self.config.iterations_per_loop, steps_in_time)
        requested = [hook.next_stop(self.step) for hook in hooks]
        requested += [training_pass.first_step for training_pass in self.spec.passes]
        ahead = [stop for stop in requested if stop is not None and stop > self.step]
        return min(self.max_steps, self.step + steps, *ahead)

    def _run_loop(self, iterator: Iterator[Any], steps: int) -> LoopResult:
        """Makes the steps in one call of the compiled loop. Raises DivergedError if the loss is not finite."""
        compiles = self._next_loop_compiles
        started = time.perf_counter()
        sums = self.model.train(iterator, self.step, steps)
        seconds = time.perf_counter() - started
        if not math.isfinite(sums.loss):
            raise DivergedError("the loss", self.step + min(sums.finite_steps + 1, steps))
        self._seconds_per_step = self.agree(seconds / steps)
        self.step += steps
        self.state["examples_seen"] += steps * self.config.train_batch_size
        return LoopResult(steps, seconds, sums, compiles=compiles, flops_per_step=self._replica_step.flops)

    def agree(self, value: float) -> float:
        """Returns the largest of the workers' values. Whatever depends on a clock or a signal goes through here."""
        return self.engine.largest(value)

    def refresh_statistics(self, give_up: Callable[[], bool]) -> bool:
        """Measures batch norm's statistics again with the present weights, which those of a short run lag far behind.

        Training never reads them, so when this is called changes no later step. Returns False if it gave up.
        """
        decays = self._replica_step.training_pass.statistics
        if not (self.config.refresh_batches and decays):
            return True
        if not self._measure_statistics(decays, give_up):
            return False
        if not self._averaged_variables:
            return True
        with self.with_averaged_weights():  # They have statistics of their own.
            measured = self._measure_statistics(decays, give_up)
            self._copy_to_averages(decays)
        return measured

    def _measure_statistics(self, decays: Mapping[str, float], give_up: Callable[[], bool]) -> bool:
        """Sets the statistics to those of `refresh_batches` batches. If it gives up, they stay, and it returns False.

        `decays` has the decay of each statistic's moving average, by the variable's name.
        """
        if give_up():
            return False
        previous = self.model.read(decays)
        # With a fast decay only the last batch would count, so then each is read by itself.
        rounds = self.config.refresh_batches if min(decays.values()) < _LEAST_DECAY_THAT_AVERAGES else 1
        batches_per_round = self.config.refresh_batches // rounds
        zeros = {name: np.zeros_like(array) for name, array in previous.items()}
        means = dict(zeros)
        batches = self._batches()
        for _ in range(rounds):
            self.model.write(zeros)
            for _ in range(batches_per_round):
                self.model.update_statistics(next(batches))
                if give_up():
                    self.model.write(previous)
                    return False
            for name, moving_average in self.model.read(decays).items():
                # Undoes the pull towards the zero that it started from.
                debiased = moving_average / (1.0 - decays[name] ** batches_per_round)
                means[name] = means[name] + debiased / rounds
        self.model.write(means)
        return True

    def snapshot(self) -> Checkpoint:
        """Returns a copy of the run's state. Raises DivergedError in place of a checkpoint that is not finite."""
        arrays = self.model.read([*self.spec.variables, *self._replica_step.state])
        for name, array in arrays.items():
            if not np.isfinite(array).all():
                raise DivergedError(name, self.step)
        return Checkpoint(self.step, arrays, dict(self.state), final=self.finished)
