"""The rows of predictions.csv and out_of_fold.csv."""

from collections.abc import Sequence

import numpy as np

from resnet.common.storage import text_files
from resnet.pipeline.predict_input import Item
from resnet.settings.params import Params
from resnet.tasks.task import Task


class PredictionTable:
    """The caller fills `extra_columns`. With predict_probabilities, a column for each class comes last."""

    def __init__(self, params: Params, task: Task, has_labels: bool, extra_columns: Sequence[str] = ()) -> None:
        self._task = task
        self._class_names = params.class_names
        self._top_k = min(params.predict_top_k, params.num_label_classes)
        self._has_labels = has_labels
        self._has_probabilities = params.predict_probabilities
        self._extra_columns = extra_columns
        self._separator = ";" if any(" " in name for name in self._class_names) else " "

    def header(self) -> bytes:
        """Returns the first line."""
        columns = ["file"]
        for rank in range(1, self._top_k + 1):
            suffix = f"_{rank}" if rank > 1 else ""
            columns += [f"class_name{suffix}", f"class_id{suffix}", f"probability{suffix}"]
        columns += self._task.extra_outputs
        if self._has_labels:
            columns.append("true_label")
        columns += self._extra_columns
        if self._has_probabilities:
            taken = set(columns)
            columns += [f"{name} (class)" if name in taken else name for name in self._class_names]
        return text_files.csv_line(columns).encode()

    def _names(self, class_ids: Sequence[int]) -> str:
        return self._separator.join(self._class_names[index] for index in class_ids)

    def row(self, item: Item, probabilities: np.ndarray, extra_cells: Sequence[object] = ()) -> bytes:
        """Returns one image's line."""
        cells: list[object] = [item.name]
        for index in np.argsort(-probabilities, kind="stable")[: self._top_k].tolist():
            cells += [self._class_names[index], index, round(float(probabilities[index]), 6)]
        for is_chosen in self._task.decisions(probabilities).values():
            cells.append(self._names(np.flatnonzero(is_chosen).tolist()))
        if self._has_labels:
            cells.append(self._names(item.classes or ()))
        cells += extra_cells
        if self._has_probabilities:
            cells += [float(f"{probability:.7g}") for probability in probabilities]
        return text_files.csv_line(cells).encode(errors="backslashreplace")
