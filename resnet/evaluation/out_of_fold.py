"""What the folds of a cross-validation show together: the mean metrics, and every image's out-of-fold answer."""

import dataclasses
import statistics
from collections.abc import Sequence
from typing import Any

import numpy as np

from resnet.common.base import console
from resnet.common.base.stopwatch import Stopwatch
from resnet.common.config.schema import Values
from resnet.common.storage import files, text_files
from resnet.datasets.data_set import DataSet
from resnet.datasets.folds import joined_folds
from resnet.evaluation import operating, scoring
from resnet.evaluation.prediction_table import PredictionTable
from resnet.pipeline import predict_input
from resnet.report import cross_validation, page, results
from resnet.report.reporter import Reporter
from resnet.settings.commands import Caller
from resnet.settings.params import Params
from resnet.startup.context import HeldOut
from resnet.tasks import thresholds
from resnet.tasks.operating_point import OperatingPoint
from resnet.tasks.scored import Scored
from resnet.tasks.task import Task
from resnet.trained import opening
from resnet.trained import origin as origins


def summarize(folds: Sequence[HeldOut]) -> dict[str, Any]:
    """Prints each metric's mean and spread, and returns the content of cross_validation.json."""
    scores = [fold.scored for fold in folds]
    values_by_metric = {}
    for name in scores[0].metrics:
        if name != "num_examples" and all(name in scored.metrics for scored in scores):
            values_by_metric[name] = [scored.metrics[name] for scored in scores]
    means = {name: statistics.fmean(values) for name, values in values_by_metric.items()}
    deviations = {name: statistics.stdev(values) for name, values in values_by_metric.items()}
    console.info(f"Over {len(scores)} folds, the mean ± the standard deviation:")
    for name, values in values_by_metric.items():
        extremes = f"from {min(values):.4f} to {max(values):.4f}"
        console.info(f"  {name:<24}{means[name]:.4f} ± {deviations[name]:.4f} ({extremes})")
    return {
        **means,
        "num_examples": sum(scored.metrics["num_examples"] for scored in scores),
        "global_step": max(scored.step for scored in scores),
        "split": "validation",
        "std": deviations,
        "folds": [scored.as_result("validation") for scored in scores],
    }


def _pooled_scores(folds: Sequence[HeldOut], points: Sequence[OperatingPoint] = ()) -> Scored:
    """Returns the scores of all out-of-fold answers as one set, with the thresholds that suit them."""
    scores = [fold.scored for fold in folds]
    labels = np.concatenate([scored.labels for scored in scores])
    examples = np.concatenate([scored.examples for scored in scores])
    probabilities = np.concatenate([np.asarray(scored.probabilities) for scored in scores])
    task = folds[0].params.task.fit_thresholds(labels, probabilities).with_operating_points(points)
    counts = [len(scored.labels) for scored in scores]
    means = {"num_examples": float(len(labels))}
    for name in task.eval_metrics():
        means[name] = float(np.average([scored.metrics[name] for scored in scores], weights=counts))
    step = max(scored.step for scored in scores)
    return scoring.score(step, task, means, examples, labels, probabilities)


def _pooled_data(folds: Sequence[HeldOut]) -> DataSet:
    """Returns data whose validation split is all the held-out ones, in the order of the folds."""
    pooled = joined_folds("validation", [fold.data.split("validation") for fold in folds])
    parts = [part for fold in folds for part in fold.data.folds.get("validation", ())]
    return dataclasses.replace(folds[0].data, splits={"validation": pooled}, folds={"validation": parts})


def store_answers(params: Params, folds: Sequence[HeldOut], given: Values) -> Sequence[OperatingPoint]:
    """Keeps the out-of-fold answers for the folds together, and returns the operating points that they give."""
    origin = origins.in_model_folder(params.model_dir, params.checkpoint)
    model = opening.open_model(origin, params, given, uses_averages=params.moving_average_decay > 0)
    train = folds[0].data.all_folds
    assert train is not None, "each fold's data has it"
    operating.store_out_of_fold(model, _pooled_scores(folds), train)
    return operating.from_out_of_fold(model, given).operating_points


def _write_table(params: Params, task: Task, folds: Sequence[HeldOut]) -> None:
    table = PredictionTable(params, task, has_labels=True, extra_columns=["fold"])
    with files.replacing(files.join(params.model_dir, "out_of_fold.csv")) as file:
        file.write(table.header())
        for number, fold in enumerate(folds, 1):
            items = predict_input.record_items(fold.data.split("validation"))
            for item, probabilities in zip(items, np.asarray(fold.scored.probabilities), strict=True):
                file.write(table.row(item, probabilities, [number]))


def write(
    params: Params,
    folds: Sequence[HeldOut],
    summary: dict[str, Any],
    points: Sequence[OperatingPoint] = (),
    caller: Caller | None = None,
) -> None:
    """Writes the ensemble's thresholds, out_of_fold.csv, the summary and the report."""
    model_dir = params.model_dir
    pooled = _pooled_scores(folds, points)
    if pooled.task.has_thresholds:
        thresholds.write(model_dir, pooled.step, pooled.task.thresholds)
    _write_table(params, pooled.task, folds)
    text_files.write_json(files.join(model_dir, cross_validation.FILE_NAME), cross_validation.FORMAT_VERSION, summary)
    text_files.write_json(files.join(model_dir, results.FILE_NAME), results.FORMAT_VERSION, summary)
    reporter = Reporter(params, _pooled_data(folds), is_chief=True, stopwatch=Stopwatch(), caller=caller)
    reporter.add_evaluation(pooled)
    reporter.look_for_mirrored_classes()
    reporter.write_page()
    reporter.judge()
    report = files.join(model_dir, page.FILE_NAME)
    console.info(f"Each image's answer from the fold that held it out is in out_of_fold.csv, beside {report}.")
