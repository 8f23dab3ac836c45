"""After the last trial: the saved model is scored once on the held-out split, reported and exported."""

import dataclasses
from collections.abc import Callable

import numpy as np

from resnet.common.base import console
from resnet.common.storage import files
from resnet.evaluation import fitting as fitted
from resnet.evaluation import operating, scoring
from resnet.evaluation.prediction_table import PredictionTable
from resnet.export import writing
from resnet.heads import fitting
from resnet.pipeline.predict_input import Item
from resnet.report import page
from resnet.report.reporter import Reporter
from resnet.report.results import Results
from resnet.search.trials import Candidate, TrialRunner
from resnet.startup.context import Context, Outcome
from resnet.tasks.scored import Scored
from resnet.trained import opening
from resnet.trained import origin as origins
from resnet.trained.model import TrainedModel

_OUT_OF_FOLD = "out-of-fold"


def _write_out_of_fold(winner: Candidate, runner: TrialRunner) -> None:
    params = winner.settings.params
    probabilities = winner.out_of_fold.probabilities
    path = files.join(params.model_dir, "out_of_fold.csv")
    if probabilities is None:
        files.remove(path)
        return
    table = PredictionTable(params, winner.out_of_fold.task, has_labels=True)
    images = runner.training
    with files.replacing(path) as file:
        file.write(table.header())
        for name, classes, row in zip(images.names, images.classes, probabilities, strict=True):
            file.write(table.row(Item(name, classes), row))


def _score_held_out(winner: Candidate, runner: TrialRunner, after_batch: Callable[[int, int], None]) -> Scored | None:
    images = runner.held_out
    if images is None:
        return None
    features = runner.for_head(winner.features, winner.head, runner.features(winner.features, images, after_batch))
    blocks = np.array_split(features, -(-len(features) // 1024))
    logits = np.concatenate([fitting.logits_of(winner.arrays, block) for block in blocks])
    return runner.score(images, logits, winner.out_of_fold.task)


def _report(context: Context, model: TrainedModel, out_of_fold: Scored, held_out: Scored | None) -> None:
    """The page begins with the held-out split if there is one, and else with the out-of-fold answers."""
    params = dataclasses.replace(model.params, eval_split=_OUT_OF_FOLD)
    data = context.data.with_split_as("train", _OUT_OF_FOLD)
    reporter = Reporter(params, data, is_chief=True, stopwatch=context.stopwatch, caller=context.job.caller)
    reporter.add_evaluation(out_of_fold, is_headline=held_out is None, is_latest=held_out is None)
    if held_out is None:
        Results(params, is_chief=True).show_and_save(model.step, out_of_fold.metrics)
    else:
        results = Results(model.params, is_chief=True)
        results.rewind(model.step - 1)
        results.add_evaluation(model.step, held_out.metrics)
        reporter = Reporter(
            model.params, context.data, is_chief=True, stopwatch=context.stopwatch, caller=context.job.caller
        )
        reporter.add_evaluation(held_out)
    reporter.add_model(model)
    reporter.write_page()
    reporter.judge()


def finish(
    context: Context, winner: Candidate, runner: TrialRunner, after_batch: Callable[[int, int], None]
) -> Outcome:
    """Returns the scores on the held-out split, or the out-of-fold ones if there is none, and the export's path."""
    params = winner.settings.params
    given = winner.settings.given
    model = opening.open_model(origins.in_model_folder(params.model_dir, "latest"), params, given, uses_averages=False)
    fitted.warn_of_a_loose_detector(model)
    operating.store_out_of_fold(model, winner.out_of_fold, context.data.split("train"))
    model = operating.from_out_of_fold(model, given)
    out_of_fold = scoring.at_operating_points(winner.out_of_fold, model.operating_points)
    out_of_fold = dataclasses.replace(out_of_fold, step=model.step)
    winner = dataclasses.replace(winner, out_of_fold=out_of_fold)
    held_out = _score_held_out(winner, runner, after_batch)
    if held_out is not None:
        held_out = dataclasses.replace(held_out, step=model.step)
    _write_out_of_fold(winner, runner)
    _report(context, model, out_of_fold, held_out)
    console.info(
        f"The model is in {params.model_dir}, and its report is {files.join(params.model_dir, page.FILE_NAME)}."
    )
    export_path = ""
    if params.exports:
        refit_on = operating.images_to_refit_on(model, context)
        export_path = writing.export(model, given, context.data, refit_on, skips_repeat=True)
    metrics = held_out.as_result(params.eval_split) if held_out else out_of_fold.as_result(_OUT_OF_FOLD)
    return Outcome(metrics, export_path)
