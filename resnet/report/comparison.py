"""Several runs side by side: which is best, whether that is more than noise, and how their settings differ."""

import dataclasses
from collections.abc import Sequence
from typing import Any

from resnet.common.base.errors import short_list
from resnet.report import uncertainty
from resnet.report.runs import MAP, Run
from resnet.report.stored import Measured

_CHANCE_THAT_IS_NOISE, _LONGEST_LIST, _DIFFERENCES_NAMED = 0.05, 20, 8
_OTHER_DATA = (
    "The data differs: these runs were scored on different images or labels, so a higher score need not be a better "
    "model."
)


@dataclasses.dataclass(frozen=True)
class Comparison:
    """`settings` has each run's value, for those that any of them was given."""

    metric: str
    title: str
    sentence: str
    warning: str
    settings: dict[str, list[str]]


def shown(value: Any) -> str:
    if isinstance(value, tuple):
        return f"[{short_list(value, _LONGEST_LIST)}]"
    return "null" if value is None else str(value).lower() if isinstance(value, bool) else str(value)


def _told_apart(values: list[Any]) -> list[str]:
    """Long lists are shown by the places in which they differ, since their beginnings may be alike."""
    lists = [value if isinstance(value, tuple) else () for value in values]
    if (longest := max(map(len, lists))) <= _LONGEST_LIST:
        return list(map(shown, values))
    places = [at for at in range(longest) if len({one[at : at + 1] for one in lists}) > 1]
    named = ([f"no. {at + 1} is {one[at]}" for at in places[:_DIFFERENCES_NAMED] if at < len(one)] for one in lists)
    more = f" ({len(places):,} places differ)" * (len(places) > _DIFFERENCES_NAMED)
    return ["; ".join([f"{len(one):,} items", *own]) + more for one, own in zip(lists, named, strict=True)]


def _settings(runs: Sequence[Run]) -> dict[str, list[str]]:
    given = dict.fromkeys(name for run in runs for name, (_, source) in run.settings.items() if source == "given")
    table = {name: [run.setting(name) for run in runs] for name in given}
    return {name: _told_apart(values) for name, values in table.items() if len(set(values)) > 1}


def _are_same_images(first: Measured, second: Measured) -> bool:
    if first.identity and second.identity:
        return first.identity == second.identity
    return (first.data, first.split, first.metrics["num_examples"]) == (
        second.data,
        second.split,
        second.metrics["num_examples"],
    )


def _against(best: Measured, other: Measured, metric: str) -> str:
    if best.hits and other.hits and _are_same_images(best, other):
        ours, theirs = best.is_right, other.is_right
        chance = uncertainty.paired_chance(ours, theirs) if ours.sum() > theirs.sum() else 1.0
        won, lost = (ours & ~theirs).sum(), (theirs & ~ours).sum()
        counts = f"It alone is right on {won:,} images, and the other alone on {lost:,}: that"
    else:
        first, second = ((one.metrics[metric], int(one.metrics["num_examples"])) for one in (best, other))
        chance, counts = uncertainty.unpaired_chance(first, second), "On so many images, that"
    odds = "under 0.1%" if chance < 0.001 else f"{chance:.1%}" if chance < 0.1 else f"{chance:.0%}"
    verdict = "is more than noise" if chance < _CHANCE_THAT_IS_NOISE else "could be noise"
    return f"{counts} {verdict} (equally good models differ so much {odds} of the time)."


def _judged(scored: list[tuple[str, Measured]], metric: str, title: str) -> tuple[str, str]:
    """The sentence, and the warning."""
    (name, best), (second, other), *_ = sorted(scored, key=lambda pair: -pair[1].metrics[metric])
    is_fair, gap = all(_are_same_images(best, one) for _, one in scored), best.metrics[metric] - other.metrics[metric]
    leads = f"{name} {'is better' if is_fair else 'scores higher'} than {second} by {100 * gap:.1f} points of {title}."
    sentence = f"{leads} {_against(best, other, metric)}" if gap else f"{name} and {second} have the same {title}."
    return sentence, "" if is_fair else _OTHER_DATA


def of(runs: Sequence[Run]) -> Comparison:
    scored = [(run.name, run.figures[0]) for run in runs if run.figures]
    has_tags = bool(scored) and all(MAP in one.metrics for _, one in scored)
    metric, title = (MAP, "mAP") if has_tags else ("top_1_accuracy", "top-1 accuracy")
    if len(scored) < 2:
        texts = "Fewer than two of them have been evaluated.", ""
    elif len({run.setting("fold") for run in runs} - {None}) >= max(len(runs) - 1, 2):
        texts = "These are folds: each is scored on the images that it held out, so their spread is the noise.", ""
    else:
        texts = _judged(scored, metric, title)
    return Comparison(metric, title, *texts, _settings(runs))
