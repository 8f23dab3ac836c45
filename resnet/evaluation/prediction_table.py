"""The rows of predictions.csv and out_of_fold.csv."""

from collections.abc import Sequence

import numpy as np

from resnet.common.storage import text_files
from resnet.pipeline.predict_input import Item
from resnet.settings.params import SettingValues
from resnet.tasks.task import Task, Truth


class ClassColumns:
    """The likeliest classes, led by the one that is answered."""

    def __init__(self, params: SettingValues, task: Task, class_names: Sequence[str]) -> None:
        self._task = task
        self._class_names = class_names
        self._top_k = min(params.predict_top_k, len(class_names))
        self._separator = ";" if any(" " in name for name in class_names) else " "
        self.of_answer: list[str] = []
        for rank in range(1, self._top_k + 1):
            suffix = f"_{rank}" if rank > 1 else ""
            self.of_answer += [f"class_name{suffix}", f"class_id{suffix}", f"probability{suffix}"]
        self.of_answer += task.extra_outputs
        self.of_truth = ["true_label"]
        self.of_each_class = list(class_names) if params.predict_probabilities else []

    def _names(self, class_ids: Truth) -> str:
        return self._separator.join(self._class_names[index] for index in class_ids)

    def answer(self, probabilities: np.ndarray) -> list[object]:
        first = int(self._task.first_classes(probabilities))
        likeliest = np.argsort(-probabilities, kind="stable")[: self._top_k].tolist()
        ranked = [first, *(index for index in likeliest if index != first)]
        cells: list[object] = []
        for index in ranked[: self._top_k]:
            cells += [self._class_names[index], index, round(float(probabilities[index]), 6)]
        for is_chosen in self._task.decisions(probabilities).values():
            cells.append(self._names(np.flatnonzero(is_chosen).tolist()))
        return cells

    def truth(self, item: Item) -> list[object]:
        return [item.unknown_class or self._names(item.classes or ())]


class ValueColumns:
    """A lone number's column is `value`. Several have their names after that."""

    def __init__(self, class_names: Sequence[str]) -> None:
        self.of_answer = [f"value_{name}" for name in class_names] if len(class_names) > 1 else ["value"]
        self.of_truth = [f"true_{column}" for column in self.of_answer]
        self.of_each_class: list[str] = []

    def answer(self, probabilities: np.ndarray) -> list[object]:
        return [float(f"{value:.8g}") for value in probabilities]

    def truth(self, item: Item) -> list[object]:
        return list(item.classes or [""] * len(self.of_truth))


class PredictionTable:
    """The caller fills `extra_columns`. With predict_probabilities, a column for each class comes last."""

    def __init__(
        self,
        params: SettingValues,
        task: Task,
        has_labels: bool,
        extra_columns: Sequence[str] = (),
        class_names: Sequence[str] = (),
    ) -> None:
        class_names = class_names or params.class_names
        self._columns = ClassColumns(params, task, class_names) if task.has_classes else ValueColumns(class_names)
        self._has_labels = has_labels
        self.columns = ["file", *self._columns.of_answer]
        if has_labels:
            self.columns += self._columns.of_truth
        self.columns += extra_columns
        taken = set(self.columns)
        self.columns += [f"{name} (class)" if name in taken else name for name in self._columns.of_each_class]

    def header(self) -> bytes:
        """Returns the first line."""
        return text_files.csv_line(self.columns).encode()

    def cells(self, item: Item, probabilities: np.ndarray, extra_cells: Sequence[object] = ()) -> list[object]:
        """Returns one image's cell for each of `columns`."""
        cells = [item.name, *self._columns.answer(probabilities)]
        if self._has_labels:
            cells += self._columns.truth(item)
        cells += extra_cells
        if self._columns.of_each_class:
            cells += [float(f"{probability:.7g}") for probability in probabilities]
        return cells

    def row(self, item: Item, probabilities: np.ndarray, extra_cells: Sequence[object] = ()) -> bytes:
        """Returns one image's line."""
        return text_files.csv_line(self.cells(item, probabilities, extra_cells)).encode(errors="backslashreplace")
