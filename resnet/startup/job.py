"""What a caller in Python brings to a command beside its settings."""

import dataclasses
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from resnet.settings.commands import Caller


class Hook:
    """Watches a training run. Override either method, and call `request_stop` from it to end the run there.

    `after_step` is called every `every_n_steps` steps. Each call makes the devices wait, so raise it on an accelerator.
    """

    every_n_steps = 1
    stop_requested = False

    def after_step(self, step: int, metrics: Mapping[str, float]) -> None:
        """`metrics` has the means of `loss` and `train_accuracy` since the last call, and the `learning_rate`."""

    def after_evaluation(self, step: int, metrics: Mapping[str, float]) -> None:
        """`metrics` is as in eval_results.json."""

    def request_stop(self) -> None:
        self.stop_requested = True


@dataclasses.dataclass(frozen=True)
class Job:
    """`input_fns` is by split. `engines` and `shared_features` outlast one command: later ones use what is in them."""

    model_fn: Callable[[Any], Any] | None = None
    input_fns: Mapping[str, Callable[[dict[str, Any]], Any]] = dataclasses.field(default_factory=dict)
    hooks: Sequence[Hook] = ()
    metrics: Mapping[str, Callable[..., float]] = dataclasses.field(default_factory=dict)
    caller: Caller = dataclasses.field(default_factory=Caller)
    steps: int | None = None
    max_steps: int | None = None
    returns_scores: bool = False  # Of the checkpoint that later commands will use.
    is_one_of_the_folds: bool = False  # Then those scores have their probabilities, however many there are.
    skips_repeated_export: bool = False
    brings_images: bool = False  # To predict, so the command reads no data of its own.
    searches: bool = False  # Then the search chooses the network, and the folder's own does not count.
    shows_notices: bool = True
    has_settings_for_every_mode: bool = False
    engines: dict[object, Any] = dataclasses.field(default_factory=dict)
    shared_features: dict[str, Any] | None = None

    def last_step(self, first: int) -> int | None:
        """Returns the step at which this call stops, or None if it trains to the end of the recipe."""
        return self.max_steps if self.steps is None else first + self.steps
