"""The verdict on a model: what is wrong with it, in plain sentences, and the next thing to try."""

import dataclasses
import functools
import statistics
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import NamedTuple

from resnet.common.base import console
from resnet.common.base.errors import short_list
from resnet.common.storage import files, text_files
from resnet.report.advice import Advice, Advisor
from resnet.report.charts import Points
from resnet.report.class_figures import ClassFigures
from resnet.report.confusion import ConfusedPair
from resnet.report.stored import SliceFigures
from resnet.report.uncertainty import standard_error, wilson_interval

FORMAT_VERSION = 1
FILE_NAME = "diagnosis.json"

_Z_95_ONE_SIDED = 1.64
_OVERFITTING_GAP = 0.1
_WEAK_RECALL_GAP = 0.2
_WIDE_INTERVAL = 0.1
_CLEAR_HELD_OUT_RISE = 0.02
_CLEAR_TRAINING_RISE = 0.05
_NEARLY_PERFECT = 0.99
_OFTEN_CONFUSED = 0.2  # Of a class's images.
_RARE = 0.75  # Of the mean class's images.
_MIN_EVALUATIONS_FOR_A_TREND = 3
_MIN_IMAGES_TO_JUDGE = 4
_MAX_NAMED = 3


@dataclasses.dataclass(frozen=True)
class History:
    """How training went. `ending` is empty, "stopped early" or "diverged".

    In regression the two accuracies are R². `slices` are those of the evaluation that is judged.
    """

    loss: Points = ()
    training_accuracy: Points = ()
    held_out_accuracy: Points = ()
    ending: str = ""
    has_ended: bool = True
    mirrored_pairs: Sequence[tuple[str, str]] = ()
    slice_column: str = ""
    slices: Sequence[SliceFigures] = ()
    advisor: Advisor | None = None  # None for a folder without settings.


@dataclasses.dataclass(frozen=True)
class ClassifierScores:
    """How a classifier did on `count` images of `split`.

    `chance_loss` is the loss of a model that guesses. `accuracy_phrase` leads up to the accuracy in the summary.
    """

    accuracy: float
    count: int
    split: str
    chance_loss: float
    accuracy_phrase: str
    classes: Sequence[ClassFigures] = ()
    confused_pairs: Sequence[ConfusedPair] = ()
    loose_thresholds: Sequence[str] = ()  # The classes that have them.
    has_operating_point: bool = False


@dataclasses.dataclass(frozen=True)
class Diagnosis:
    """`findings` has a few sentences by the name of each fault, which end in its entry in `commands`."""

    summary: str
    findings: dict[str, str]
    commands: dict[str, str] = dataclasses.field(default_factory=dict)

    def show(self) -> None:
        texts = [text for text in (self.summary, *self.findings.values()) if text]
        lines = [("Model", texts[0])]
        lines += [("Next", text) for text in texts[1:]]
        console.titled(lines)

    def write(self, model_dir: str) -> None:
        text_files.write_json(files.join(model_dir, FILE_NAME), FORMAT_VERSION, self)


def _mean_between(curve: Points, start: float, end: float) -> float | None:
    """Returns the curve's mean between two fractions of its length, or None if it has no point there."""
    if not curve:
        return None
    last_step, _ = curve[-1]
    values = [value for step, value in curve if start * last_step < step <= end * last_step]
    return statistics.fmean(values) if values else None


def _unbeaten_class(held_out: ClassifierScores) -> ClassFigures | None:
    """Returns the commonest class if always answering it would do about as well as the model, and else None."""
    if not held_out.classes:
        return None
    commonest = max(held_out.classes, key=lambda figures: figures.examples)
    baseline = commonest.examples / held_out.count
    margin = min(_Z_95_ONE_SIDED * standard_error(baseline, held_out.count), (1 - baseline) / 2)
    if baseline < 1 and held_out.accuracy <= baseline + margin:
        return commonest
    return None


class Finding(NamedTuple):
    """A fault in a few sentences, and the remedy that an Advisor has for it."""

    text: str
    remedy: Callable[[Advisor], Advice]


# Each check below returns its finding, or None if the model does not have that fault.

_NOT_A_NUMBER = Finding("Training diverged: the loss or a weight stopped being a number.", Advisor.lower_rate)


def diverged(history: History, chance_loss: float, has_learnt: bool) -> Finding | None:
    if history.ending == "diverged":
        return _NOT_A_NUMBER
    peak = max((loss for _, loss in history.loss), default=0)
    if has_learnt or peak <= 5 * chance_loss + 5:
        return None
    rise = f"the loss rose to {peak:,.3g}, where a guess has {chance_loss:.2g}"
    return Finding(f"Training diverged: {rise}.", Advisor.lower_rate)


def _diverged(held_out: ClassifierScores, history: History) -> Finding | None:
    return diverged(history, held_out.chance_loss, has_learnt=_unbeaten_class(held_out) is None)


