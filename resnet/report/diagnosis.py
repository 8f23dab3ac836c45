"""The verdict on a model: what is wrong with it, in plain sentences, and the next thing to try."""

import dataclasses
import statistics
from collections.abc import Callable, Sequence

from resnet.common.base import console
from resnet.common.base.errors import short_list
from resnet.common.storage import files, text_files
from resnet.report.charts import Points
from resnet.report.class_figures import ClassFigures
from resnet.report.confusion import ConfusedPair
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
_MIN_EVALUATIONS_FOR_A_TREND = 3
_MIN_IMAGES_TO_JUDGE = 4
_MAX_NAMED = 3


@dataclasses.dataclass(frozen=True)
class History:
    """How training went. `ending` is empty, "stopped early" or "diverged"."""

    loss: Points = ()
    training_accuracy: Points = ()
    held_out_accuracy: Points = ()
    ending: str = ""
    has_ended: bool = True
    is_pretrained: bool = False
    is_cross_validation: bool = False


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


@dataclasses.dataclass(frozen=True)
class Diagnosis:
    """`findings` has a few sentences by the name of each fault. It is empty for a healthy model."""

    summary: str
    findings: dict[str, str]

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


# Each check below returns its finding, or an empty string if the model does not have that fault.

_LOWER_THE_RATE = (
    "Train again in a new --model_dir with a tenth of the learning rate, or let --mode=find_lr suggest one."
)
_NOT_A_NUMBER = f"Training diverged: the loss or a weight stopped being a number. {_LOWER_THE_RATE}"


def _diverged(held_out: ClassifierScores, history: History) -> str:
    if history.ending == "diverged":
        return _NOT_A_NUMBER
    if not history.loss or _unbeaten_class(held_out) is None:
        return ""
    peak = max(loss for _, loss in history.loss)
    if peak > 5 * held_out.chance_loss + 5:
        rise = f"the loss rose to {peak:,.3g}, where a guess has {held_out.chance_loss:.2g}"
        return f"Training diverged: {rise}. {_LOWER_THE_RATE}"
    return ""


def _no_better_than_commonest_class(held_out: ClassifierScores, history: History) -> str:
    commonest = _unbeaten_class(held_out)
    if commonest is None:
        return ""
    remedies = "try --mode=find_lr, or train for longer"
    if not history.is_pretrained:
        remedies = f"start from configs/finetune_dinov2.yaml, {remedies}"
    return (
        f"The model is no better than always answering {commonest.name}, the commonest class, which would get "
        f"{commonest.examples / held_out.count:.1%}. Check the images and labels with --preview; then {remedies}."
    )


def _overfitting(held_out: ClassifierScores, history: History) -> str:
    training_accuracy = _mean_between(history.training_accuracy, 0.8, 1.0)
    if training_accuracy is None:
        return ""
    accuracy = held_out.accuracy
    if history.held_out_accuracy:  # Like the training accuracy, its last point is of the end of the run.
        _, accuracy = history.held_out_accuracy[-1]
    if training_accuracy - accuracy <= max(_OVERFITTING_GAP, 2 * standard_error(accuracy, held_out.count)):
        return ""
    if history.is_pretrained:
        remedy = "--augment_name=randaugment or a higher --weight_decay"
    else:
        remedy = "pretrained weights (configs/finetune_dinov2.yaml)"
    return (
        f"The model overfits: it gets {training_accuracy:.0%} of its training images right, but {accuracy:.0%} of the "
        f"{held_out.split} images. More images help most; else try {remedy}. Wrong labels do this too, and "
        "--mode=audit finds them."
    )


def _held_out_rise(curve: Points, count: int) -> tuple[float, float] | None:
    """Returns the accuracy before and after the last fifth of the run, or None unless it clearly rose to its best."""
    last_step, final = curve[-1]
    earlier = curve[:-1]
    before = max((accuracy for step, accuracy in earlier if step <= 0.8 * last_step), default=final)
    is_clear = final - before > max(_CLEAR_HELD_OUT_RISE, standard_error(before, count))
    is_best = all(final >= accuracy for _, accuracy in earlier)
    if is_clear and is_best and final < _NEARLY_PERFECT:
        return before, final
    return None


def _training_rise(curve: Points) -> tuple[float, float] | None:
    """Returns the mean accuracy in each of the last two fifths of the run, or None unless it clearly rose."""
    before = _mean_between(curve, 0.6, 0.8)
    final = _mean_between(curve, 0.8, 1.0)
    if before and final and final - before > _CLEAR_TRAINING_RISE:
        return before, final
    return None


