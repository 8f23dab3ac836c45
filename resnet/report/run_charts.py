"""Which charts a page has, and the curves in them. A chart without a point is None, and is not shown."""

from collections.abc import Sequence

from resnet.report import charts
from resnet.report.charts import Chart, Series
from resnet.report.runs import Run
from resnet.report.stored import Measured
from resnet.report.task_report import Metric
from resnet.tasks import calibration

# Indices into the page's palette.
_BLUE = 0
_ORANGE = 1
_GREEN = 2
_GREY = 7


def _metric_chart(title: str, metric: Metric, series: Sequence[Series]) -> Chart | None:
    return charts.line_chart(title, series, charts.percent if metric.is_proportion else charts.number)


def for_run(run: Run) -> list[Chart | None]:
    if run.plots:
        return list(run.plots)

    def training(column: str) -> Series:
        return Series("training", run.curve(column), _BLUE)

    def held_out(column: str) -> Series:
        return Series(run.split, run.curve(column), _ORANGE, "dotted")

    report = run.task_report
    accuracy = [training(report.training_column), held_out(report.quality.name)]
    if run.recent_mean is not None:
        steps = [step for step, _ in run.recent_accuracies]
        level = [(steps[0], run.recent_mean), (steps[-1], run.recent_mean)]
        accuracy.append(Series(f"mean of the last {len(steps)}", level, _GREEN, "dashed"))

    shown = [_metric_chart(report.quality_title, report.quality, accuracy)]
    for title, metric in run.task_report.charted_metrics.items():
        shown.append(_metric_chart(title, metric, [held_out(metric.name)]))
    shown.append(charts.line_chart("Loss", [training("loss"), held_out("eval_loss")]))
    shown.append(charts.line_chart("Learning rate", [Series("", run.schedule or run.curve("learning_rate"))]))
    return shown


def for_comparison(runs: Sequence[Run]) -> list[Chart | None]:
    """Each run has a colour. A folder of folds has a curve of that colour for each fold."""

    def curves(column: str, style: str = "solid") -> list[Series]:
        series = []
        for colour, run in enumerate(runs):
            first, *rest = run.folds or [run]
            series.append(Series(run.name, first.curve(column), colour, style))
            series += [Series("", fold.curve(column), colour, style) for fold in rest]
        return series

    charted_metrics: dict[str, Metric] = {}
    for run in runs:
        charted_metrics.update(run.task_report.charted_metrics)

    report = runs[0].task_report
    quality = report.quality_title.replace("Accuracy", "accuracy")
    shown = [_metric_chart(f"Evaluation {quality}", report.quality, curves(report.quality.name, "dotted"))]
    for title, metric in charted_metrics.items():
        shown.append(_metric_chart(title, metric, curves(metric.name, "dotted")))
    return [
        *shown,
        _metric_chart(f"Training {quality}", report.quality, curves(report.training_column)),
        charts.line_chart("Evaluation loss", curves("eval_loss", "dotted")),
        charts.line_chart("Training loss", curves("loss")),
        charts.line_chart("Learning rate", curves("learning_rate")),
        charts.line_chart("Images per second", curves("images_per_sec")),
    ]


def _reliability_curve(bins: Sequence[calibration.Bin], colour: int, name: str = "") -> Series:
    label = f"calibration error {calibration.error(bins):.1%}"
    if name:
        label = f"{name}: {label}"
    min_count = sum(group.count for group in bins) / 100  # A point of a few images would be mostly noise.
    points = [(group.confidence, group.accuracy) for group in bins if group.count >= min_count]
    return Series(label, points, colour, "dotted")


def reliability(run: Run, measured: Measured) -> Chart | None:
    """Returns the reliability diagram, or None if no bins were stored.

    On the images that the temperature was fitted to, it has the curves without and with the temperature.
    """
    series = [Series("ideal", [(0, 0), (1, 1)], _GREY, "dashed")]
    fitted = run.headline_calibration
    if fitted and measured is run.evaluation and measured.split == "validation":
        series.append(_reliability_curve(fitted.before, _BLUE, "as trained"))
        series.append(_reliability_curve(fitted.after, _ORANGE, f"at temperature {fitted.temperature:g}"))
    elif measured.reliability:
        series.append(_reliability_curve(measured.reliability, _BLUE))
    else:
        return None
    title = "Reliability: the share that is right"
    return charts.line_chart(title, series, charts.percent, x_fraction="the model's probability")
