"""--num_folds: an ordinary run for each fold, and then what they show together."""

import contextlib
import dataclasses
from collections.abc import Callable
from typing import Any

from resnet.common.base import console
from resnet.common.base.errors import UserError
from resnet.common.config.schema import Scope
from resnet.common.storage import claim, files
from resnet.common.storage.checkpoints import CheckpointFolder
from resnet.settings import checks, model_folder, resolution
from resnet.settings.declarations import ExportSettings
from resnet.settings.model_folder import Saved
from resnet.settings.params import SCHEMA, Given
from resnet.startup.context import HeldOut, Outcome
from resnet.startup.job import Job
from resnet.trained import held_out_store

RunCommand = Callable[[Given, Job], Outcome]


def command_for_folds(given: Given) -> Given | None:
    """Returns the command with what its folder was given before, if it is to train folds; else None."""
    model_dir = given.model_dir
    if not (given.trains and model_dir):
        return None
    saved = model_folder.read(model_dir)
    count = model_folder.folds_in(saved)
    has_run = any(CheckpointFolder(folder).steps() for folder in model_folder.fold_folders(model_dir, count))
    if has_run and (given.fold or given.values.get("num_folds", count) != count):
        raise UserError(f"{model_dir} holds a run of {count} folds. Use a new --model_dir.")
    if saved and count and (has_run or not given.names_data):
        return Given(SCHEMA.within(saved.given, *model_folder.LASTING) | given.values, given.has_input_fn)
    is_one_fold = given.fold or (saved and saved.in_force.get("fold"))
    if not given.num_folds or is_one_fold:
        return None
    if CheckpointFolder(model_dir).steps():
        raise UserError(f"{model_dir} holds one model, and cannot take folds. Use a new --model_dir.")
    return given


def _train_folds(given: Given, job: Job, run_command: RunCommand, is_chief: bool) -> list[HeldOut]:
    """Returns each fold's scores. The folder's own params.yaml becomes the first fold's, without its number."""
    folders = model_folder.fold_folders(given.model_dir, given.num_folds or 0)
    if is_chief and not CheckpointFolder(folders[0]).steps():
        chosen = {name: value for name, value in given.values.items() if value is not None}
        model_folder.write(given.model_dir, Saved(chosen, {}, {}))
    command = given.without([*SCHEMA.in_group(ExportSettings), *held_out_store.SETTINGS])
    if not command.evaluates:
        command = command.updated(eval_after_training=True)
    job = dataclasses.replace(job, returns_scores=True, is_one_of_the_folds=True, shared_features={})
    results = []
    for number, folder in enumerate(folders, 1):
        if number > 1:
            console.info("")
        console.info(f"Fold {number} of {len(folders)}")
        outcome = run_command(command.updated(model_dir=folder, fold=number), job)
        assert outcome.held_out is not None, "the job asks for scores"
        results.append(outcome.held_out)
        held_out_store.targets_in_force(outcome.held_out.params, given.values)  # It refuses a misspelt class early.
        saved = model_folder.read(folder) if is_chief and number == 1 else None
        if saved:
            model_folder.write(given.model_dir, saved.without("fold"))
    return results


def _train_and_summarize(given: Given, job: Job, run_command: RunCommand, is_chief: bool) -> dict[str, Any]:
    with contextlib.ExitStack() as stack:
        if is_chief:
            files.require_writable(given.model_dir, "model_dir")
            if given.exports:
                files.require_writable(given.export_dir, "export_dir")
            stack.enter_context(claim.claimed(given.model_dir))
        results = _train_folds(given, job, run_command, is_chief)
        from resnet.evaluation import out_of_fold  # It imports TensorFlow, which had to wait for the first fold.

        summary = out_of_fold.summarize(results)
        if is_chief:
            params = dataclasses.replace(results[-1].params, model_dir=given.model_dir)
            points = out_of_fold.store_answers(params, results, given.values)
            out_of_fold.write(params, results, summary, points, job.caller)
    return summary


def _export_command(given: Given) -> Given:
    """Returns the command that exports the folds together. All that lasts is in the folder by now."""
    command = given.only(SCHEMA.within(given.values, Scope.COMMAND)).updated(mode="export")
    return command.only([name for name in command.values if resolution.unmet_need(name, command) is None])


def run(given: Given, job: Job, run_command: RunCommand, is_chief: bool) -> Outcome:
    """Returns the means over the folds, and the export of their ensemble if one is asked for."""
    checks.check_command(given)
    if given.is_dry_run:
        return run_command(given.updated(fold=1), job)
    checks.refuse_what_the_task_lacks(given)
    if given.eval_split != "validation" or given.values.get("num_eval_images"):
        raise UserError("Each fold is evaluated on all that it holds out. Drop eval_split and num_eval_images.")
    if given.export_moving_average and given.exports and not given.moving_average_decay:
        raise UserError("export_moving_average needs a moving_average_decay above 0, such as 0.9999.")
    summary = _train_and_summarize(given, job, run_command, is_chief)
    if not (is_chief and given.exports):
        return Outcome(summary)
    exported = run_command(_export_command(given), dataclasses.replace(job, skips_repeated_export=True))
    return Outcome(summary, exported.export_path)
