"""What an evaluation shows of each operating point: its counts, and the precision-recall curve."""

from collections.abc import Sequence

import numpy as np

from resnet.report import charts
from resnet.report.charts import Chart, Series
from resnet.report.stored import PointFigures
from resnet.tasks import classification, metrics
from resnet.tasks.operating_point import Counts
from resnet.tasks.scored import Scored

_MOST_POINTS_OF_A_CURVE = 200


def _curve(is_true: np.ndarray, scores: np.ndarray) -> list[tuple[float, float]]:
    if not is_true.any():
        return []
    _, answered, right = metrics.counts_by_threshold(is_true, scores)
    places = np.unique(np.linspace(0, len(right) - 1, _MOST_POINTS_OF_A_CURVE).astype(int))
    return [(round(float(right[at] / right[-1]), 4), round(float(right[at] / answered[at]), 4)) for at in places]


def figures(scored: Scored, class_names: Sequence[str]) -> list[PointFigures]:
    """Returns those of each of the task's points."""
    if not scored.task.operating_points or scored.probabilities is None:
        return []
    task = classification.required(scored.task)
    plain_task = task.with_operating_points(())
    plain_answers = [plain_task.answer(row) for row in scored.probabilities]
    points = []
    for point in task.operating_points:
        is_true = task.has_class(scored.labels, point.class_id)
        scores = scored.probabilities[:, point.class_id]
        counts = Counts.of(is_true, scores >= point.threshold)
        without = Counts.of(is_true, np.array([point.class_id in answer for answer in plain_answers]))
        points.append(PointFigures(class_names[point.class_id], point, counts, without, _curve(is_true, scores)))
    return points


def chart(shown: PointFigures) -> Chart | None:
    """Returns the precision-recall curve, with the point on it."""

    def dot(name: str, counts: Counts, colour: int) -> Series:
        is_defined = counts.recall is not None and counts.precision is not None
        return Series(name, [(counts.recall or 0, counts.precision or 0)] if is_defined else [], colour)

    series = [
        Series("every threshold", shown.curve),
        dot("this one", shown.counts, 1),
        dot("without it", shown.counts_without, 7),
    ]
    return charts.line_chart("Precision", series, charts.percent, x_fraction="recall")
