"""An evaluation's scores for each value of slice_column, and per_slice.csv."""

import collections
from collections.abc import Sequence

import numpy as np

from resnet.common.storage import text_files
from resnet.datasets.labels import names
from resnet.report import uncertainty
from resnet.report.stored import SliceFigures
from resnet.tasks import classification
from resnet.tasks.operating_point import Counts
from resnet.tasks.scored import Scored

FILE_NAME = "per_slice.csv"
NO_VALUE = "(none)"
Intervals = dict[str, tuple[float, float]]


def _shares(scored: Scored, rows: np.ndarray, errors: np.ndarray) -> dict[str, tuple[int, int]]:
    """Returns the metrics that are a share of some images, each as the part and the rest."""
    task = scored.task
    wrong = int(errors[rows].sum())
    shares = {"all_tags_right" if task.has_label_rows else "top_1_accuracy": (len(rows) - wrong, wrong)}
    if task.operating_points and scored.probabilities is not None:
        point = task.operating_points[0]
        is_true = classification.required(task).has_class(scored.labels[rows], point.class_id)
        counts = Counts.of(is_true, scored.probabilities[rows, point.class_id] >= point.threshold)
        shares["recall"] = (counts.found, counts.missed)
        shares["precision"] = (counts.found, counts.false_alarms)
        shares["false_alarm_rate"] = (counts.false_alarms, counts.passed)
    return shares


def _with_intervals(scored: Scored, rows: np.ndarray, errors: np.ndarray) -> tuple[dict[str, float], Intervals]:
    """Returns the metrics that have an interval, the main one first."""
    if not scored.task.has_classes:
        labels, values = scored.labels[rows], np.asarray(scored.probabilities)[rows]
        mae = uncertainty.mean_interval(errors[rows])
        intervals = {"mae": mae} if mae else {}
        if mae and np.ptp(labels, axis=0).any():
            intervals["r2"] = uncertainty.r2_interval(labels, values)
        return {"mae": float(errors[rows].mean())}, intervals
    counted = {name: (part, part + rest) for name, (part, rest) in _shares(scored, rows, errors).items() if part + rest}
    metrics = {name: part / whole for name, (part, whole) in counted.items()}
    return metrics, {name: uncertainty.wilson_interval(part / whole, whole) for name, (part, whole) in counted.items()}


def figures(scored: Scored, slice_of_image: Sequence[str], errors: np.ndarray) -> list[SliceFigures]:
    """Returns each slice's. `errors` has how wrong each answer is. Chance is allowed for over all slices together."""
    rows_by_name = collections.defaultdict(list)
    for row, name in enumerate(slice_of_image):
        rows_by_name[name].append(row)
    slices = []
    for name in names.natural_order(rows_by_name):
        rows = np.array(rows_by_name[name])
        metrics, intervals = _with_intervals(scored, rows, errors)
        probabilities = None if scored.probabilities is None else scored.probabilities[rows]
        others = scored.task.scores(scored.labels[rows], scored.examples[rows, 1].astype(int), probabilities)
        metrics |= {metric: value for metric, value in others.items() if value is not None}
        p_value = uncertainty.worse_p_value(errors, np.isin(np.arange(len(errors)), rows))
        is_worse = p_value * len(rows_by_name) < uncertainty.SIGNIFICANCE_LEVEL
        slices.append(SliceFigures(name, len(rows), metrics, intervals, is_worse))
    return slices


def metric_names(slices: Sequence[SliceFigures]) -> list[str]:
    """Returns the metrics that any slice has, the main one first."""
    return list(dict.fromkeys(name for figures in slices for name in figures.metrics))


def as_csv(slices: Sequence[SliceFigures]) -> str:
    """Returns the text of per_slice.csv. A metric that has an interval is followed by its ends."""
    rows = []
    for one in slices:
        row: dict[str, object] = {"slice": one.name, "examples": one.count}
        for name, value in one.metrics.items():
            row[name] = round(value, 6)
            if name in one.intervals:
                row[f"{name}_low"], row[f"{name}_high"] = (round(end, 6) for end in one.intervals[name])
        rows.append(row | {"worse": str(one.is_worse).lower()})
    columns = list(dict.fromkeys(column for row in sorted(rows, key=len, reverse=True) for column in row))
    lines: list[Sequence[object]] = [columns, *([row.get(column, "") for column in columns] for row in rows)]
    return "".join(map(text_files.csv_line, lines))
