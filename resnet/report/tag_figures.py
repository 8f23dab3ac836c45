"""How well each tag is found, and which images have the worst tags."""

import dataclasses

import numpy as np

from resnet.common.storage import text_files
from resnet.report.confusion import ClassFigures
from resnet.tasks import metrics
from resnet.tasks.multi_label import MultiLabel


@dataclasses.dataclass(frozen=True)
class TagFigures(ClassFigures):
    threshold: float
    average_precision: float | None


def of(names: tuple[str, ...], task: MultiLabel, labels: np.ndarray, probabilities: np.ndarray) -> list[TagFigures]:
    true, given = labels > 0, task.is_given(probabilities)
    counts = (one.sum(0).tolist() for one in (true, given, true & given))
    rows = zip(
        names,
        *counts,
        task.thresholds_in_force(len(names)),
        map(metrics.average_precision, true.T, probabilities.T),
        strict=True,
    )
    return [TagFigures(index, *row) for index, row in enumerate(rows)]


def as_csv(figures: list[TagFigures]) -> str:
    shares = ("precision", "recall", "f1", "threshold", "average_precision")
    lines: list[list[object]] = [["class_id", "class_name", "examples", "predicted", "correct", *shares]]
    for row in figures:
        values = (getattr(row, name) for name in shares)
        lines.append([*dataclasses.astuple(row)[:5], *("" if x is None else round(x, 6) for x in values)])
    return "".join(map(text_files.csv_line, lines))


def wrongness(task: MultiLabel, labels: np.ndarray, probabilities: np.ndarray) -> np.ndarray:
    """For each image and tag, how far it is from the truth; 0 where it is given rightly."""
    return np.asarray(np.abs(labels - probabilities) * (task.is_given(probabilities) != (labels > 0)))
