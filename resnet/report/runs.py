"""All that a page shows of one run."""

import dataclasses
import functools
import statistics
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from resnet.common.storage.run_log import Row
from resnet.report import task_reports
from resnet.report.advice import Advisor
from resnet.report.charts import Chart, Points
from resnet.report.cross_validation import FoldStatistics
from resnet.report.diagnosis import Diagnosis, History
from resnet.report.kept import Answers
from resnet.report.stored import AppliedFit, Batch, Calibration, Ending, Leaderboard, Measured, Mirrored, OodThreshold
from resnet.report.task_report import TOP_1, TaskReport
from resnet.settings.params import FAKE_DATA

_RECENT_EVALUATIONS = 5


class SettingInForce(NamedTuple):
    """`source` is given, derived or default."""

    value: Any
    source: str


@dataclasses.dataclass(frozen=True)
class Run:
    """A model folder, a folder of folds, a preview or a search for the learning rate. Each fills in what it has."""

    name: str
    summary: Sequence[tuple[str, str]] = ()
    settings: Mapping[str, SettingInForce] = dataclasses.field(default_factory=dict)
    task_report: TaskReport[Any] = task_reports.GENERIC

    # Training: the log, the verdict on its speed with the figures behind it, some of its images, and where it ended.
    rows: Sequence[Row] = ()
    verdict: str = ""
    measurements: Sequence[tuple[str, str]] = ()
    batch: Batch | None = None
    ending: Ending | None = None

    # The stored evaluations: the run's own, and those of other checkpoints, splits or data.
    evaluation: Measured | None = None
    others: Sequence[Measured] = ()
    calibration: Calibration | None = None
    applied_fit: AppliedFit | None = None
    mirrored: Mirrored | None = None
    advisor: Advisor | None = None

    # For a comparison: its model's answers, of each evaluation that kept them.
    answers: Sequence[Answers] = ()

    # A folder of folds: those that have begun, and once all have ended, their statistics.
    folds: Sequence["Run"] = ()
    fold_statistics: FoldStatistics | None = None

    # A search.
    leaderboard: Leaderboard | None = None

    # A preview: the learning rates to come, and a few (picture, file) of each class.
    schedule: Points = ()
    class_examples: Mapping[str, Sequence[tuple[str, str]]] = dataclasses.field(default_factory=dict)

    # Charts in place of the log's.
    plots: Sequence[Chart | None] = ()

    def setting(self, name: str) -> Any:
        """Returns None for one that the run does not have."""
        return self.settings[name].value if name in self.settings else None

    def _with_logged_metrics(self, measured: Measured, row: Row) -> Measured:
        metrics = {}
        for column, value in row.items():
            if column not in ("step", "split"):
                metrics["loss" if column == "eval_loss" else column] = value
        return dataclasses.replace(measured, metrics=metrics, data=self.setting("data_dir") or "")

    @functools.cached_property
    def evaluations(self) -> list[Measured]:
        """Those whose metrics are known, the run's own first. The log gives what the first release did not store."""
        rows = {(row["step"], row["split"]): row for row in self.rows if "split" in row}
        evaluations = []
        for measured in (self.evaluation, *self.others):
            if measured is None:
                continue
            if measured.metrics:
                evaluations.append(measured)
            elif (measured.step, measured.split) in rows:
                evaluations.append(self._with_logged_metrics(measured, rows[measured.step, measured.split]))

        stored_splits = {measured.split for measured in evaluations}
        last_steps = {split: step for step, split in sorted(rows) if split not in stored_splits}
        for split, step in last_steps.items():
            evaluations.append(self._with_logged_metrics(Measured(step, split), rows[step, split]))
        return evaluations

    def is_out_of_fold(self, measured: Measured) -> bool:
        """Returns whether it pools the answers of all folds. Their ensemble is never scored on the validation split."""
        return bool(self.folds) and measured.split == "validation"

    def split_label(self, measured: Measured) -> str:
        return "out-of-fold" if self.is_out_of_fold(measured) else measured.split

    @functools.cached_property
    def scores(self) -> list[Measured]:
        """`evaluations`, led by the means over the folds if a folder of folds has no pooled evaluation."""
        folds = self.fold_statistics
        if folds is None or any(self.is_out_of_fold(measured) for measured in self.evaluations):
            return self.evaluations
        metrics = {**folds.mean, "num_examples": folds.num_examples}
        means = Measured(folds.global_step, "validation", data=self.setting("data_dir") or "", metrics=metrics)
        return [means, *self.evaluations]

    @property
    def headline(self) -> Measured | None:
        """What the run is judged and compared by. None if it was not evaluated."""
        return self.scores[0] if self.scores else None

    @property
    def _headline_fit(self) -> AppliedFit:
        """What was in force in the headline's evaluation. Records of another checkpoint do not count."""
        step = self.headline.step if self.headline else 0
        if self.headline is None or self.folds:
            return AppliedFit(step)
        if self.applied_fit and self.applied_fit.step == step:
            return self.applied_fit
        if self.calibration and self.calibration.step == step:  # Earlier releases stored only this.
            return AppliedFit(step, self.calibration.temperature)
        return AppliedFit(step)

    @property
    def temperature(self) -> float | None:
        """None if the headline is not calibrated. A folder of folds has `fold_temperatures` instead."""
        return self._headline_fit.temperature

    @property
    def headline_calibration(self) -> Calibration | None:
        """The reliability without and with `temperature`, if that was stored."""
        calibration = self.calibration
        fit = self._headline_fit
        if calibration and calibration.step == fit.step and calibration.temperature == fit.temperature:
            return calibration
        return None

    @property
    def fold_temperatures(self) -> list[float]:
        """Each fold's temperature. Empty unless every fold has ended, and is calibrated."""
        temperatures = [fold.temperature for fold in self.folds if fold.temperature is not None]
        if self.fold_statistics and len(temperatures) == len(self.folds):
            return temperatures
        return []

    @property
    def ood_threshold(self) -> OodThreshold | None:
        """None if the headline's model has none. An ensemble uses its first fold's features and threshold."""
        if self.folds:
            return self.folds[0].ood_threshold
        return self._headline_fit.ood

    @property
    def split(self) -> str:
        """The split that training watched."""
        for row in self.rows:
            if "split" in row:
                return str(row["split"])
        return "validation"

    def curve(self, column: str) -> Points:
        """Returns a column of the log by step. Of several evaluations at a step, the first is the run's own."""
        watched = self.split
        values: dict[int, float] = {}
        for row in self.rows:
            if column in row and row.get("split", watched) == watched:
                values.setdefault(row["step"], row[column])
        return sorted(values.items())

    @property
    def steps(self) -> int:
        """The last step that was reached, by any fold if there are folds."""
        steps = [row["step"] for row in self.rows]
        steps += [fold.steps for fold in self.folds]
        if self.ending:
            steps.append(self.ending.step)
        return max(steps, default=0)

    @property
    def recent_accuracies(self) -> Points:
        """The top-1 accuracy at the last few evaluations."""
        return self.curve(TOP_1.name)[-_RECENT_EVALUATIONS:]

    @property
    def recent_mean(self) -> float | None:
        """The mean of `recent_accuracies`, or None if there are fewer than two."""
        accuracies = [accuracy for _, accuracy in self.recent_accuracies]
        return statistics.fmean(accuracies) if len(accuracies) > 1 else None

    @property
    def images_per_sec(self) -> float | None:
        """The median, or None if nothing was trained."""
        rates = []
        for run in self.folds or [self]:
            rates += [rate for _, rate in run.curve("images_per_sec")]
        return statistics.median(rates) if rates else None

    @property
    def history(self) -> History:
        if self.folds:
            return _pooled_history([fold.history for fold in self.folds])
        return History(
            loss=self.curve("loss"),
            training_accuracy=self.curve(self.task_report.training_column),
            held_out_accuracy=self.curve(self.task_report.quality.name),
            ending=self.ending.how if self.ending else "",
            has_ended=self.steps >= (self.setting("train_steps") or 0),
        )

    @functools.cached_property
    def diagnosis(self) -> Diagnosis | None:
        """The verdict on the model. None for fake data, or if there is nothing to say."""
        if self.setting("data_dir") in FAKE_DATA:
            return None
        measured = self.headline or Measured(0, self.split)
        measured = dataclasses.replace(measured, split=self.split_label(measured))
        is_of_the_headline = self.mirrored is not None and self.mirrored.step == measured.step
        history = dataclasses.replace(
            self.history,
            mirrored_pairs=self.mirrored.pairs if self.mirrored and is_of_the_headline else (),
            slice_column=measured.slice_column,
            slices=measured.slices,
            advisor=self.advisor,
        )
        return self.task_report.diagnose(measured, history)


def _pooled_curve(curves: Sequence[Points]) -> Points:
    """Returns the points of all the curves, each by the fraction of its own run, since folds differ in length."""
    points = []
    for curve in curves:
        for step, value in curve:
            last_step, _ = curve[-1]
            points.append((step / max(last_step, 1), value))
    return sorted(points)


def _pooled_history(folds: Sequence[History]) -> History:
    """Returns the folds' training as one. Their held-out curves are of different images, and are left out."""
    endings = [fold.ending for fold in folds if fold.ending]
    return History(
        loss=_pooled_curve([fold.loss for fold in folds]),
        training_accuracy=_pooled_curve([fold.training_accuracy for fold in folds]),
        ending=endings[-1] if endings else "",  # No fold follows one that diverged.
        has_ended=all(fold.has_ended for fold in folds),
    )
