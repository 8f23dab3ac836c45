"""One evaluation, with all its metrics."""

import dataclasses
from collections.abc import Sequence
from typing import Any

import numpy as np

from resnet.tasks.calibration import Bin
from resnet.tasks.task import Task


@dataclasses.dataclass(frozen=True)
class Scored:
    """`examples` has a row for each, in the split's order: its class, the predicted class and its probability.

    `probabilities` is None for a set that is too large to keep them.
    """

    step: int
    task: Task
    metrics: dict[str, float]
    examples: np.ndarray
    labels: np.ndarray
    probabilities: np.ndarray | None
    reliability: Sequence[Bin] = ()

    def as_result(self, split: str) -> dict[str, Any]:
        """Returns the content of eval_results.json."""
        return {**self.metrics, "global_step": self.step, "split": split}