def _mirrored_classes(held_out: ClassifierScores, history: History) -> Finding | None:
    if not history.mirrored_pairs:
        return None
    pairs = short_list((f"{first} and {second}" for first, second in history.mirrored_pairs), _MAX_NAMED)
    text = f"Mirroring destroys the label: {pairs} look like each other's mirror images, and the run mirrors images."
    return Finding(text, Advisor.unmirrored)


def _no_better_than_commonest_class(held_out: ClassifierScores, history: History) -> Finding | None:
    commonest = _unbeaten_class(held_out)
    if commonest is None:
        return None
    text = (
        f"The model is no better than always answering {commonest.name}, the commonest class, which would get "
        f"{commonest.examples / held_out.count:.1%}. Check the images and labels in the report."
    )
    return Finding(text, Advisor.stronger)


def _overfitting(held_out: ClassifierScores, history: History) -> Finding | None:
    training_accuracy = final_training_score(history)
    if training_accuracy is None:
        return None
    accuracy = held_out.accuracy
    if history.held_out_accuracy:  # Like the training accuracy, its last point is of the end of the run.
        _, accuracy = history.held_out_accuracy[-1]
    if training_accuracy - accuracy <= max(_OVERFITTING_GAP, 2 * standard_error(accuracy, held_out.count)):
        return None
    text = (
        f"The model overfits: it gets {training_accuracy:.0%} of its training images right, but {accuracy:.0%} of the "
        f"{held_out.split} images. More images help most. Wrong labels do this too, and an audit finds them."
    )
    return Finding(text, Advisor.regularised)


def final_training_score(history: History) -> float | None:
    """Returns the mean over the last fifth of the run, or None if it logged none."""
    return _mean_between(history.training_accuracy, 0.8, 1.0)


def _held_out_rise(curve: Points, noise: Callable[[float], float]) -> tuple[float, float] | None:
    """Returns the score before and after the last fifth of the run, or None unless it clearly rose to its best."""
    last_step, final = curve[-1]
    earlier = curve[:-1]
    before = max((accuracy for step, accuracy in earlier if step <= 0.8 * last_step), default=final)
    is_clear = final - before > max(_CLEAR_HELD_OUT_RISE, noise(before))
    is_best = all(final >= accuracy for _, accuracy in earlier)
    if is_clear and is_best and final < _NEARLY_PERFECT:
        return before, final
    return None


def _training_rise(curve: Points) -> tuple[float, float] | None:
    """Returns the mean score in each of the last two fifths of the run, or None unless it clearly rose."""
    before = _mean_between(curve, 0.6, 0.8)
    final = _mean_between(curve, 0.8, 1.0)
    if before and final and final - before > _CLEAR_TRAINING_RISE:
        return before, final
    return None


def still_rising(
    history: History, split: str, metric: str, score: float, noise: Callable[[float], float]
) -> Finding | None:
    """`score` is the held-out `metric`, which is 1 at best. `noise` gives the standard error of such a score."""
    if history.ending or not history.has_ended:
        return None
    if len(history.held_out_accuracy) >= _MIN_EVALUATIONS_FOR_A_TREND:
        rise = _held_out_rise(history.held_out_accuracy, noise)
    else:
        split = "training"
        rise = _training_rise(history.training_accuracy) if score < _NEARLY_PERFECT else None
    if rise is None:
        return None
    before, final = rise
    return Finding(
        f"The {split} {metric} was still rising at the end, from {before:.1%} to {final:.1%}.", Advisor.longer
    )


def _still_rising(held_out: ClassifierScores, history: History) -> Finding | None:
    noise = functools.partial(standard_error, count=held_out.count)
    return still_rising(history, held_out.split, "accuracy", held_out.accuracy, noise)


def _weak_classes(held_out: ClassifierScores, history: History) -> Finding | None:
    judged = [figures for figures in held_out.classes if figures.examples >= _MIN_IMAGES_TO_JUDGE]
    all_examples = sum(figures.examples for figures in judged)
    all_correct = sum(figures.correct for figures in judged)
    weak = []
    for figures in judged:
        recall = figures.correct / figures.examples
        recall_of_the_rest = (all_correct - figures.correct) / max(all_examples - figures.examples, 1)
        _, recall_at_best = wilson_interval(recall, figures.examples)
        if recall < recall_of_the_rest - _WEAK_RECALL_GAP and recall_at_best < recall_of_the_rest:
            weak.append(figures)
    if not weak or held_out.has_operating_point:  # That trades one class's recall for the others', on purpose.
        return None
    weak.sort(key=lambda figures: figures.correct / figures.examples)
    descriptions = [f"{figures.name} ({figures.correct:,} of {figures.examples:,} found)" for figures in weak]
    title = "Weak class" if len(weak) == 1 else "Weak classes"
    is_rare = weak[0].examples < _RARE * all_examples / len(judged)
    text = f"{title}: {short_list(descriptions, _MAX_NAMED)}. More images of these help most."
    return Finding(text, Advisor.balanced if is_rare else Advisor.stronger)


