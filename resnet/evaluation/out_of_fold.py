"""What the folds of a cross-validation show together: the mean metrics, and every image's out-of-fold answer."""

import dataclasses
import statistics
from collections.abc import Sequence
from typing import Any

import numpy as np

from resnet.common.base import console
from resnet.common.base.stopwatch import Stopwatch
from resnet.common.storage import files, text_files
from resnet.datasets.data_set import DataSet
from resnet.evaluation import scoring
from resnet.evaluation.prediction_table import PredictionTable
from resnet.pipeline import predict_input
from resnet.report import cross_validation, page, results
from resnet.report.reporter import Reporter
from resnet.settings.params import Params
from resnet.startup.context import HeldOut
from resnet.tasks import thresholds
from resnet.tasks.scored import Scored
from resnet.tasks.task import Task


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


def _pooled_scores(folds: Sequence[HeldOut]) -> Scored:
    """Returns the scores of all out-of-fold answers as one set, with the thresholds that suit them."""
    scores = [fold.scored for fold in folds]
    labels = np.concatenate([scored.labels for scored in scores])
    examples = np.concatenate([scored.examples for scored in scores])
    probabilities = np.concatenate([np.asarray(scored.probabilities) for scored in scores])
    task = folds[0].params.task.fit_thresholds(labels, probabilities)
    counts = [len(scored.labels) for scored in scores]
    means = {"num_examples": float(len(labels))}
    for name in task.eval_metrics():
        means[name] = float(np.average([scored.metrics[name] for scored in scores], weights=counts))
    step = max(scored.step for scored in scores)
    return scoring.score(step, task, means, examples, labels, probabilities)


def _pooled_data(folds: Sequence[HeldOut]) -> DataSet:
    """Returns data whose validation split is all the held-out ones, in the order of the folds."""
    splits = [fold.data.split("validation") for fold in folds]
    pooled = dataclasses.replace(
        splits[0],
        shards=[shard for split in splits for shard in split.shards],
        count=sum(split.count for split in splits),
        identity="+".join(split.identity for split in splits),
    )
    return dataclasses.replace(folds[0].data, splits={"validation": pooled})


def _write_table(params: Params, task: Task, folds: Sequence[HeldOut]) -> None:
    table = PredictionTable(params, task, has_labels=True, extra_columns=["fold"])
    with files.replacing(files.join(params.model_dir, "out_of_fold.csv")) as file:
        file.write(table.header())
        for number, fold in enumerate(folds, 1):
            items = predict_input.record_items(fold.data.split("validation"))
            for item, probabilities in zip(items, np.asarray(fold.scored.probabilities), strict=True):
                file.write(table.row(item, probabilities, [number]))


def write(model_dir: str, folds: Sequence[HeldOut], summary: dict[str, Any]) -> None:
    """Writes the ensemble's thresholds, out_of_fold.csv, the summary and the report."""
    params = dataclasses.replace(folds[-1].params, model_dir=model_dir)
    pooled = _pooled_scores(folds)
    if pooled.task.has_thresholds:
        thresholds.write(model_dir, pooled.step, pooled.task.thresholds)
    _write_table(params, pooled.task, folds)
    text_files.write_json(files.join(model_dir, cross_validation.FILE_NAME), cross_validation.FORMAT_VERSION, summary)
    text_files.write_json(files.join(model_dir, results.FILE_NAME), results.FORMAT_VERSION, summary)
    reporter = Reporter(params, _pooled_data(folds), is_chief=True, stopwatch=Stopwatch())
    reporter.add_evaluation(pooled)
    reporter.write_page()
    reporter.judge()
    report = files.join(model_dir, page.FILE_NAME)
    console.info(f"Each image's answer from the fold that held it out is in out_of_fold.csv, beside {report}.")
