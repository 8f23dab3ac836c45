"""The rows of predictions.csv and out_of_fold.csv."""

from collections.abc import Sequence

import numpy as np

from resnet.pipeline.predict_input import Item
from resnet.settings.params import Params
from resnet.tasks.kinds import Task


class PredictionTable:
    """`more` names columns that the caller fills. Those of the classes come last."""

    def __init__(self, params: Params, labelled: bool, more: Sequence[str] = ()) -> None:
        self._names, self._top_k = params.class_names, min(params.predict_top_k, params.num_label_classes)
        self._labelled, self._has_all = labelled, params.predict_probabilities
        self._separator = ";" if any(" " in name for name in self._names) else " "
        suffixes = ["", *(f"_{rank}" for rank in range(2, self._top_k + 1))]
        ranked = [f"{column}{suffix}" for suffix in suffixes for column in ("class_name", "class_id", "probability")]
        fixed = ["file", *ranked, *["tags"] * params.multi_label, *["true_label"] * labelled, *more]
        self.header = fixed + [f"{name} (class)" if name in fixed else name for name in self._names if self._has_all]

    def named(self, classes: Sequence[int] | None) -> str:
        return self._separator.join(self._names[index] for index in classes or ())

    def row(self, item: Item, probabilities: np.ndarray, task: Task, *more: object) -> list[object]:
        cells: list[object] = [item.name]
        for index in np.argsort(-probabilities, kind="stable")[: self._top_k].tolist():
            cells += [self._names[index], index, round(float(probabilities[index]), 6)]
        cells += [self.named(task.chosen(probabilities))] if task.has_tags else []
        cells += [self.named(item.classes)] * self._labelled
        return [*cells, *more, *(float(f"{share:.7g}") for share in (probabilities if self._has_all else ()))]
