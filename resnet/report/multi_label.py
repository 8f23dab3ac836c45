"""The report of a multi-label task: how well each tag is found, and which images have the worst tags."""

import dataclasses
import itertools
from collections.abc import Mapping, Sequence
from typing import ClassVar

import numpy as np

from resnet.report import class_figures, diagnosis, stored
from resnet.report.class_figures import ClassFigures
from resnet.report.diagnosis import ClassifierScores, Diagnosis, History
from resnet.report.stored import Measured
from resnet.report.task_report import LOSS, TOP_1, GalleryImage, MakeGallery, Metric, Outcomes, TaskReport
from resnet.tasks import metrics
from resnet.tasks.multi_label import FEWEST_IMAGES_FOR_A_THRESHOLD, MultiLabel
from resnet.tasks.scored import Scored

_MAP = Metric("mean_average_precision", label="mAP", title="mAP")
_MAX_TAGS_IN_THE_TABLE = 200


@dataclasses.dataclass(frozen=True)
class TagFigures(ClassFigures):
    """`average_precision` is None for a tag that no image has."""

    threshold: float
    average_precision: float | None


@dataclasses.dataclass(frozen=True)
class TaggedImage:
    """The tags that an image was rightly given, wrongly given, and not given though it has them."""

    picture: str
    file: str
    right: Sequence[str]
    extra: Sequence[str]
    missed: Sequence[str]
    heat: str = ""


@dataclasses.dataclass(frozen=True)
class MultiLabelEvaluation(Measured):
    file_name = "tagging.json"
    key_in_others = "taggings"

    tags: Sequence[TagFigures]
    sample: Sequence[TaggedImage]
    mistakes: Sequence[TaggedImage]


@dataclasses.dataclass(frozen=True)
class _TagAnswers:
    """Each array has a row for each image, and a column for each tag."""

    probabilities: np.ndarray
    is_true: np.ndarray
    is_given: np.ndarray
    thresholds: Sequence[float]


def _answers(scored: Scored) -> _TagAnswers:
    assert isinstance(scored.task, MultiLabel)
    assert scored.probabilities is not None, "the outputs of a multi-label task are always kept"
    return _TagAnswers(
        probabilities=scored.probabilities,
        is_true=scored.labels > 0,
        is_given=scored.task.is_given(scored.probabilities),
        thresholds=scored.task.thresholds_in_force(scored.probabilities.shape[1]),
    )


def _tag_figures(answers: _TagAnswers, tag: int, name: str) -> TagFigures:
    is_true = answers.is_true[:, tag]
    is_given = answers.is_given[:, tag]
    return TagFigures(
        class_id=tag,
        name=name,
        examples=int(is_true.sum()),
        predicted=int(is_given.sum()),
        correct=int((is_true & is_given).sum()),
        threshold=answers.thresholds[tag],
        average_precision=metrics.average_precision(is_true, answers.probabilities[:, tag]),
    )


def _loose_thresholds(measured: Measured, tags: Sequence[TagFigures]) -> list[str]:
    """Returns the tags whose thresholds rest on few images. A test split tells nothing of those for the best F1."""
    points = {shown.class_name: shown.point for shown in measured.points}
    loose = [name for name, point in points.items() if point.is_loose]
    if measured.split != "test":
        loose += [tag.name for tag in tags if tag.examples < FEWEST_IMAGES_FOR_A_THRESHOLD and tag.name not in points]
    return loose


class MultiLabelReport(TaskReport[MultiLabelEvaluation]):
    record_type = MultiLabelEvaluation
    template = "multi_label"
    headline_metrics = (_MAP, TOP_1, LOSS)
    charted_metrics: ClassVar[Mapping[str, Metric]] = {"Mean average precision": _MAP}
    unlisted_metrics = ("top_5_accuracy",)
    paired_metric = Metric("all_tags_right", label="all tags right", title="images with all tags right")

    def record(self, common: Measured, scored: Scored, class_names: Sequence[str]) -> MultiLabelEvaluation:
        answers = _answers(scored)
        has_every_tag_right = (answers.is_true == answers.is_given).all(axis=1)
        common = dataclasses.replace(common, hits=stored.pack_hits(has_every_tag_right))
        tags = [_tag_figures(answers, tag, name) for tag, name in enumerate(class_names)]
        return MultiLabelEvaluation(**vars(common), tags=tags, sample=(), mistakes=())

    def with_pictures(
        self, record: MultiLabelEvaluation, scored: Scored, make_gallery: MakeGallery
    ) -> MultiLabelEvaluation:
        answers = _answers(scored)
        names = np.array([figures.name for figures in record.tags])
        distance = np.abs(scored.labels - answers.probabilities)
        wrongness = np.where(answers.is_given == answers.is_true, 0.0, distance)
        gallery = make_gallery(wrongness.max(axis=1), wrongness.argmax(axis=1))

        def tagged(example: GalleryImage) -> TaggedImage:
            is_true = answers.is_true[example.place]
            is_given = answers.is_given[example.place]
            return TaggedImage(
                picture=example.picture,
                file=example.file,
                right=names[is_true & is_given].tolist(),
                extra=names[~is_true & is_given].tolist(),
                missed=names[is_true & ~is_given].tolist(),
                heat=example.heat_map,
            )

        sample = [tagged(example) for example in gallery.sample]
        mistakes = [tagged(example) for example in gallery.mistakes]
        return dataclasses.replace(record, sample=sample, mistakes=mistakes)

    def outcomes(self, scored: Scored, class_names: Sequence[str]) -> Outcomes:
        answers = _answers(scored)

        def in_words(rows: np.ndarray) -> list[str]:
            return ["; ".join(sorted(itertools.compress(class_names, row))) or "no tag" for row in rows]

        errors = (answers.is_true != answers.is_given).any(axis=1).astype(float)
        return Outcomes(in_words(answers.is_true), in_words(answers.is_given), errors)

    def per_class_csv(self, record: MultiLabelEvaluation) -> str:
        return class_figures.as_csv(record.tags, extra_columns=("threshold", "average_precision"))

    def view(self, record: MultiLabelEvaluation) -> list[ClassFigures]:
        """Returns the rows of the table of tags."""
        return class_figures.worst_first(record.tags)[:_MAX_TAGS_IN_THE_TABLE]

    def diagnose(self, measured: Measured, history: History) -> Diagnosis | None:
        if TOP_1.name not in measured.metrics:
            return super().diagnose(measured, history)
        tags = measured.tags if isinstance(measured, MultiLabelEvaluation) else ()
        held_out = ClassifierScores(
            accuracy=measured.metrics[TOP_1.name],
            count=measured.count,
            split=measured.split,
            chance_loss=MultiLabel().chance_loss(max(len(tags), 2)),
            accuracy_phrase="The likeliest tag is right for",
            classes=tags,
            loose_thresholds=_loose_thresholds(measured, tags),
        )
        return diagnosis.diagnose_classifier(held_out, history)
