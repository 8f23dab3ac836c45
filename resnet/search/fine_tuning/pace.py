"""Keeps the trainings of a fine-tuned candidate to the time."""

from collections.abc import Callable

from resnet.common.base import console
from resnet.common.estimator.training import LoopHook, LoopResult, Training
from resnet.search import candidates
from resnet.search.candidates import Pass
from resnet.search.clock import TooSlowError
from resnet.search.costs import Costs
from resnet.search.fine_tuning.choice import SHARE_PLANNED

_BATCH_SIZE = candidates.FINE_TUNING["train_batch_size"]
_LEAST_SHARE_OF_THE_EPOCHS = 0.5


class Pace(LoopHook):
    """`seconds_left` gives the time until the search must finish. `store` is called when `steps` has grown."""

    def __init__(
        self,
        one_pass: Pass,
        costs: Costs,
        steps: dict[str, int],
        store: Callable[[], None],
        seconds_left: Callable[[], float],
    ) -> None:
        self._pass = one_pass
        self._costs = costs
        self._steps = steps
        self._store = store
        self._seconds_left = seconds_left
        self._timed_seconds = 0.0
        self._timed_images = 0

    def _seconds_for(self, images: int) -> float:
        if not self._timed_images:
            return self._costs.of_training(self._pass, images)
        return images * self._timed_seconds / self._timed_images

    def steps(self, number: int, image_counts: list[int]) -> int:
        """Returns the length of one of the trainings, which have so many images each. It is decided only once.

        It is shortened if those that remain would not end in time. Raises TooSlowError if little would be left of it.
        """
        if str(number) not in self._steps:
            remaining = image_counts[number:]
            seconds = self._seconds_left() - len(remaining) * self._costs.around_training(self._pass)
            epochs = min(SHARE_PLANNED * seconds / self._seconds_for(sum(remaining)), self._pass.epochs)
            if epochs < _LEAST_SHARE_OF_THE_EPOCHS * self._pass.epochs:
                raise TooSlowError
            self._steps[str(number)] = max(round(epochs * image_counts[number] / _BATCH_SIZE), 1)
            self._store()
        return self._steps[str(number)]

    def begin(self, training: Training) -> None:
        self._progress = console.Progress("Fine-tuning", training.max_steps, "steps", training.step)

    def after_loop(self, training: Training, loop: LoopResult) -> None:
        self._progress.advance(loop.steps)
        if not loop.compiles:
            self._timed_seconds += loop.seconds
            self._timed_images += loop.steps * _BATCH_SIZE
        if self._seconds_left() < 0:
            raise TooSlowError

    def close(self) -> None:
        self._progress.close()
