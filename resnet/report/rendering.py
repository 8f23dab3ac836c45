"""One self-contained page about a run, or several side by side. It needs no TensorFlow."""

import functools
import os
from collections.abc import Sequence
from typing import Any

import jinja2
import numpy as np
from PIL import Image

from resnet.report import charts, comparison, stored
from resnet.report.charts import Chart, Series
from resnet.report.confusion import Confusion
from resnet.report.runs import MAP, Run
from resnet.tasks import calibration

_ON_THE_CARD = ("num_examples", "loss", "top_1_accuracy", "top_5_accuracy", MAP)
_MATRIX_SIDE, _OVERVIEW_SIDE, _CLASSES_IN_VIEW, _MOST_CLASSES, _MOST_PAIRS = 16, 250, 20, 2000, 12


def _reliability(run: Run, measured: stored.Measured) -> Chart | None:
    curves, fitted = {"": measured.reliability}, run.calibration
    if fitted and fitted.step == measured.step and measured is run.figures[0] and measured.split == "validation":
        curves = {"as trained": fitted.before, f"at temperature {fitted.temperature:g}": fitted.after}
    if not all(curves.values()):
        return None
    series = [Series("ideal", [(0, 0), (1, 1)], 7, "dashed")]
    for colour, (name, bins) in enumerate(curves.items()):
        label = f"{name}{': ' * bool(name)}calibration error {calibration.error(bins):.1%}"
        least = sum(one.count for one in bins) / 100  # A point of a few images would be mostly noise.
        points = [(one.confidence, one.accuracy) for one in bins if one.count >= least]
        series.append(Series(label, points, colour, "dotted"))
    return charts.line_chart("Reliability: the share that is right", series, charts.percent, "the model's probability")


def _own_charts(run: Run) -> list[Chart | None]:
    if run.plots:
        return list(run.plots)
    last = run.last_evaluations
    mean = [(step, run.last_mean or 0.0) for step, _ in (last[0], last[-1])] if len(last) > 1 else []
    accuracy = [
        Series("training", run.curve("train_accuracy")),
        Series(run.split, run.curve("top_1_accuracy"), 1, "dotted"),
        Series(f"mean of the last {len(last)}", mean, 2, "dashed"),
    ]
    loss = [Series("training", run.curve("loss")), Series(run.split, run.curve("eval_loss"), 1, "dotted")]
    return [
        charts.line_chart("Accuracy", accuracy, charts.percent),
        charts.line_chart("Mean average precision", [Series(run.split, run.curve(MAP), 1, "dotted")], charts.percent),
        charts.line_chart("Loss", loss),
        charts.line_chart("Learning rate", [Series("", run.schedule or run.curve("learning_rate"))]),
    ]


def _shared_charts(runs: Sequence[Run]) -> list[Chart | None]:
    def of_all(column: str, style: str = "solid") -> list[Series]:
        return [Series(run.name, run.curve(column), index, style) for index, run in enumerate(runs)]

    return [
        charts.line_chart("Evaluation accuracy", of_all("top_1_accuracy", "dotted"), charts.percent),
        charts.line_chart("Mean average precision", of_all(MAP, "dotted"), charts.percent),
        charts.line_chart("Training accuracy", of_all("train_accuracy"), charts.percent),
        charts.line_chart("Evaluation loss", of_all("eval_loss", "dotted")),
        charts.line_chart("Training loss", of_all("loss")),
        charts.line_chart("Learning rate", of_all("learning_rate")),
        charts.line_chart("Images per second", of_all("images_per_sec")),
    ]


def _overview(confusion: Confusion) -> str:
    """Blue on the diagonal and red off it. The root keeps a small share in sight. The ground is the page's."""
    strength = confusion.overview(_OVERVIEW_SIDE)[..., None] ** 0.4
    ink = np.where(np.eye(len(strength), dtype=bool)[..., None], (47, 126, 216), (225, 50, 50))
    return stored.encoded(Image.fromarray(np.dstack([ink, 255 * strength]).astype(np.uint8)), lossless=True)


def _classes(confusion: Confusion) -> dict[str, Any]:
    shown = confusion.most_confused(_MATRIX_SIDE)
    ranked = sorted((row for row in confusion.classes if row.f1 is not None), key=lambda row: row.f1 or 0)
    is_partial = len(shown) < len(confusion.names)
    return {
        "matrix": list(zip((confusion.classes[index] for index in shown), confusion.among(shown), strict=True)),
        "pairs": [
            (*(confusion.classes[index] for index in cell[:2]), cell[2]) for cell in confusion.mistakes[:_MOST_PAIRS]
        ],
        "is_large": len(confusion.names) > 10,
        "overview": _overview(confusion) if is_partial else "",
        "worst": ranked[:_CLASSES_IN_VIEW],
        "others": ranked[_CLASSES_IN_VIEW:_MOST_CLASSES],
        "left_out": max(len(ranked) - _MOST_CLASSES, 0),
    }


@functools.cache
def template(name: str) -> jinja2.Template:
    environment = jinja2.Environment(
        loader=jinja2.FileSystemLoader(os.path.dirname(__file__)),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters["percent"] = lambda value: "n/a" if value is None else f"{value:.1%}"
    environment.filters["thousands"] = lambda value: f"{value:,}"
    environment.filters["shown"] = comparison.shown
    environment.filters["other_metrics"] = lambda row: {k: v for k, v in row.items() if k not in _ON_THE_CARD}
    environment.globals |= {"frame": charts, "own_charts": _own_charts, "classes_of": _classes}
    environment.globals |= {"reliability": _reliability}
    return environment.get_template(f"{name}.html.jinja")


def page(runs: Sequence[Run]) -> str:
    together = {"shared_charts": _shared_charts(runs), "compared": comparison.of(runs)} if len(runs) > 1 else {}
    return template("report").render(runs=runs, **together)
