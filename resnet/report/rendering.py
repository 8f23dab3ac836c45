"""One self-contained page about a run, or several side by side. It needs no TensorFlow."""

import dataclasses
import functools
import os
import statistics
from collections.abc import Mapping, Sequence
from typing import Any

import jinja2
import numpy as np
from PIL import Image

from resnet.common.storage.run_log import Row
from resnet.report import charts, stored
from resnet.report.charts import Chart, Points, Series
from resnet.report.confusion import Confusion
from resnet.report.stored import Batch, Evaluation, Tagging

_LAST_EVALUATIONS, _MAP = 5, "mean_average_precision"
_ON_THE_CARD = ("step", "split", "num_examples", "eval_loss", "top_1_accuracy", "top_5_accuracy", _MAP)
_MATRIX_SIDE, _OVERVIEW_SIDE, _CLASSES_IN_VIEW, _MOST_CLASSES = 16, 250, 20, 2000


@dataclasses.dataclass(frozen=True)
class Run:
    """`settings` has each value with its source: given, derived or default. `schedule` is for a run not yet begun."""

    name: str
    summary: Sequence[tuple[str, str]] = ()
    rows: Sequence[Row] = ()
    settings: Mapping[str, tuple[str, str]] = dataclasses.field(default_factory=dict)
    verdict: str = ""
    measurements: Sequence[tuple[str, str]] = ()
    evaluation: Evaluation | None = None
    batch: Batch | None = None
    schedule: Points = ()
    by_class: Mapping[str, Sequence[tuple[str, str]]] = dataclasses.field(default_factory=dict)  # Pictures and files.
    tagging: Tagging | None = None
    plots: Sequence[Chart | None] = ()  # In place of a run's curves.

    @functools.cached_property
    def latest(self) -> dict[str, Row]:
        """The evaluation of each split at the highest step."""
        rows = sorted((row for row in self.rows if "split" in row), key=lambda row: row["step"])
        return {row["split"]: row for row in rows}

    @property
    def split(self) -> str:
        """The split that training watched."""
        return next((row["split"] for row in self.rows if "split" in row), "validation")

    def curve(self, column: str) -> Points:
        rows = (row for row in self.rows if column in row and row.get("split", self.split) == self.split)
        return sorted({row["step"]: row[column] for row in rows}.items())

    @property
    def last_evaluations(self) -> Points:
        return self.curve("top_1_accuracy")[-_LAST_EVALUATIONS:]

    @property
    def last_mean(self) -> float | None:
        return statistics.fmean(value for _, value in self.last_evaluations) if self.last_evaluations else None

    @property
    def images_per_sec(self) -> float | None:
        return statistics.median(value for _, value in rates) if (rates := self.curve("images_per_sec")) else None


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
        charts.line_chart("Mean average precision", [Series(run.split, run.curve(_MAP), 1, "dotted")], charts.percent),
        charts.line_chart("Loss", loss),
        charts.line_chart("Learning rate", [Series("", run.schedule or run.curve("learning_rate"))]),
    ]


def _shared_charts(runs: Sequence[Run]) -> list[Chart | None]:
    def of_all(column: str, style: str = "solid") -> list[Series]:
        return [Series(run.name, run.curve(column), index, style) for index, run in enumerate(runs)]

    return [
        charts.line_chart("Evaluation accuracy", of_all("top_1_accuracy", "dotted"), charts.percent),
        charts.line_chart("Mean average precision", of_all(_MAP, "dotted"), charts.percent),
        charts.line_chart("Training accuracy", of_all("train_accuracy"), charts.percent),
        charts.line_chart("Evaluation loss", of_all("eval_loss", "dotted")),
        charts.line_chart("Training loss", of_all("loss")),
        charts.line_chart("Learning rate", of_all("learning_rate")),
        charts.line_chart("Images per second", of_all("images_per_sec")),
    ]


def _differences(runs: Sequence[Run]) -> dict[str, list[str]]:
    names = dict.fromkeys(name for run in runs for name in run.settings)
    table = {name: [run.settings.get(name, ("", ""))[0] for run in runs] for name in names}
    return {name: values for name, values in table.items() if len(set(values)) > 1}


def _overview(confusion: Confusion) -> str:
    """Blue on the diagonal and red off it. The root keeps a small share in sight."""
    strength = confusion.overview(_OVERVIEW_SIDE)[..., None] ** 0.4
    ink = np.where(np.eye(len(strength), dtype=bool)[..., None], (0, 90, 181), (200, 30, 30))
    return stored.encoded(Image.fromarray((255 + (ink - 255) * strength).astype(np.uint8)), lossless=True)


def _classes(confusion: Confusion) -> dict[str, Any]:
    shown = confusion.most_confused(_MATRIX_SIDE)
    ranked = sorted((row for row in confusion.classes if row.f1 is not None), key=lambda row: row.f1 or 0)
    is_partial = len(shown) < len(confusion.names)
    return {
        "matrix": list(zip((confusion.classes[index] for index in shown), confusion.among(shown), strict=True)),
        "overview": _overview(confusion) if is_partial else "",
        "worst": ranked[:_CLASSES_IN_VIEW],
        "others": ranked[_CLASSES_IN_VIEW:_MOST_CLASSES],
        "left_out": max(len(ranked) - _MOST_CLASSES, 0),
    }


@functools.cache
def _template() -> jinja2.Template:
    environment = jinja2.Environment(
        loader=jinja2.FileSystemLoader(os.path.dirname(__file__)),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters["percent"] = lambda value: "n/a" if value is None else f"{value:.1%}"
    environment.filters["thousands"] = lambda value: f"{value:,}"
    environment.filters["other_metrics"] = lambda row: {k: v for k, v in row.items() if k not in _ON_THE_CARD}
    environment.globals |= {"frame": charts, "own_charts": _own_charts, "classes_of": _classes}
    return environment.get_template("report.html.jinja")


def page(runs: Sequence[Run]) -> str:
    several = len(runs) > 1
    return _template().render(
        runs=runs, shared_charts=_shared_charts(runs) if several else [], differences=_differences(runs)
    )
