"""The verdict on a model: what is wrong with it, in plain sentences, and the next thing to try."""

import dataclasses
import math
import statistics
from collections.abc import Sequence

from resnet.common.base import console
from resnet.common.base.errors import short_list
from resnet.common.storage import files, text_files
from resnet.report import uncertainty
from resnet.report.charts import Points
from resnet.report.confusion import ClassFigures
from resnet.report.uncertainty import standard_error

FORMAT_VERSION = 1
FILE_NAME = "diagnosis.json"
_WIDE_GAP, _WIDE_INTERVAL, _CLEAR_RISE, _CLEAR_TRAINING_RISE = 0.1, 0.1, 0.02, 0.05
_FEWEST_TO_JUDGE, _SHARE_OF_A_PAIR, _MOST_NAMED = 4, 0.2, 3


@dataclasses.dataclass(frozen=True)
class Case:
    """`accuracy` is of `count` held-out images, and None if there was no evaluation. `pairs` are the mistakes."""

    accuracy: float | None
    count: int
    split: str = "validation"
    classes: Sequence[ClassFigures] = ()
    pairs: Sequence[Sequence[int]] = ()
    loss: Points = ()
    training: Points = ()
    held_out: Points = ()
    ending: str = ""
    has_ended: bool = True
    has_tags: bool = False
    is_pretrained: bool = False


def _last(curve: Points, start: float = 0.8, end: float = 1.0) -> float | None:
    """The mean between those shares of the run."""
    found = [value for step, value in curve if start * curve[-1][0] < step <= end * curve[-1][0]]
    return statistics.fmean(found) if found else None


def _commonest(case: Case) -> tuple[ClassFigures, bool] | None:
    """With whether always answering it would do about as well."""
    if case.accuracy is None or not case.classes:
        return None
    share = (row := max(case.classes, key=lambda row: row.examples)).examples / case.count
    return row, share < 1 and case.accuracy <= share + min(1.64 * standard_error(share, case.count), (1 - share) / 2)


def _diverged(case: Case) -> str:
    cure = "Train again in a new --model_dir with a tenth of the learning rate, or let --mode=find_lr suggest one."
    if case.ending == "diverged":
        return f"Training diverged: the loss or a weight stopped being a number. {cure}"
    classes, losses = max(len(case.classes), 2), [value for _, value in case.loss]
    guessing, is_useless = (
        classes * math.log(2) if case.has_tags else math.log(classes),
        (_commonest(case) or (None, False))[1],
    )
    if is_useless and losses and max(losses) > 5 * guessing + 5:
        return f"Training diverged: the loss rose to {max(losses):,.3g}, where a guess has {guessing:.2g}. {cure}"
    return ""


def _no_better(case: Case) -> str:
    if (found := _commonest(case)) is None or not found[1]:
        return ""
    start = "" if case.is_pretrained else "start from configs/finetune_dinov2.yaml, "
    return (
        f"The model is no better than always answering {found[0].name}, the commonest class, which would get "
        f"{found[0].examples / case.count:.1%}. Check the images and labels with --preview; then {start}"
        "try --mode=find_lr, or train for longer."
    )


def _overfitting(case: Case) -> str:
    if case.accuracy is None or (trained := _last(case.training)) is None:
        return ""
    held = case.held_out[-1][1] if case.held_out else case.accuracy
    if trained - held <= max(_WIDE_GAP, 2 * standard_error(held, case.count)):
        return ""
    cure = (
        "--augment_name=randaugment or a higher --weight_decay"
        if case.is_pretrained
        else "start weights (configs/finetune_dinov2.yaml)"
    )
    return (
        f"The model overfits: it gets {trained:.0%} of its training images right, but {held:.0%} of the {case.split} "
        f"images. More images help most; else try {cure}. Wrong labels do this too, and --mode=audit finds them."
    )