def _still_rising(held_out: ClassifierScores, history: History) -> str:
    if history.ending or not history.has_ended:
        return ""
    if len(history.held_out_accuracy) >= _MIN_EVALUATIONS_FOR_A_TREND:
        curve_name = held_out.split
        rise = _held_out_rise(history.held_out_accuracy, held_out.count)
    else:
        curve_name = "training"
        rise = _training_rise(history.training_accuracy) if held_out.accuracy < _NEARLY_PERFECT else None
    if rise is None:
        return ""
    before, final = rise
    return (
        f"The {curve_name} accuracy was still rising at the end, from {before:.1%} to {final:.1%}. "
        "Train for longer: try twice the --train_epochs."
    )


def _weak_classes(held_out: ClassifierScores, history: History) -> str:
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
    if not weak:
        return ""
    weak.sort(key=lambda figures: figures.correct / figures.examples)
    descriptions = [f"{figures.name} ({figures.correct:,} of {figures.examples:,} found)" for figures in weak]
    title = "Weak class" if len(weak) == 1 else "Weak classes"
    return (
        f"{title}: {short_list(descriptions, _MAX_NAMED)}. "
        "Add images of these, or if they are rare, try --class_weights=balanced."
    )


def _confused_pairs(held_out: ClassifierScores, history: History) -> str:
    descriptions = [
        f"{pair.true.name} is taken for {pair.predicted.name} {pair.count:,} times in {pair.true.examples:,}"
        for pair in held_out.confused_pairs
        if pair.count >= max(_MIN_IMAGES_TO_JUDGE, _OFTEN_CONFUSED * pair.true.examples)
    ]
    if not descriptions:
        return ""
    return (
        f"Confused: {short_list(descriptions, _MAX_NAMED)}. See them among the report's mistakes: if you cannot tell "
        "them apart either, merge the classes. Else try a larger --image_size."
    )


def _too_few_images(held_out: ClassifierScores, history: History) -> str:
    low, high = wilson_interval(held_out.accuracy, held_out.count)
    if high - low <= _WIDE_INTERVAL:
        return ""
    if history.is_cross_validation:
        remedy = "Together the folds score every image; beyond that, only more labelled images help."
    else:
        remedy = "Hold more out with --validation_split, or use them all with --num_folds=5."
    return (
        f"{held_out.count:,} {held_out.split} images are too few to measure it closely, or to choose between similar "
        f"models. {remedy}"
    )


# By their names in diagnosis.json, the gravest first.
_CHECKS: dict[str, Callable[[ClassifierScores, History], str]] = {
    "diverged": _diverged,
    "no_better_than_commonest_class": _no_better_than_commonest_class,
    "overfitting": _overfitting,
    "still_rising": _still_rising,
    "weak_classes": _weak_classes,
    "confused_pairs": _confused_pairs,
    "too_few_images": _too_few_images,
}
# After one of these faults, only those beside it are worth a word.
_STILL_RELEVANT_AFTER = {
    "diverged": (),
    "no_better_than_commonest_class": ("overfitting", "too_few_images"),
}


def _findings(held_out: ClassifierScores, history: History) -> dict[str, str]:
    findings = {}
    relevant = set(_CHECKS)
    for name, check in _CHECKS.items():
        finding = check(held_out, history) if name in relevant else ""
        if finding:
            findings[name] = finding
            if name in _STILL_RELEVANT_AFTER:
                relevant = set(_STILL_RELEVANT_AFTER[name])
    return findings


def diagnose_training(history: History) -> Diagnosis | None:
    """Returns what can be said without an accuracy: that training diverged. None if it did not."""
    if history.ending == "diverged":
        return Diagnosis(summary="", findings={"diverged": _NOT_A_NUMBER})
    return None


def diagnose_classifier(held_out: ClassifierScores, history: History) -> Diagnosis:
    findings = _findings(held_out, history)
    low, high = wilson_interval(held_out.accuracy, held_out.count)
    summary = (
        f"{held_out.accuracy_phrase} {held_out.accuracy:.1%} of {held_out.count:,} {held_out.split} images; "
        f"on new ones like them, expect {low:.0%} to {high:.0%}."
    )
    if not findings:
        summary += " No fault stands out."
    return Diagnosis(summary, findings)
