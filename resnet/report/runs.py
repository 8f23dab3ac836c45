"""All that a page shows of one run."""

import dataclasses
import functools
import statistics
from collections.abc import Mapping, Sequence
from typing import Any

from resnet.common.storage.run_log import Row
from resnet.report import diagnosis as diagnoses
from resnet.report.charts import Chart, Points
from resnet.report.stored import Batch, Calibration, Ending, Evaluation, Measured, Tagging
from resnet.settings.params import FAKE_DATA

_LAST_EVALUATIONS = 5
MAP = "mean_average_precision"


@dataclasses.dataclass(frozen=True)
class Run:
    """`settings` has each value with its source: given, derived or default. `schedule` is for a run not yet begun."""

    name: str
    summary: Sequence[tuple[str, str]] = ()
    rows: Sequence[Row] = ()
    settings: Mapping[str, tuple[Any, str]] = dataclasses.field(default_factory=dict)
    verdict: str = ""
    measurements: Sequence[tuple[str, str]] = ()
    evaluation: Evaluation | None = None
    batch: Batch | None = None
    schedule: Points = ()
    by_class: Mapping[str, Sequence[tuple[str, str]]] = dataclasses.field(default_factory=dict)  # Pictures and files.
    tagging: Tagging | None = None
    plots: Sequence[Chart | None] = ()  # In place of a run's curves.
    others: Sequence[Measured] = ()
    calibration: Calibration | None = None
    ending: Ending | None = None

    def setting(self, name: str) -> Any:
        return self.settings.get(name, (None,))[0]

    def _of_row(self, row: Row) -> dict[str, Any]:
        metrics = {
            "loss" if name == "eval_loss" else name: value
            for name, value in row.items()
            if name not in ("step", "split")
        }
        return {"metrics": metrics, "data": self.setting("data_dir") or ""}

    @functools.cached_property
    def figures(self) -> list[Measured]:
        """The run's own evaluation first. The log gives whatever a folder of format version 1 did not keep."""
        rows = {(row["step"], row["split"]): row for row in self.rows if "split" in row}
        found: list[Measured] = []
        for one in filter(None, (self.evaluation or self.tagging, *self.others)):
            if one.metrics or (one.step, one.split) in rows:
                found.append(
                    one if one.metrics else dataclasses.replace(one, **self._of_row(rows[one.step, one.split]))
                )
        latest = {split: step for step, split in sorted(rows) if all(one.split != split for one in found)}
        return found + [Measured(step, split, **self._of_row(rows[step, split])) for split, step in latest.items()]

    @property
    def split(self) -> str:
        """The split that training watched."""
        return next((row["split"] for row in self.rows if "split" in row), "validation")

    def curve(self, column: str) -> Points:
        """A step's first evaluation is the run's own."""
        rows = (row for row in reversed(self.rows) if column in row and row.get("split", self.split) == self.split)
        return sorted({row["step"]: row[column] for row in rows}.items())

    @property
    def steps(self) -> int:
        return max([self.ending.step if self.ending else 0, *(row["step"] for row in self.rows)])

    @property
    def last_evaluations(self) -> Points:
        return self.curve("top_1_accuracy")[-_LAST_EVALUATIONS:]

    @property
    def last_mean(self) -> float | None:
        return statistics.fmean(value for _, value in self.last_evaluations) if self.last_evaluations else None

    @property
    def images_per_sec(self) -> float | None:
        return statistics.median(value for _, value in rates) if (rates := self.curve("images_per_sec")) else None

    @functools.cached_property
    def diagnosis(self) -> diagnoses.Diagnosis | None:
        own = self.figures[0] if self.figures else Measured(0, self.split)
        confusion = own.confusion if isinstance(own, Evaluation) else None
        case = diagnoses.Case(
            own.metrics.get("top_1_accuracy"),
            int(own.metrics.get("num_examples", 0)),
            own.split,
            own.tags if isinstance(own, Tagging) else confusion.classes if confusion else (),
            confusion.mistakes if confusion else (),
            loss=self.curve("loss"),
            training=self.curve("train_accuracy"),
            held_out=self.curve("top_1_accuracy"),
            ending=self.ending.how if self.ending else "",
            has_ended=self.steps >= (self.setting("train_steps") or 0),
            has_tags=MAP in own.metrics,
            is_pretrained=bool(self.setting("resnet_checkpoint")),
        )
        return None if self.setting("data_dir") in FAKE_DATA else diagnoses.of(case)