def _still_rising(case: Case) -> str:
    if case.accuracy is None or case.ending or not case.has_ended:
        return ""
    if len(case.held_out) >= 3:
        *earlier, (end, now) = case.held_out
        before = max((value for step, value in earlier if step <= 0.8 * end), default=now)
        name, least = case.split, max(_CLEAR_RISE, standard_error(before, case.count))
        is_rising = now - before > least and now >= max(value for _, value in earlier) and now < 0.99
    else:
        before, now, name = _last(case.training, 0.6, 0.8) or 1.0, _last(case.training) or 0.0, "training"
        is_rising = now - before > _CLEAR_TRAINING_RISE and case.accuracy < 0.99
    text = f"The {name} accuracy was still rising at the end, from {before:.1%} to {now:.1%}."
    return f"{text} Train for longer: try twice the --train_epochs." if is_rising else ""


def _weak_classes(case: Case) -> str:
    judged = [row for row in case.classes if row.examples >= _FEWEST_TO_JUDGE]

    def is_weak(row: ClassFigures) -> bool:
        others = sum(one.examples for one in judged) - row.examples
        usual = (sum(one.correct for one in judged) - row.correct) / max(others, 1)
        found = row.correct / row.examples
        return found < usual - 2 * _WIDE_GAP and uncertainty.interval(found, row.examples)[1] < usual

    if not (weak := sorted(filter(is_weak, judged), key=lambda row: row.recall or 0)):
        return ""
    named = short_list((f"{row.name} ({row.correct:,} of {row.examples:,} found)" for row in weak), _MOST_NAMED)
    cure = "Add images of these, or if they are rare, try --class_weights=balanced."
    return f"Weak class{'es' * (len(weak) > 1)}: {named}. {cure}"


def _confused_pairs(case: Case) -> str:
    rows = case.classes
    often = [
        f"{rows[true].name} is taken for {rows[answer].name} {count:,} times in {rows[true].examples:,}"
        for true, answer, count in case.pairs
        if count >= max(_FEWEST_TO_JUDGE, _SHARE_OF_A_PAIR * rows[true].examples)
    ]
    cure = "See them among the report's mistakes: if you cannot tell them apart either, merge the classes."
    return f"Confused: {short_list(often, _MOST_NAMED)}. {cure} Else try a larger --image_size." if often else ""


def _too_few(case: Case) -> str:
    low, high = uncertainty.interval(case.accuracy, case.count) if case.accuracy is not None else (0, 0)
    if high - low <= _WIDE_INTERVAL:
        return ""
    return (
        f"{case.count:,} {case.split} images are too few to measure it closely, or to choose between similar models. "
        "Hold more out with --validation_split, or use them all with --num_folds=5."
    )


_FAULTS = {"diverged": _diverged, "no_better_than_commonest_class": _no_better, "overfitting": _overfitting}
_FAULTS |= {"still_rising": _still_rising, "weak_classes": _weak_classes, "confused_pairs": _confused_pairs}
_FAULTS |= {"too_few_images": _too_few}
# After one of these, only the faults beside it are worth a word.
_OVERRIDING = {"diverged": (), "no_better_than_commonest_class": ("overfitting", "too_few_images")}


@dataclasses.dataclass(frozen=True)
class Diagnosis:
    """`findings` is empty for a healthy model."""

    summary: str
    findings: dict[str, str]

    def show(self) -> None:
        first, *rest = filter(None, (self.summary, *self.findings.values()))
        console.titled([("Model", first), *(("Next", text) for text in rest)])

    def write(self, model_dir: str) -> None:
        text_files.write_json(files.join(model_dir, FILE_NAME), FORMAT_VERSION, self)


def of(case: Case) -> Diagnosis | None:
    findings = {name: text for name, fault in _FAULTS.items() if (text := fault(case))}
    if (first := next(iter(findings), "")) in _OVERRIDING:
        findings = {name: text for name, text in findings.items() if name in (first, *_OVERRIDING[first])}
    if case.accuracy is None:
        return Diagnosis("", findings) if findings else None
    low, high = uncertainty.interval(case.accuracy, case.count)
    what = "The likeliest tag is right for" if case.has_tags else "It is right on"
    summary = f"{what} {case.accuracy:.1%} of {case.count:,} {case.split} images; "
    summary += f"on new ones like them, expect {low:.0%} to {high:.0%}."
    return Diagnosis(summary + " No fault stands out." * (not findings), findings)
