"""The table of the kinds of task."""

from collections.abc import Callable
from typing import Any

from resnet.tasks.multi_label import MultiLabel
from resnet.tasks.regression import Regression
from resnet.tasks.single_label import SingleLabel
from resnet.tasks.task import Task

# The first whose setting is on is the task. The last has no setting.
TASKS: list[type[Task]] = [
    Regression,
    MultiLabel,
    SingleLabel,
]
_METRICS_OF_EVERY_TASK = ("top_1_accuracy", "top_5_accuracy", "loss", "calibration_error")


def selected_by(value_of: Callable[[str], Any]) -> Task:
    """Returns the task, without thresholds, given a function from a setting's name to its value."""
    kind = next(kind for kind in TASKS if not kind.setting or value_of(kind.setting))
    return kind.from_settings(value_of)


def metric_names() -> set[str]:
    """Returns the metrics that an evaluation of any task may have."""
    return set(_METRICS_OF_EVERY_TASK).union(*(kind.whole_set_metrics for kind in TASKS))


def is_better_lower(metric: str) -> bool:
    return metric in ("mae", "rmse") or metric.endswith(("loss", "error"))
