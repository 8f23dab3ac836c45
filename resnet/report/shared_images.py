"""Holds runs against each other on the images that they all scored, with the same labels."""

import dataclasses
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from resnet.common.storage import files
from resnet.images import reading
from resnet.report import thumbnails, uncertainty
from resnet.report.runs import Run
from resnet.report.task_report import Metric

_MOST_SHOWN = 60


class _Scored(NamedTuple):
    answer: str
    error: float
    root: str
    file: str


@dataclasses.dataclass(frozen=True)
class Disagreement:
    """`answers` has each run's name and answer, and whether another's is better. `picture` may be empty."""

    picture: str
    file: str
    label: str
    answers: Sequence[tuple[str, str, bool]]


@dataclasses.dataclass(frozen=True)
class SharedImages:
    """`scores` is by the run's name, the best first."""

    count: int
    metric: Metric
    scores: dict[str, float]
    sentence: str
    disagreement_count: int = 0
    disagreements: Sequence[Disagreement] = ()


def _by_image_and_label(run: Run) -> dict[tuple[str, str], _Scored]:
    scored = {}
    for kept in run.answers:
        names = kept.files or [""] * len(kept.images)
        for image, label, answer, error, file in zip(
            kept.images, kept.labels, kept.answers, kept.errors, names, strict=True
        ):
            scored[image, label] = _Scored(answer, error, kept.root, file)
    return scored


def _p_value_text(p_value: float) -> str:
    if p_value < 0.001:
        return "under 0.1%"
    return f"{p_value:.1%}" if p_value < 0.1 else f"{p_value:.0%}"


def verdict(errors: dict[str, np.ndarray], metric: Metric) -> SharedImages:
    """Returns the ranking of runs that have these errors on the same images. It opens with what the evidence allows."""
    ranked = sorted(errors, key=lambda name: errors[name].mean())
    scores = {name: float(1 - errors[name].mean() if metric.is_proportion else errors[name].mean()) for name in ranked}
    best, second = ranked[:2]
    differences = errors[second] - errors[best]
    won = int((differences > 0).sum())
    lost = int((differences < 0).sum())
    if metric.is_proportion:
        p_value = uncertainty.paired_p_value(won, lost)
        evidence = f"{best} alone is right on {won:,}, and {second} alone on {lost:,}"
    else:
        p_value = uncertainty.paired_mean_p_value(differences)
        evidence = f"{best} is closer on {won:,}, and {second} on {lost:,}"
    figures = f"{metric.title} {metric.text(scores[best])} against {metric.text(scores[second])}"
    figures += f", on the same {len(differences):,} images"
    if p_value < uncertainty.SIGNIFICANCE_LEVEL:
        chance = f"equally good models differ so much {_p_value_text(p_value)} of the time"
        sentence = f"{best} is better than {second}: {figures}. {evidence}: that is more than noise ({chance})."
    else:
        sentence = f"No difference shows between {best} and {second}: {figures}. {evidence}, which could be noise."
    return SharedImages(len(differences), metric, scores, sentence)


def _picture(answers: Sequence[_Scored]) -> str:
    """Returns it from the first run whose data is still where it was, or an empty text."""
    for scored in answers:
        try:
            if scored.root and scored.file:
                return thumbnails.from_file_content(reading.read(files.join(scored.root, scored.file)))
        except reading.BadImageError:
            continue
    return ""


def compare(runs: Sequence[Run]) -> SharedImages | None:
    """Returns None if the runs are of different tasks, or share no image."""
    by_run = {run.name: _by_image_and_label(run) for run in runs}
    first, *others = by_run.values()
    shared = [key for key in first if all(key in other for other in others)]
    if not (shared and others) or len({type(run.task_report) for run in runs}) > 1:
        return None
    errors = {name: np.array([scored[key].error for key in shared]) for name, scored in by_run.items()}
    spread = np.ptp(list(errors.values()), axis=0)
    differing = [
        place for place, key in enumerate(shared) if any(other[key].answer != first[key].answer for other in others)
    ]
    disagreements = []
    for place in sorted(differing, key=lambda place: -spread[place])[:_MOST_SHOWN]:
        answers = {name: scored[shared[place]] for name, scored in by_run.items()}
        least = 0 if runs[0].task_report.paired_metric.is_proportion else min(one.error for one in answers.values())
        said = [(name, one.answer, one.error > least) for name, one in answers.items()]
        _, label = shared[place]
        disagreements.append(Disagreement(_picture(list(answers.values())), first[shared[place]].file, label, said))
    ranking = verdict(errors, runs[0].task_report.paired_metric)
    return dataclasses.replace(ranking, disagreement_count=len(differing), disagreements=disagreements)
