"""The table of the tasks that have a report of their own."""

from typing import Any

from resnet.report import stored
from resnet.report.multi_label import MultiLabelReport
from resnet.report.regression import RegressionReport
from resnet.report.single_label import SingleLabelReport
from resnet.report.task_report import TaskReport
from resnet.tasks.multi_label import MultiLabel
from resnet.tasks.regression import Regression
from resnet.tasks.single_label import SingleLabel

TASK_REPORTS: dict[str, TaskReport[Any]] = {
    SingleLabel.name: SingleLabelReport(),
    MultiLabel.name: MultiLabelReport(),
    Regression.name: RegressionReport(),
}
GENERIC: TaskReport[Any] = TaskReport()


def for_task(name: str) -> TaskReport[Any]:
    """Returns the task's report, or the generic one if it has none."""
    return TASK_REPORTS.get(name, GENERIC)


def for_stored_evaluation(model_dir: str) -> TaskReport[Any]:
    """Returns the report whose evaluation a folder holds. It is for folders without settings, which name no task."""
    for task_report in (*TASK_REPORTS.values(), GENERIC):
        if stored.exists(model_dir, task_report.record_type):
            return task_report
    return TASK_REPORTS[SingleLabel.name]  # The first release had no other task.
