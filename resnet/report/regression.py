"""The report of a task whose labels are numbers: predicted against true, and the worst misses."""

import dataclasses
from collections.abc import Mapping, Sequence

import numpy as np

from resnet.common.storage import text_files
from resnet.report import charts, diagnosis, uncertainty
from resnet.report.advice import Advisor
from resnet.report.charts import Chart
from resnet.report.diagnosis import Diagnosis, Finding, History
from resnet.report.stored import Measured
from resnet.report.task_report import LOSS, GalleryImage, MakeGallery, Metric, Outcomes, TaskReport
from resnet.tasks.regression import METRICS, Regression, number_text
from resnet.tasks.scored import Scored

_R2 = Metric("r2", label="R²", title="R²", is_proportion=False)
_MAE = Metric("mae", label="MAE", title="mean absolute error", is_proportion=False, is_better_lower=True)
_MOST_PLOTTED_NUMBERS = 12
_MOST_PLOTTED_IMAGES = 600
_OVERFITTING_GAP = 0.15
_WIDE_INTERVAL = 0.2


@dataclasses.dataclass(frozen=True)
class NumberFigures:
    """One number's metrics. `points` has (true, predicted) for a sample of the images, with the worst among them."""

    name: str
    metrics: Mapping[str, float | None]
    points: Sequence[tuple[float, float]]


@dataclasses.dataclass(frozen=True)
class MeasuredImage:
    picture: str
    file: str
    label: str
    predicted: str
    heat: str = ""


@dataclasses.dataclass(frozen=True)
class RegressionEvaluation(Measured):
    """`r2_interval` is None where no label varies."""

    file_name = "regression.json"
    key_in_others = "regressions"

    numbers: Sequence[NumberFigures]
    r2_interval: tuple[float, float] | None
    sample: Sequence[MeasuredImage]
    mistakes: Sequence[MeasuredImage]


def _labels_and_values(scored: Scored) -> tuple[np.ndarray, np.ndarray]:
    assert scored.probabilities is not None, "the outputs of a regression are always kept"
    return scored.labels.astype(float), scored.probabilities


def _number_figures(name: str, labels: np.ndarray, values: np.ndarray, is_plotted: bool) -> NumberFigures:
    by_error = np.argsort(np.abs(values - labels))
    rows = by_error[np.unique(np.linspace(0, len(labels) - 1, _MOST_PLOTTED_IMAGES).astype(int))] if is_plotted else ()
    points = [(float(f"{labels[row]:.6g}"), float(f"{values[row]:.6g}")) for row in rows]
    return NumberFigures(name, {metric: measure(labels, values) for metric, measure in METRICS.items()}, points)


def _findings(measured: Measured, interval: tuple[float, float], history: History) -> dict[str, Finding | None]:
    r2 = measured.metrics[_R2.name]
    low, high = interval
    training_r2 = diagnosis.final_training_score(history)
    overfits = training_r2 is not None and training_r2 > max(r2 + _OVERFITTING_GAP, high)
    unlearnt = Finding("The model is no better than always answering the mean. Check the labels.", Advisor.stronger)
    overfitting = Finding(
        f"The model overfits: its R2 is {training_r2 or 0:.2f} on its training images, but {r2:.2f} on the "
        f"{measured.split} images. More images help most.",
        Advisor.regularised,
    )
    return {
        "diverged": diagnosis.diverged(history, Regression().chance_loss(1), has_learnt=low > 0),
        "no_better_than_the_mean": unlearnt if low <= 0 else None,
        "overfitting": overfitting if overfits else None,
        "still_rising": diagnosis.still_rising(history, measured.split, "R2", r2, lambda _: (high - low) / 4),
        "weak_slices": diagnosis.weak_slices(history),
        "too_few_images": diagnosis.too_few_images(measured.count, measured.split)
        if high - low > _WIDE_INTERVAL
        else None,
    }


class RegressionReport(TaskReport[RegressionEvaluation]):
    record_type = RegressionEvaluation
    template = "regression"
    headline_metrics = (_R2, LOSS)
    quality = _R2
    quality_title = "R²"
    training_column = Regression.train_metric_name
    paired_metric = _MAE

    def record(self, common: Measured, scored: Scored, class_names: Sequence[str]) -> RegressionEvaluation:
        labels, values = _labels_and_values(scored)
        numbers = [
            _number_figures(name, labels[:, index], values[:, index], index < _MOST_PLOTTED_NUMBERS)
            for index, name in enumerate(class_names)
        ]
        interval = uncertainty.r2_interval(labels, values) if _R2.name in scored.metrics else None
        return RegressionEvaluation(**vars(common), numbers=numbers, r2_interval=interval, sample=(), mistakes=())

    def with_pictures(
        self, record: RegressionEvaluation, scored: Scored, make_gallery: MakeGallery
    ) -> RegressionEvaluation:
        task = scored.task
        labels, values = _labels_and_values(scored)
        names = [figures.name for figures in record.numbers]
        misses = np.nan_to_num(np.abs(task.logits(values) - task.logits(labels)))
        gallery = make_gallery(misses.max(axis=1), misses.argmax(axis=1))

        def measured(image: GalleryImage) -> MeasuredImage:
            label, value = (task.in_words(rows[image.place], names) for rows in (labels, values))
            return MeasuredImage(image.picture, image.file, label, value, image.heat_map)

        sample = [measured(image) for image in gallery.sample]
        return dataclasses.replace(record, sample=sample, mistakes=[measured(image) for image in gallery.mistakes])

    def outcomes(self, scored: Scored, class_names: Sequence[str]) -> Outcomes:
        labels, values = _labels_and_values(scored)
        label_texts, value_texts = (
            [scored.task.in_words(row, class_names) for row in rows] for rows in (labels, values)
        )
        return Outcomes(label_texts, value_texts, np.abs(values - labels).mean(axis=1))

    def per_class_csv(self, record: RegressionEvaluation) -> str:
        """It has a row for each number."""
        rows: list[Sequence[object]] = [["name", *METRICS]]
        for figures in record.numbers:
            rows.append(
                [figures.name, *("" if value is None else round(value, 6) for value in figures.metrics.values())]
            )
        return "".join(map(text_files.csv_line, rows))

    def view(self, record: RegressionEvaluation) -> list[Chart | None]:
        """Returns a plot of each number."""
        return [charts.scatter_chart(f"{one.name}: predicted", one.points, across="true") for one in record.numbers]

    def diagnose(self, measured: Measured, history: History) -> Diagnosis | None:
        if not isinstance(measured, RegressionEvaluation) or measured.r2_interval is None:
            return super().diagnose(measured, history)
        low, high = measured.r2_interval
        summary = (
            f"It misses by {number_text(measured.metrics[_MAE.name])} on average, with an R2 of "
            f"{measured.metrics[_R2.name]:.3f} on {measured.count:,} {measured.split} images; on new ones like them, "
            f"expect {low:.2f} to {high:.2f}."
        )
        return diagnosis.with_advice(summary, _findings(measured, measured.r2_interval, history), history)
