"""Several runs side by side: which is best, whether that is more than noise, and how their settings differ."""

import dataclasses
from collections.abc import Sequence
from typing import Any, NamedTuple

from resnet.common.base.errors import short_list
from resnet.report import uncertainty
from resnet.report.runs import Run
from resnet.report.stored import Measured
from resnet.report.task_report import LOSS, Metric

_SIGNIFICANCE_LEVEL = 0.05
_MAX_ITEMS_LISTED = 20
_MAX_DIFFERENCES_NAMED = 8
_DATA_DIFFERS = (
    "The data differs: these runs were scored on different images or labels, so a higher score need not be a better "
    "model."
)


@dataclasses.dataclass(frozen=True)
class Comparison:
    """`settings` has each run's value of every setting that one of them was given, and in which they differ."""

    metric: Metric
    sentence: str
    warning: str
    settings: dict[str, list[str]]


class _Contender(NamedTuple):
    name: str
    measured: Measured
    score: float


def setting_text(value: Any) -> str:
    """Returns a setting's value as YAML spells it, with a long list cut short."""
    if isinstance(value, tuple):
        return f"[{short_list(value, _MAX_ITEMS_LISTED)}]"
    if value is None:
        return "null"
    if isinstance(value, bool):
        return str(value).lower()
    return str(value)


def _differing_places(lists: Sequence[tuple[Any, ...]]) -> list[int]:
    """Returns the places at which the lists have different items, or some of them have none."""
    places = []
    for place in range(max(len(items) for items in lists)):
        variants = {items[place : place + 1] for items in lists}
        if len(variants) > 1:
            places.append(place)
    return places


def _contrasted(values: Sequence[Any]) -> list[str]:
    """Returns a text for each value. Long lists are shown where they differ, since their beginnings may be alike."""
    lists = [value if isinstance(value, tuple) else () for value in values]
    if all(len(items) <= _MAX_ITEMS_LISTED for items in lists):
        return [setting_text(value) for value in values]
    places = _differing_places(lists)
    texts = []
    for items in lists:
        text = f"{len(items):,} items"
        for place in places[:_MAX_DIFFERENCES_NAMED]:
            if place < len(items):
                text += f"; no. {place + 1} is {items[place]}"
        if len(places) > _MAX_DIFFERENCES_NAMED:
            text += f" ({len(places):,} places differ)"
        texts.append(text)
    return texts


def _differing_settings(runs: Sequence[Run]) -> dict[str, list[str]]:
    differing = {}
    for run in runs:
        for name, setting in run.settings.items():
            values = [other.setting(name) for other in runs]
            if setting.source == "given" and len(set(values)) > 1:
                differing[name] = _contrasted(values)
    return differing


def _are_same_images(first: Measured, second: Measured) -> bool:
    if first.identity and second.identity:
        return first.identity == second.identity
    return first.data == second.data and first.split == second.split and first.count == second.count


def _p_value_text(p_value: float) -> str:
    if p_value < 0.001:
        return "under 0.1%"
    if p_value < 0.1:
        return f"{p_value:.1%}"
    return f"{p_value:.0%}"


def _significance(best: _Contender, second: _Contender) -> str:
    """Returns a sentence on whether the lead of `best` is more than noise."""
    if best.measured.hits and second.measured.hits and _are_same_images(best.measured, second.measured):
        best_is_right = best.measured.is_right
        second_is_right = second.measured.is_right
        won = int((best_is_right & ~second_is_right).sum())
        lost = int((second_is_right & ~best_is_right).sum())
        p_value = uncertainty.paired_p_value(won, lost) if won > lost else 1.0
        opening = f"It alone is right on {won:,} images, and the other alone on {lost:,}: that"
    else:
        p_value = uncertainty.unpaired_p_value(best.score, best.measured.count, second.score, second.measured.count)
        opening = "On so many images, that"
    conclusion = "is more than noise" if p_value < _SIGNIFICANCE_LEVEL else "could be noise"
    return f"{opening} {conclusion} (equally good models differ so much {_p_value_text(p_value)} of the time)."


def _winner_sentence(best: _Contender, second: _Contender, metric: Metric, is_same_data: bool) -> str:
    if best.score == second.score:
        return f"{best.name} and {second.name} have the same {metric.title}."
    if not metric.is_proportion:  # The tests of significance are for proportions only.
        scores = f"{metric.text(best.score)} against {metric.text(second.score)}"
        return f"{best.name} has a better {metric.title} than {second.name}: {scores}."
    verb = "is better" if is_same_data else "scores higher"
    points = 100 * abs(best.score - second.score)
    lead = f"{best.name} {verb} than {second.name} by {points:.1f} points of {metric.title}."
    return f"{lead} {_significance(best, second)}"


def _common_metric(runs: Sequence[Run]) -> Metric:
    """Returns the first headline metric that all the evaluated runs have, whatever their tasks."""
    evaluated = [run for run in runs if run.headline is not None]
    scores = [run.headline.metrics for run in runs if run.headline is not None]
    for metric in (evaluated or runs)[0].task_report.headline_metrics:
        if all(metric.name in metrics for metrics in scores):
            return metric
    return LOSS


def _are_folds(runs: Sequence[Run]) -> bool:
    """Returns whether the runs are different folds, perhaps beside one run that is none."""
    folds = {run.setting("fold") for run in runs} - {None}
    return len(folds) >= max(len(runs) - 1, 2)


def compare(runs: Sequence[Run]) -> Comparison:
    metric = _common_metric(runs)
    contenders = []
    for run in runs:
        if run.headline is not None and metric.name in run.headline.metrics:
            contenders.append(_Contender(run.name, run.headline, run.headline.metrics[metric.name]))
    contenders.sort(key=lambda contender: contender.score, reverse=not metric.is_better_lower)

    warning = ""
    if len(contenders) < 2:
        sentence = "Fewer than two of them have been evaluated."
    elif _are_folds(runs):
        sentence = "These are folds: each is scored on the images that it held out, so their spread is the noise."
    else:
        best, second = contenders[:2]
        is_same_data = all(_are_same_images(best.measured, contender.measured) for contender in contenders)
        sentence = _winner_sentence(best, second, metric, is_same_data)
        if not is_same_data:
            warning = _DATA_DIFFERS
    return Comparison(metric=metric, sentence=sentence, warning=warning, settings=_differing_settings(runs))
