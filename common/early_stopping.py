"""Decides when evaluations have stopped improving."""

import dataclasses
from collections.abc import Mapping


@dataclasses.dataclass(frozen=True)
class EarlyStopping:
    """Stops after `patience` evaluations in a row that did not beat the best by more than `min_delta`."""

    patience: int
    min_delta: float = 0.0
    lower_is_better: bool = False

    def is_due(self, values_by_step: Mapping[int, float]) -> bool:
        best, waited = float("-inf"), 0
        for _, value in sorted(values_by_step.items()):
            score = -value if self.lower_is_better else value
            best, waited = (score, 0) if score > best + self.min_delta else (best, waited + 1)
        return waited >= self.patience
