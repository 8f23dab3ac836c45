"""An operating point: the probability from which one class is answered, fitted to a target of recall or precision."""

import dataclasses
from collections.abc import Sequence

import numpy as np

from resnet.common.base.errors import UserError, did_you_mean
from resnet.tasks import margins, metrics

RECALL = "recall"
PRECISION = "precision"
_MOST_THRESHOLDS_TRIED = 300
_ROUNDING = 1e-3  # As a share of a probability's distance from 0 or 1. Float32 exports differ by less.


@dataclasses.dataclass(frozen=True)
class Target:
    """`metric` is RECALL or PRECISION."""

    class_id: int
    metric: str
    value: float


@dataclasses.dataclass(frozen=True)
class OperatingPoint:
    """It was fitted on `examples` images of the class. `assured` is what those show that the metric will reach."""

    class_id: int
    metric: str
    target: float
    threshold: float
    examples: int
    assured: float

    @property
    def is_loose(self) -> bool:
        return self.assured < self.target


@dataclasses.dataclass(frozen=True)
class Counts:
    """The images of one class that were `found` and `missed`; and the others, as `false_alarms` and `passed`."""

    found: int
    missed: int
    false_alarms: int
    passed: int

    @classmethod
    def of(cls, is_true: np.ndarray, is_answered: np.ndarray) -> "Counts":
        passed, false_alarms, missed, found = np.bincount(2 * is_true + is_answered, minlength=4).tolist()
        return cls(found, missed, false_alarms, passed)

    @property
    def recall(self) -> float | None:
        return _share(self.found, self.missed)

    @property
    def precision(self) -> float | None:
        return _share(self.found, self.false_alarms)

    @property
    def false_alarm_rate(self) -> float | None:
        return _share(self.false_alarms, self.passed)


def _share(part: int, rest: int) -> float | None:
    return part / (part + rest) if part + rest else None


def parse_entry(metric: str, entry: str) -> tuple[str, float]:
    """Returns the class's name and the share in NAME:SHARE, which may be a percentage. Raises UserError."""
    name, _, text = entry.rpartition(":")
    number = text.strip().removesuffix("%")
    try:
        value = float(number) / (100 if text.strip().endswith("%") else 1)
    except ValueError:
        value = 0.0
    if not (name.strip() and 0 < value < 1):
        raise UserError(
            f"target_{metric} has {entry[:80]!r}. Give a class and a share above 0 and below 1, as in defective:0.95."
        )
    return name.strip(), value


def parse_target(metric: str, entry: str, class_names: Sequence[str]) -> Target:
    """Returns the target in NAME:SHARE. The name's letter case counts only where two classes differ in nothing else."""
    name, value = parse_entry(metric, entry)
    matches = [known for known in class_names if known == name]
    matches = matches or [known for known in class_names if known.casefold() == name.casefold()]
    if len(matches) != 1:
        raise UserError(f"target_{metric} names {name[:80]}, which is no class.{did_you_mean(name, class_names)}")
    return Target(class_names.index(matches[0]), metric, value)


def _just_below(score: float, scores: np.ndarray) -> float:
    """Returns a threshold between a score and the next lower one, so that rounding moves neither across."""
    lower = scores[scores < score]
    if len(lower):
        return (score + float(lower.max())) / 2
    return score - _ROUNDING * min(score, max(1 - score, _ROUNDING))


def _for_recall(target: float, is_true: np.ndarray, scores: np.ndarray) -> tuple[float, float]:
    """Returns the lowest score that is answered, and the recall that this assures."""
    positives = np.sort(scores[is_true])
    missed = margins.failures_allowed(len(positives), target) or 0
    return float(positives[missed]), margins.assured_share(missed, len(positives))


def _for_precision(target: float, is_true: np.ndarray, scores: np.ndarray) -> tuple[float, float]:
    """Returns the lowest score that assures the target, or else the one that assures most; and what it assures."""
    thresholds, answered, right = metrics.counts_by_threshold(is_true, scores)
    gains_a_positive = np.diff(right, prepend=0) > 0
    reaches_target = gains_a_positive & (right >= target * answered)
    places = np.flatnonzero(reaches_target if reaches_target.any() else gains_a_positive)
    tried = np.unique(np.linspace(0, len(places) - 1, _MOST_THRESHOLDS_TRIED).astype(int))
    best = (float(thresholds[places[0]]), 0.0)
    for place in places[tried][::-1]:
        assured = margins.assured_share(int(answered[place] - right[place]), int(answered[place]))
        if assured >= target:
            return float(thresholds[place]), assured
        if assured > best[1]:
            best = (float(thresholds[place]), assured)
    return best


def fit(target: Target, is_true: np.ndarray, scores: np.ndarray) -> OperatingPoint:
    """Returns the point for these held-out probabilities of the class, of which one at least must be true."""
    find = _for_recall if target.metric == RECALL else _for_precision
    lowest, assured = find(target.value, is_true, scores)
    threshold = _just_below(lowest, scores)
    return OperatingPoint(target.class_id, target.metric, target.value, threshold, int(is_true.sum()), assured)
