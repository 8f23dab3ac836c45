"""The report of a task in which each image has one class: its confusion matrix, and its classes' figures."""

import dataclasses
from collections.abc import Sequence

import numpy as np
from PIL import Image

from resnet.report import class_figures, diagnosis, stored, thumbnails
from resnet.report.class_figures import ClassFigures
from resnet.report.confusion import ConfusedPair, Confusion
from resnet.report.diagnosis import ClassifierScores, Diagnosis, History
from resnet.report.stored import Measured
from resnet.report.task_report import LOSS, TOP_1, GalleryImage, MakeGallery, Outcomes, TaskReport
from resnet.tasks.scored import Scored
from resnet.tasks.single_label import PLAIN_ACCURACY, SingleLabel

_TOP_5 = "top_5_accuracy"
_MAX_PAIRS = 12
_MAX_MATRIX_SIDE = 16
_MAX_UNFOLDED_MATRIX_SIDE = 10
_MAX_OVERVIEW_SIDE = 250
_MAX_UNFOLDED_CLASSES = 20
_MAX_CLASSES = 2000
_BLUE = (47, 126, 216)
_RED = (225, 50, 50)


@dataclasses.dataclass(frozen=True)
class ClassifiedImage:
    """`picture` is empty where the data has none to show. `heat` is the same with its heat map."""

    picture: str
    file: str
    label: int
    predicted: int
    probability: float
    heat: str = ""


@dataclasses.dataclass(frozen=True)
class SingleLabelEvaluation(Measured):
    file_name = "evaluation.json"
    key_in_others = "evaluations"

    confusion: Confusion
    sample: Sequence[ClassifiedImage]
    mistakes: Sequence[ClassifiedImage]


@dataclasses.dataclass(frozen=True)
class ConfusionView:
    """As much of a confusion matrix as a page can hold.

    `matrix` has a class and its row of counts for the most confused classes. If those are not all, `overview` is a
    picture of the whole. `worst_classes` are in view, `more_classes` are folded away, and the rest are only counted.
    """

    pairs: Sequence[ConfusedPair]
    matrix: Sequence[tuple[ClassFigures, Sequence[int]]]
    is_unfolded: bool
    overview: str
    worst_classes: Sequence[ClassFigures]
    more_classes: Sequence[ClassFigures]
    classes_left_out: int


def _overview_picture(confusion: Confusion) -> str:
    """Returns the matrix in blue on the diagonal and red off it, transparent so that the page's colour shows."""
    opacity = confusion.normalized(_MAX_OVERVIEW_SIDE) ** 0.4  # The root keeps a small proportion in sight.
    is_diagonal = np.eye(len(opacity), dtype=bool)
    colours = np.where(is_diagonal[..., None], _BLUE, _RED)
    pixels = np.dstack([colours, 255 * opacity]).astype(np.uint8)
    return thumbnails.as_base64(Image.fromarray(pixels), lossless=True)


def _labels_and_predictions(scored: Scored) -> tuple[np.ndarray, np.ndarray]:
    return scored.examples[:, 0].astype(int), scored.examples[:, 1].astype(int)


class SingleLabelReport(TaskReport[SingleLabelEvaluation]):
    record_type = SingleLabelEvaluation
    template = "single_label"
    headline_metrics = (TOP_1, LOSS)
    unlisted_metrics = (_TOP_5,)
    shows_recent_mean = True

    def record(self, common: Measured, scored: Scored, class_names: Sequence[str]) -> SingleLabelEvaluation:
        labels, predicted = _labels_and_predictions(scored)
        common = dataclasses.replace(common, hits=stored.pack_hits(labels == predicted))
        confusion = Confusion.from_predictions(class_names, labels, predicted)
        return SingleLabelEvaluation(**vars(common), confusion=confusion, sample=(), mistakes=())

    def with_pictures(
        self, record: SingleLabelEvaluation, scored: Scored, make_gallery: MakeGallery
    ) -> SingleLabelEvaluation:
        labels, predicted = _labels_and_predictions(scored)
        confidence = np.nan_to_num(scored.examples[:, 2]).astype(float)
        # The 1 keeps a mistake apart from the right answers, even if it has no confidence.
        wrongness = np.where(labels == predicted, 0.0, 1.0 + confidence)
        gallery = make_gallery(wrongness, predicted)

        def classified(example: GalleryImage) -> ClassifiedImage:
            return ClassifiedImage(
                picture=example.picture,
                file=example.file,
                label=int(labels[example.place]),
                predicted=int(predicted[example.place]),
                probability=round(float(confidence[example.place]), 6),
                heat=example.heat_map,
            )

        sample = [classified(example) for example in gallery.sample]
        mistakes = [classified(example) for example in gallery.mistakes]
        return dataclasses.replace(record, sample=sample, mistakes=mistakes)

    def outcomes(self, scored: Scored, class_names: Sequence[str]) -> Outcomes:
        labels, predicted = _labels_and_predictions(scored)
        names = np.array(class_names, object)
        return Outcomes(names[labels].tolist(), names[predicted].tolist(), (labels != predicted).astype(float))

    def per_class_csv(self, record: SingleLabelEvaluation) -> str:
        return class_figures.as_csv(record.confusion.classes)

    def view(self, record: SingleLabelEvaluation) -> ConfusionView:
        confusion = record.confusion
        class_ids = confusion.most_confused(_MAX_MATRIX_SIDE)
        matrix_classes = [confusion.classes[class_id] for class_id in class_ids]
        is_whole_matrix = len(class_ids) == len(confusion.names)
        ranked = class_figures.worst_first(confusion.classes)
        return ConfusionView(
            pairs=confusion.confused_pairs[:_MAX_PAIRS],
            matrix=list(zip(matrix_classes, confusion.submatrix(class_ids), strict=True)),
            is_unfolded=len(confusion.names) <= _MAX_UNFOLDED_MATRIX_SIDE,
            overview="" if is_whole_matrix else _overview_picture(confusion),
            worst_classes=ranked[:_MAX_UNFOLDED_CLASSES],
            more_classes=ranked[_MAX_UNFOLDED_CLASSES:_MAX_CLASSES],
            classes_left_out=len(ranked[_MAX_CLASSES:]),
        )

    def card_note(self, measured: Measured, num_classes: int | None) -> str:
        """Returns the top-5 accuracy, unless five answers would cover every class."""
        if isinstance(measured, SingleLabelEvaluation):
            num_classes = len(measured.confusion.names)
        if _TOP_5 not in measured.metrics or (num_classes is not None and num_classes <= 5):
            return ""
        return f"top-5 {measured.metrics[_TOP_5]:.1%}"

    def diagnose(self, measured: Measured, history: History) -> Diagnosis | None:
        if TOP_1.name not in measured.metrics:
            return super().diagnose(measured, history)
        confusion = measured.confusion if isinstance(measured, SingleLabelEvaluation) else Confusion((), ())
        held_out = ClassifierScores(
            accuracy=measured.metrics.get(PLAIN_ACCURACY, measured.metrics[TOP_1.name]),
            count=measured.count,
            split=measured.split,
            chance_loss=SingleLabel().chance_loss(max(len(confusion.names), 2)),
            accuracy_phrase="The likeliest class is right for" if measured.points else "It is right on",
            classes=confusion.classes,
            confused_pairs=confusion.confused_pairs,
            loose_thresholds=[shown.class_name for shown in measured.points if shown.point.is_loose],
            has_operating_point=bool(measured.points),
        )
        return diagnosis.diagnose_classifier(held_out, history)
