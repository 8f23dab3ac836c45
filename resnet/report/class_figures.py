"""How well each class is found, and per_class.csv."""

import dataclasses
from collections.abc import Iterable, Sequence

from resnet.common.storage import text_files

CSV_FILE_NAME = "per_class.csv"
_COUNT_COLUMNS = ("class_id", "class_name", "examples", "predicted", "correct")
_SCORE_COLUMNS = ("precision", "recall", "f1")


@dataclasses.dataclass(frozen=True)
class ClassFigures:
    """Counts of the images that have a class, that were given it, and both."""

    class_id: int
    name: str
    examples: int
    predicted: int
    correct: int

    @property
    def precision(self) -> float | None:
        """None for a class that was never predicted."""
        return self.correct / self.predicted if self.predicted else None

    @property
    def recall(self) -> float | None:
        """None for a class without examples."""
        return self.correct / self.examples if self.examples else None

    @property
    def f1(self) -> float | None:
        """None for a class without examples that was never predicted."""
        total = self.examples + self.predicted
        return 2 * self.correct / total if total else None


def worst_first(classes: Iterable[ClassFigures]) -> list[ClassFigures]:
    """Returns the classes that have an F1 score, in its order."""
    scored = [figures for figures in classes if figures.f1 is not None]
    return sorted(scored, key=lambda figures: figures.f1 or 0)


def as_csv(classes: Iterable[ClassFigures], extra_columns: Sequence[str] = ()) -> str:
    """Returns the text of per_class.csv. `extra_columns` names attributes of a subclass's."""
    score_columns = (*_SCORE_COLUMNS, *extra_columns)
    lines = [text_files.csv_line(_COUNT_COLUMNS + score_columns)]
    for figures in classes:
        row: list[object] = [figures.class_id, figures.name, figures.examples, figures.predicted, figures.correct]
        for column in score_columns:
            score = getattr(figures, column)
            row.append("" if score is None else round(score, 6))
        lines.append(text_files.csv_line(row))
    return "".join(lines)
