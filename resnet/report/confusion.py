"""A confusion matrix, kept sparse so that its size follows the examples and not the square of the classes."""

import dataclasses
import functools
from collections.abc import Sequence

import numpy as np

from resnet.report.class_figures import ClassFigures


@dataclasses.dataclass(frozen=True)
class ConfusedPair:
    """`count` images of the class `true` were taken for `predicted`."""

    true: ClassFigures
    predicted: ClassFigures
    count: int


@dataclasses.dataclass(frozen=True)
class Confusion:
    """Each cell is (true class, predicted class, count)."""

    names: Sequence[str]
    cells: Sequence[Sequence[int]]

    @classmethod
    def from_predictions(cls, names: Sequence[str], labels: np.ndarray, predicted: np.ndarray) -> "Confusion":
        pairs, counts = np.unique(np.stack([labels, predicted], axis=1), axis=0, return_counts=True)
        return cls(names, np.column_stack([pairs, counts]).tolist())

    @functools.cached_property
    def classes(self) -> list[ClassFigures]:
        """The figures of each class, by its id."""
        examples = [0] * len(self.names)
        predictions = [0] * len(self.names)
        correct = [0] * len(self.names)
        for true, predicted, count in self.cells:
            examples[true] += count
            predictions[predicted] += count
            if true == predicted:
                correct[true] += count
        return [
            ClassFigures(class_id, name, examples[class_id], predictions[class_id], correct[class_id])
            for class_id, name in enumerate(self.names)
        ]

    @functools.cached_property
    def confused_pairs(self) -> list[ConfusedPair]:
        """The cells off the diagonal, the fullest first."""
        pairs = []
        for true, predicted, count in self.cells:
            if true != predicted:
                pairs.append(ConfusedPair(self.classes[true], self.classes[predicted], count))
        return sorted(pairs, key=lambda pair: -pair.count)

    def most_confused(self, limit: int) -> list[int]:
        """Returns the ids of all classes if they are few; else those of the commonest mistakes, pair by pair."""
        if len(self.names) <= limit:
            return list(range(len(self.names)))
        class_ids = []
        for pair in self.confused_pairs:
            class_ids += [pair.true.class_id, pair.predicted.class_id]
        return list(dict.fromkeys(class_ids))[:limit]

    def submatrix(self, class_ids: Sequence[int]) -> list[list[int]]:
        """Returns the counts among these classes, with a row for each true class."""
        counts = {(true, predicted): count for true, predicted, count in self.cells}
        rows = []
        for true in class_ids:
            rows.append([counts.get((true, predicted), 0) for predicted in class_ids])
        return rows

    def normalized(self, max_side: int) -> np.ndarray:
        """Returns the matrix with each row divided by its sum. Beyond `max_side` classes, neighbours are merged."""
        side = min(len(self.names), max_side)
        true, predicted, counts = np.array(self.cells, np.int64).reshape(-1, 3).T
        rows = true * side // len(self.names)
        columns = predicted * side // len(self.names)
        grid = np.zeros((side, side))
        np.add.at(grid, (rows, columns), counts)
        return grid / np.maximum(grid.sum(axis=1, keepdims=True), 1)