def _confused_pairs(held_out: ClassifierScores, history: History) -> Finding | None:
    descriptions = [
        f"{pair.true.name} is taken for {pair.predicted.name} {pair.count:,} times in {pair.true.examples:,}"
        for pair in held_out.confused_pairs
        if pair.count >= max(_MIN_IMAGES_TO_JUDGE, _OFTEN_CONFUSED * pair.true.examples)
    ]
    if not descriptions or held_out.has_operating_point:
        return None
    text = (
        f"Confused: {short_list(descriptions, _MAX_NAMED)}. See them among the report's mistakes: if you cannot tell "
        "them apart either, no model will."
    )
    return Finding(text, Advisor.finer)


def describe_weak_slices(column: str, slices: Sequence[SliceFigures]) -> str:
    """Returns a sentence on the slices that are worse beyond chance, or an empty text."""
    descriptions = []
    for figures in slices:
        if figures.is_worse:
            metric, value = next(iter(figures.metrics.items()))
            descriptions.append(f"{figures.name} ({metric} {value:.3g} on {figures.count:,} images)")
    if not descriptions:
        return ""
    return f"It does worse, beyond chance, where {column} is {short_list(descriptions, _MAX_NAMED)}."


def weak_slices(history: History) -> Finding | None:
    text = describe_weak_slices(history.slice_column, history.slices)
    return Finding(text, lambda advisor: advisor.with_more_images("More images of that kind help")) if text else None


def _loose_thresholds(held_out: ClassifierScores, history: History) -> Finding | None:
    if not held_out.loose_thresholds:
        return None
    text = f"Too few held-out images have {short_list(held_out.loose_thresholds, _MAX_NAMED)} to set a threshold by."
    return Finding(text, Advisor.measured_closely)


def too_few_images(count: int, split: str) -> Finding:
    text = f"{count:,} {split} images are too few to measure it closely, or to choose between similar models."
    return Finding(text, Advisor.measured_closely)


def _too_few_images(held_out: ClassifierScores, history: History) -> Finding | None:
    low, high = wilson_interval(held_out.accuracy, held_out.count)
    return too_few_images(held_out.count, held_out.split) if high - low > _WIDE_INTERVAL else None


# By their names in diagnosis.json, the gravest first.
_CHECKS: dict[str, Callable[[ClassifierScores, History], Finding | None]] = {
    "diverged": _diverged,
    "mirrored_classes": _mirrored_classes,
    "no_better_than_commonest_class": _no_better_than_commonest_class,
    "overfitting": _overfitting,
    "still_rising": _still_rising,
    "weak_classes": _weak_classes,
    "confused_pairs": _confused_pairs,
    "weak_slices": lambda held_out, history: weak_slices(history),
    "loose_thresholds": _loose_thresholds,
    "too_few_images": _too_few_images,
}
# After one of these faults, only those beside it are worth a word.
_STILL_RELEVANT_AFTER = {
    "diverged": (),
    "mirrored_classes": ("too_few_images",),
    "no_better_than_commonest_class": ("overfitting", "too_few_images"),
    "no_better_than_the_mean": ("overfitting", "too_few_images"),
}


def with_advice(summary: str, found: Mapping[str, Finding | None], history: History) -> Diagnosis:
    """Returns the diagnosis of the findings that are worth a word. `found` has the gravest first."""
    findings = {}
    commands = {}
    relevant: Collection[str] = found
    for name, finding in found.items():
        if finding is None or name not in relevant:
            continue
        relevant = _STILL_RELEVANT_AFTER.get(name, relevant)
        findings[name] = finding.text
        if history.advisor:
            advice = finding.remedy(history.advisor)
            findings[name] += f" {advice.text}:\n  {advice.command}"
            commands[name] = advice.command
    return Diagnosis(summary if findings else f"{summary} No fault stands out.", findings, commands)


def diagnose_training(history: History) -> Diagnosis | None:
    """Returns what can be said without an accuracy: that training diverged. None if it did not."""
    return with_advice("", {"diverged": _NOT_A_NUMBER}, history) if history.ending == "diverged" else None


def diagnose_classifier(held_out: ClassifierScores, history: History) -> Diagnosis:
    low, high = wilson_interval(held_out.accuracy, held_out.count)
    summary = (
        f"{held_out.accuracy_phrase} {held_out.accuracy:.1%} of {held_out.count:,} {held_out.split} images; "
        f"on new ones like them, expect {low:.0%} to {high:.0%}."
    )
    return with_advice(summary, {name: check(held_out, history) for name, check in _CHECKS.items()}, history)
