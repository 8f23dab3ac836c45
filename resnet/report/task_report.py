"""What the report shows of an evaluation, for a task of any kind. `task_reports` lists the kinds that show more."""

import dataclasses
from collections.abc import Callable, Mapping, Sequence
from typing import Any, ClassVar, Generic, NamedTuple

import numpy as np

from resnet.report import diagnosis
from resnet.report.diagnosis import Diagnosis, History
from resnet.report.stored import AnyMeasured, Measured
from resnet.tasks.regression import number_text
from resnet.tasks.scored import Scored


@dataclasses.dataclass(frozen=True)
class Metric:
    """`name` is the logs', `label` is for a card, and `title` is for a sentence."""

    name: str
    label: str
    title: str
    is_proportion: bool = True
    is_better_lower: bool = False

    def text(self, value: float | None) -> str:
        if value is None:
            return "n/a"
        return f"{value:.1%}" if self.is_proportion else number_text(value)


LOSS = Metric("loss", label="loss", title="loss", is_proportion=False, is_better_lower=True)
TOP_1 = Metric("top_1_accuracy", label="top-1", title="top-1 accuracy")


@dataclasses.dataclass(frozen=True)
class GalleryImage:
    """An image that the page shows, with its place in the split. A picture that could not be made is empty."""

    place: int
    file: str
    picture: str
    heat_map: str = ""


@dataclasses.dataclass(frozen=True)
class Gallery:
    """An even sample of the images, and the worst mistakes."""

    sample: Sequence[GalleryImage]
    mistakes: Sequence[GalleryImage]


# Takes two arrays with a value for each image: how wrong its answer is, with 0 for a right one; and the output that its
# heat map should explain.
MakeGallery = Callable[[np.ndarray, np.ndarray], Gallery]


class Outcomes(NamedTuple):
    """For each image: its label and the answer, in words; and how wrong that is, as `Task.error` says."""

    labels: Sequence[str]
    answers: Sequence[str]
    errors: np.ndarray


class TaskReport(Generic[AnyMeasured]):
    """By itself it shows an evaluation's metrics, and no more. A subclass overrides what it has to add."""

    # What `record` returns. It names the evaluation's file.
    record_type: ClassVar[type[Measured]] = Measured
    # Has the macro `section(record, view, source)`, which gets what `view` returns. None for no section.
    template: ClassVar[str | None] = None
    # The first of these that an evaluation has leads its card, and ranks runs.
    headline_metrics: ClassVar[tuple[Metric, ...]] = (LOSS,)
    # By their titles, the metrics that get a chart beside those of the accuracy and the loss.
    charted_metrics: ClassVar[Mapping[str, Metric]] = {}
    # Metrics that the card leaves out of its list.
    unlisted_metrics: ClassVar[tuple[str, ...]] = ()
    # Whether a card gives the mean top-1 accuracy of the last few evaluations.
    shows_recent_mean: ClassVar[bool] = False
    # The metric that training logs too, the title of its chart, and its column there.
    quality: ClassVar[Metric] = TOP_1
    quality_title: ClassVar[str] = "Accuracy"
    training_column: ClassVar[str] = "train_accuracy"
    # What runs are compared by, on the images that they share: the mean of the errors, or for a proportion 1 less that.
    paired_metric: ClassVar[Metric] = TOP_1

    def headline_metric(self, metrics: Mapping[str, float]) -> Metric:
        """Returns the first headline metric that is among `metrics`, or else the loss."""
        for metric in self.headline_metrics:
            if metric.name in metrics:
                return metric
        return LOSS

    def listed_metrics(self, metrics: Mapping[str, float]) -> list[str]:
        """Returns the names of those that a card lists under its headline."""
        unlisted = {"num_examples", *self.unlisted_metrics}
        unlisted.update(metric.name for metric in self.headline_metrics)
        return [name for name in metrics if name not in unlisted]

    def record(self, common: Measured, scored: Scored, class_names: Sequence[str]) -> Measured:
        """Returns what is stored of an evaluation, as yet without pictures. `common` is what every task stores."""
        return common

    def with_pictures(self, record: AnyMeasured, scored: Scored, make_gallery: MakeGallery) -> AnyMeasured:
        return record

    def outcomes(self, scored: Scored, class_names: Sequence[str]) -> Outcomes | None:
        """Returns None if the task's answers cannot be compared image by image."""
        return None

    def per_class_csv(self, record: AnyMeasured) -> str | None:
        """Returns the text of per_class.csv, or None if the task has no classes."""
        return None

    def view(self, record: AnyMeasured) -> Any:
        """Returns whatever the template needs beside the record."""
        return None

    def card_note(self, measured: Measured, num_classes: int | None) -> str:
        """Returns a few words more for the card. `measured` may be a plain Measured, made from the logs."""
        return ""

    def diagnose(self, measured: Measured, history: History) -> Diagnosis | None:
        """Returns the verdict on the model, or None if there is nothing to say. `measured` is as for `card_note`."""
        return diagnosis.diagnose_training(history)
