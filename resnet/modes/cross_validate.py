"""--num_folds: an ordinary run for each fold, and then what they show together."""

import contextlib
import dataclasses
import statistics
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from resnet.common.base import console
from resnet.common.base.errors import UserError
from resnet.common.config.schema import Values
from resnet.common.storage import claim, files, text_files
from resnet.common.storage.checkpoints import CheckpointFolder
from resnet.report import page, results
from resnet.settings import checks, model_folder
from resnet.settings.draft import Facts
from resnet.settings.model_folder import Saved
from resnet.settings.params import SCHEMA, Export, Params
from resnet.settings.resolution import resolve
from resnet.startup.job import Job, Outcome
from resnet.tasks import thresholds
from resnet.trained import folds

if TYPE_CHECKING:
    from resnet.datasets.tfrecords.records import Split
    from resnet.tasks.scored import Scored

FORMAT_VERSION = 1
_OF_THE_FOLDS_TOGETHER = [field.name for field in dataclasses.fields(Export)]
RunOne = Callable[[Values, Job], Outcome]


def whole_command(given: Values) -> Values | None:
    """With what the folder was given before, if this command is to train folds."""
    params = SCHEMA.build(given)
    if not (params.trains and params.model_dir) or params.mode == "audit":
        return None
    count = model_folder.folds_in(saved := model_folder.read(params.model_dir))
    has_run = any(one.steps() for one in folds.checkpoint_folders(params.model_dir, count))
    if has_run and (params.fold or given.get("num_folds", count) != count):
        raise UserError(f"{params.model_dir} holds a run of {count} folds. Use a new --model_dir.")
    if saved and count and (has_run or not params.data_dir):
        return SCHEMA.within(saved.given, *model_folder.LASTING) | given
    if not params.num_folds or params.fold or (saved and saved.in_force.get("fold")):
        return None
    if CheckpointFolder(params.model_dir).steps():
        raise UserError(f"{params.model_dir} holds one model, and cannot take folds. Use a new --model_dir.")
    return given


def _write_out_of_fold(params: Params, held_out: Sequence[tuple["Split", "Scored"]]) -> None:
    from resnet.evaluation.prediction_table import PredictionTable
    from resnet.pipeline import predict_input  # These import TensorFlow.

    scores = [scored for _, scored in held_out]
    labels, shares = (np.concatenate([getattr(one, name) for one in scores]) for name in ("labels", "probabilities"))
    task, table = params.task.fitted_to(labels, shares), PredictionTable(params, labelled=True, more=["fold"])
    if task.has_tags:
        thresholds.write(params.model_dir, max(one.step for one in scores), task.thresholds)
    items = ((item, fold) for fold, (split, _) in enumerate(held_out, 1) for item in predict_input.record_items(split))
    with files.replacing(files.join(params.model_dir, "out_of_fold.csv")) as file:
        file.write(text_files.csv_line(table.header).encode())
        for (item, fold), row in zip(items, shares, strict=True):
            file.write(text_files.csv_line(table.row(item, row, task, fold)).encode(errors="backslashreplace"))


def _summed_up(scores: Sequence["Scored"]) -> dict[str, Any]:
    names = [
        name for name in scores[0].metrics if name != "num_examples" and all(name in one.metrics for one in scores)
    ]
    by_name = {name: [one.metrics[name] for one in scores] for name in names}
    console.info(f"Over {len(scores)} folds, the mean ± the standard deviation:")
    for name, values in by_name.items():
        spread = f"± {statistics.stdev(values):.4f} (from {min(values):.4f} to {max(values):.4f})"
        console.info(f"  {name:<24}{statistics.fmean(values):.4f} {spread}")
    return {
        **{name: statistics.fmean(values) for name, values in by_name.items()},
        "num_examples": sum(one.metrics["num_examples"] for one in scores),
        "global_step": max(one.step for one in scores),
        "split": "validation",
        "std": {name: statistics.stdev(values) for name, values in by_name.items()},
        "folds": [one.as_result("validation") for one in scores],
    }


def _without_fold(saved: Saved) -> Saved:
    sections = (saved.given, saved.derived, saved.defaults)
    return Saved(*({name: value for name, value in one.items() if name != "fold"} for one in sections))


def run(command: Values, job: Job, run_one: RunOne, is_chief: bool) -> Outcome:
    params = SCHEMA.build(command)
    checks.check_command(params)
    if params.is_dry_run:
        return run_one(command | {"fold": 1}, job)
    if params.eval_split != "validation" or params.num_eval_images != Params.num_eval_images:
        raise UserError("Each fold is evaluated on all that it holds out. Drop eval_split and num_eval_images.")
    folders = model_folder.fold_folders(params.model_dir, params.num_folds or 0)
    each = {name: value for name, value in command.items() if name not in _OF_THE_FOLDS_TOGETHER}
    each |= {"eval_after_training": True} if params.mode == "train" else {}
    of_folds, held_out = dataclasses.replace(job, wants_scores=True, features={}), []
    with contextlib.ExitStack() as stack:
        if is_chief:
            for name in ("model_dir", *["export_dir"] * params.exports):
                files.require_writable(getattr(params, name), name)
            stack.enter_context(claim.claimed(params.model_dir))
            if not CheckpointFolder(folders[0]).steps():
                model_folder.write(params.model_dir, Saved(resolve(command, Facts()).given, {}, {}))
        for number, folder in enumerate(folders, 1):
            console.info(f"{chr(10) * (number > 1)}Fold {number} of {len(folders)}")
            settings, split, scored = run_one(each | {"model_dir": folder, "fold": number}, of_folds).held_out
            held_out.append((split, scored))
            if is_chief and number == 1 and (saved := model_folder.read(folder)):
                model_folder.write(params.model_dir, _without_fold(saved))
        summary = _summed_up([scored for _, scored in held_out])
        if not is_chief:
            return Outcome(summary)
        _write_out_of_fold(dataclasses.replace(settings.params, model_dir=params.model_dir), held_out)
        text_files.write_json(files.join(params.model_dir, "cross_validation.json"), FORMAT_VERSION, summary)
        text_files.write_json(files.join(params.model_dir, "eval_results.json"), results.FORMAT_VERSION, summary)
        report = page.write([params.model_dir])
    console.info(f"Each image's answer from the fold that held it out is in out_of_fold.csv, beside {report}.")
    if not params.exports:
        return Outcome(summary)
    wanted = {name: command.get(name) for name in (*_OF_THE_FOLDS_TOGETHER, "model_dir", "checkpoint", "verbose")}
    wanted |= {name: command.get(name) for name in ("calibrate", "reject_unknown")}
    exported = run_one(wanted | {"mode": "export"}, dataclasses.replace(job, spares_same_export=True))
    return Outcome(summary, exported.export_path)
