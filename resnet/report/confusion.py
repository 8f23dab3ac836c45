"""A confusion matrix, kept sparse so that its size follows the examples and not the square of the classes."""

import dataclasses
import functools
from collections.abc import Sequence
from typing import Any

import numpy as np

from resnet.common.storage import text_files


@dataclasses.dataclass(frozen=True)
class ClassFigures:
    """Precision is None for a class that was never predicted, and recall for one without examples."""

    class_id: int
    name: str
    examples: int
    predicted: int
    correct: int

    @property
    def precision(self) -> float | None:
        return self.correct / self.predicted if self.predicted else None

    @property
    def recall(self) -> float | None:
        return self.correct / self.examples if self.examples else None

    @property
    def f1(self) -> float | None:
        return 2 * self.correct / (self.examples + self.predicted) if self.examples + self.predicted else None


@dataclasses.dataclass(frozen=True)
class Confusion:
    """Each cell is (true class, predicted class, count)."""

    names: Sequence[str]
    cells: Sequence[Sequence[int]]

    @classmethod
    def of(cls, names: Sequence[str], labels: np.ndarray, predicted: np.ndarray) -> "Confusion":
        pairs, counts = np.unique(np.stack([labels, predicted], 1), axis=0, return_counts=True)
        return cls(names, np.column_stack([pairs, counts]).tolist())

    @functools.cached_property
    def classes(self) -> list[ClassFigures]:
        true, predicted, counts = np.array(self.cells, np.int64).reshape(-1, 3).T
        columns = ((true, counts), (predicted, counts), (true, counts * (true == predicted)))
        sums = [np.bincount(ids, weights, len(self.names)).astype(int).tolist() for ids, weights in columns]
        return [ClassFigures(index, *row) for index, row in enumerate(zip(self.names, *sums, strict=True))]

    @functools.cached_property
    def mistakes(self) -> list[Sequence[int]]:
        """The cells off the diagonal, the fullest first."""
        return sorted((cell for cell in self.cells if cell[0] != cell[1]), key=lambda cell: -cell[2])

    def most_confused(self, limit: int) -> list[int]:
        """All classes if they are few; else those of the commonest mistakes, with each pair side by side."""
        if len(self.names) <= limit:
            return list(range(len(self.names)))
        return list(dict.fromkeys(class_id for cell in self.mistakes for class_id in cell[:2]))[:limit]

    def among(self, class_ids: Sequence[int]) -> list[list[int]]:
        counts = {(true, predicted): count for true, predicted, count in self.cells}
        return [[counts.get((true, predicted), 0) for predicted in class_ids] for true in class_ids]

    def overview(self, most_side: int) -> np.ndarray:
        """Each row's shares, with neighbouring classes merged where there are more than `most_side`."""
        side = min(len(self.names), most_side)
        true, predicted, counts = np.array(self.cells, np.int64).reshape(-1, 3).T
        grid = np.zeros((side, side))
        np.add.at(grid, (true * side // len(self.names), predicted * side // len(self.names)), counts)
        return grid / np.maximum(grid.sum(1, keepdims=True), 1)

    def as_csv(self) -> str:
        lines: list[Any] = [["class_id", "class_name", "examples", "predicted", "correct", "precision", "recall", "f1"]]
        for row in self.classes:
            shares = ("" if x is None else round(x, 6) for x in (row.precision, row.recall, row.f1))
            lines.append([*dataclasses.astuple(row), *shares])
        return "".join(map(text_files.csv_line, lines))
