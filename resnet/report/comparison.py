"""Several runs side by side: which is best, whether that is more than noise, and how their settings differ."""

import dataclasses
from collections.abc import Sequence
from typing import Any

from resnet.common.base.errors import short_list
from resnet.report import shared_images
from resnet.report.runs import Run
from resnet.report.shared_images import SharedImages
from resnet.report.stored import Measured
from resnet.report.task_report import LOSS, Metric

_MAX_ITEMS_LISTED = 20
_MAX_DIFFERENCES_NAMED = 8
_DATA_DIFFERS = (
    "The data differs: these runs' own scores are of different images or labels, so a higher one need not be a better "
    "model."
)
_NO_SHARED_IMAGES = (
    "They cannot be compared: no image was scored by all of them. Score each on one hold-out, with --mode=eval "
    "--data_dir=FOLDER, and compare again."
)


@dataclasses.dataclass(frozen=True)
class Comparison:
    """`settings` has each run's value of every setting that one of them was given, and in which they differ."""

    metric: Metric
    sentence: str
    warning: str
    settings: dict[str, list[str]]
    shared: SharedImages | None = None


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


def _from_stored_hits(runs: Sequence[Run]) -> SharedImages | None:
    """Returns the comparison of runs that kept no answers, as an earlier release's, if they scored one split."""
    headlines = {run.name: run.headline for run in runs if run.headline and run.headline.hits}
    first = next(iter(headlines.values()), None)
    if first is None or len(headlines) < len(runs) or len({type(run.task_report) for run in runs}) > 1:
        return None
    if not all(_are_same_images(first, measured) for measured in headlines.values()):
        return None
    errors = {name: 1.0 - measured.is_right[: measured.count] for name, measured in headlines.items()}
    return shared_images.verdict(errors, runs[0].task_report.paired_metric)


def _without_a_test(headlines: dict[str, Measured], metric: Metric) -> str:
    """Returns the sentence for runs whose answers cannot be paired."""
    first = next(iter(headlines.values()))
    if not all(
        _are_same_images(first, measured) and metric.name in measured.metrics for measured in headlines.values()
    ):
        return _NO_SHARED_IMAGES
    scores = ", ".join(
        f"{name} has {metric.text(measured.metrics[metric.name])}" for name, measured in headlines.items()
    )
    return f"Their answers cannot be paired, so no claim is made. In {metric.title}, {scores}."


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
    evaluated = [run for run in runs if run.headline is not None]
    headlines = {run.name: run.headline for run in evaluated if run.headline is not None}
    settings = _differing_settings(runs) if all(run.settings for run in runs) else {}
    if len(headlines) < 2:
        return Comparison(metric, "Fewer than two of them have been evaluated.", "", settings)
    shared = shared_images.compare(evaluated) or _from_stored_hits(evaluated)
    if shared is None and _are_folds(runs):
        sentence = "These are folds: each is scored on the images that it held out, so their spread is the noise."
        return Comparison(metric, sentence, "", settings)
    first = next(iter(headlines.values()))
    is_same_data = all(_are_same_images(first, measured) for measured in headlines.values())
    sentence = shared.sentence if shared else _without_a_test(headlines, metric)
    return Comparison(metric, sentence, "" if is_same_data else _DATA_DIFFERS, settings, shared)
