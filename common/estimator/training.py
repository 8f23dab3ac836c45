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
from resnet.common.estimator.engine import Engine, Model, Sums
from resnet.common.estimator.specs import InputFn, RunConfig
from resnet.common.estimator.step import Step
from resnet.common.optim.optimizers import LOSS_SCALE
from resnet.common.storage.checkpoints import AVERAGE, Checkpoint

_SECONDS_PER_LOOP = 2.0
_LEAST_DECAY_THAT_AVERAGES = 0.8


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
    sums: Sums
    compiles: bool = False
    flops_per_step: float = 0.0


def next_multiple(step: int, every: int) -> int:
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
        """The first step after `step` at which this hook must be called."""
        return None

    def after_loop(self, training: "Training", loop: LoopResult) -> None:
        """Called with `training.step` already advanced."""

    def close(self) -> None:
        """Called once, however the run ends."""


class Training:
    """A run in progress. `state` is saved in each checkpoint, for hooks to keep what a resumed run needs."""

    def __init__(
        self, engine: Engine, model: Model, config: RunConfig, input_fn: InputFn, last: int, start: Checkpoint | None
    ) -> None:
        self.engine, self.model, self.spec, self.config, self.max_steps = engine, model, model.spec, config, last
        self._input_fn = input_fn
        self.step = start.step if start else 0
        self.state: dict[str, Any] = {"examples_seen": 0} | (start.state if start else {})
        self._enter_phase(None)
        self._averaged = [name.removeprefix(AVERAGE) for name in self._step.state if name.startswith(AVERAGE)]
        self._start_averages(self._averaged)
        if start is not None:
            self._restore(start)

    @property
    def finished(self) -> bool:
        return self.step >= self.max_steps

    def end_here(self) -> None:
        self.max_steps = self.step

    def _enter_phase(self, before: Step | None) -> None:
        self.phase = max(index for index, one in enumerate(self.spec.passes) if one.first_step <= self.step)
        self._step = self.model.enter(self.phase, before)
        self._iterator: Iterator[Any] | None = None
        self._seconds_per_step = math.inf

    def _restore(self, start: Checkpoint) -> None:
        found, optimizer = self._step.state.keys() & start.arrays.keys(), self._step.optimizer.state.keys()
        if optimizer - found - {LOSS_SCALE}:
            found -= optimizer
            if self.step != self._step.training_pass.first_step and not self.finished:
                console.notice("The optimizer or the trained layers have changed, so its state starts afresh.")
        self.model.write({name: start.arrays[name] for name in sorted(found)})

    def _start_averages(self, names: Iterable[str]) -> None:
        self.model.write({AVERAGE + name: array for name, array in self.model.read(names).items()})

    @contextlib.contextmanager
    def with_averaged_weights(self) -> Iterator[None]:
        """Puts the moving average of the weights into the model for a while, where the run keeps one."""
        own, averages = self.model.read(self._averaged), self.model.read(AVERAGE + name for name in self._averaged)
        try:
            self.model.write(dict(zip(own, averages.values(), strict=True)))
            yield
        finally:
            self.model.write(own)

    def _batches(self) -> Iterator[Any]:
        size, seen = self.config.train_batch_size // self.config.accumulation_steps, self.state["examples_seen"]
        return self.model.batches(self._input_fn, size, endless=True, examples_seen=seen, phase=self.phase)

    def run(self, hooks: Sequence[LoopHook]) -> None:
        with contextlib.ExitStack() as stack:
            for hook in hooks:
                stack.callback(hook.close)
                hook.begin(self)
            while not self.finished:
                if any(one.first_step == self.step for one in self.spec.passes[self.phase + 1 :]):
                    self._enter_phase(self._step)
                if self._iterator is None:
                    for hook in hooks:
                        hook.before_phase(self)
                    self._iterator = self._batches()
                for hook in hooks:
                    hook.before_loop(self, math.isinf(self._seconds_per_step))
                loop = self._advance(self._iterator, self._next_stop(hooks) - self.step)
                for hook in hooks:
                    hook.after_loop(self, loop)
        self._iterator = None

    def _next_stop(self, hooks: Sequence[LoopHook]) -> int:
        steps = min(self.config.iterations_per_loop, max(1, int(_SECONDS_PER_LOOP / self._seconds_per_step)))
        wishes = [*(hook.next_stop(self.step) for hook in hooks), *(one.first_step for one in self.spec.passes)]
        return min(self.max_steps, self.step + steps, *(stop for stop in wishes if stop and stop > self.step))

    def _advance(self, iterator: Iterator[Any], steps: int) -> LoopResult:
        started, compiles = time.perf_counter(), math.isinf(self._seconds_per_step)
        sums = self.model.train(iterator, self.step, steps)
        seconds = time.perf_counter() - started
        if not math.isfinite(sums.loss):
            raise DivergedError("the loss", self.step + min(sums.finite_steps + 1, steps))
        self._seconds_per_step = self.agree(seconds / steps)
        self.step += steps
        self.state["examples_seen"] += steps * self.config.train_batch_size
        return LoopResult(steps, seconds, sums, compiles, self._step.flops)

    def agree(self, value: float) -> float:
        """Returns the largest of the workers' values. Whatever depends on a clock or a signal goes through here."""
        return self.engine.largest(value)

    def refresh_statistics(self, give_up: Callable[[], bool]) -> bool:
        """Measures batch norm's statistics again with the present weights, which those of a short run lag far behind.

        Training never reads them, so when this is called changes no later step. Returns False if it gave up.
        """
        decays = self._step.training_pass.statistics
        if not (self.config.refresh_batches and decays):
            return True
        if not (done := self._measure(decays, give_up)) or not self._averaged:
            return done
        with self.with_averaged_weights():  # They have statistics of their own.
            done = self._measure(decays, give_up)
            self._start_averages(decays)
        return done

    def _measure(self, decays: Mapping[str, float], give_up: Callable[[], bool]) -> bool:
        if give_up():
            return False
        before = self.model.read(decays)
        # With a fast decay only the last batch would count, so then each is read by itself.
        rounds = self.config.refresh_batches if min(decays.values()) < _LEAST_DECAY_THAT_AVERAGES else 1
        zeros = {name: np.zeros_like(array) for name, array in before.items()}
        passes, means, batches = self.config.refresh_batches // rounds, dict(zeros), self._batches()
        for _ in range(rounds):
            self.model.write(zeros)
            for _ in range(passes):
                self.model.update_statistics(next(batches))
                if give_up():
                    self.model.write(before)
                    return False
            for name, array in self.model.read(decays).items():  # Undoes the pull towards the zero they started from.
                means[name] = means[name] + array / (1.0 - decays[name] ** passes) / rounds
        self.model.write(means)
        return True

    def snapshot(self) -> Checkpoint:
        """Copies the run's state out of the devices. Weights that are not finite never become a checkpoint."""
        arrays = self.model.read([*self.spec.variables, *self._step.state])
        for name, array in arrays.items():
            if not np.isfinite(array).all():
                raise DivergedError(name, self.step)
        return Checkpoint(self.step, arrays, dict(self.state), self.finished)
