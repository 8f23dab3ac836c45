"""Builds report.html from what model folders hold, without TensorFlow."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import TypeVar

from resnet.common.base import console
from resnet.common.base.errors import UserError
from resnet.common.storage import files, run_log
from resnet.report import cross_validation, rendering, stored, task_reports, verdict
from resnet.report.runs import Run, SettingInForce
from resnet.settings import model_folder
from resnet.settings.model_folder import Saved
from resnet.settings.params import SCHEMA, Params

FILE_NAME = "report.html"
T = TypeVar("T")


def settings_table(saved: Saved) -> dict[str, SettingInForce]:
    """Returns the settings in the order of their declarations."""
    by_source = {"default": saved.defaults, "derived": saved.derived, "given": saved.given}
    in_force = {}
    for source, values in by_source.items():
        for name, value in values.items():
            in_force[name] = SettingInForce(value, source)
    return {name: in_force[name] for name in SCHEMA.fields if name in in_force}


def _training_length(run: Run, planned_steps: int) -> str:
    """Returns a text such as "stopped early after 40 of 100 steps"."""
    text = f"{planned_steps:,} steps"
    if run.folds:
        return f"{run.setting('num_folds')} folds of {text}"
    if 0 < run.steps < planned_steps:
        text = f"{run.steps:,} of {text}"
    if run.ending and run.ending.how and run.ending.step == run.steps:
        text = f"{run.ending.how} after {text}"
    return text


def _summary(run: Run, params: Params) -> list[tuple[str, str]]:
    length = f"{_training_length(run, params.train_steps)} at batch {params.train_batch_size:,}"
    first_weights = params.resnet_checkpoint or "scratch"
    if run.leaderboard and run.leaderboard.rows:
        length = f"a head by ridge regression ({params.head.describe()})"
        first_weights = run.leaderboard.rows[0].features
    return [
        ("Network", f"{params.describe_network()} at {params.pixels}, {params.num_label_classes:,} classes"),
        ("Data", params.data_dir or "an input_fn"),
        ("Training", f"{length}, from {first_weights}"),
    ]


def _begun_folds(model_dir: str, saved: Saved | None) -> list[str]:
    """Returns the folders of the folds that have begun. A folder of one model has none."""
    folders = model_folder.fold_folders(model_dir, model_folder.folds_in(saved))
    return [folder for folder in folders if files.exists(files.join(folder, model_folder.FILE_NAME))]


def read_run(model_dir: str, name: str = "") -> Run:
    """Returns the run, without any part that cannot be read. Raises UserError if it is not a model folder."""
    saved = model_folder.read(model_dir)
    rows = run_log.read_rows(model_dir)
    if saved is None and not rows:
        raise UserError(f"{model_dir} is not a model folder: it has neither params.yaml nor metrics.jsonl.")
    fold_folders = _begun_folds(model_dir, saved)
    if saved and fold_folders and not saved.derived:  # The folder gets its derived settings when the first fold ends.
        saved = (model_folder.read(fold_folders[0]) or saved).without("fold")
    params = SCHEMA.build(saved.in_force) if saved else None
    task_report = task_reports.for_task(params.task.name) if params else task_reports.for_stored_evaluation(model_dir)

    def part(what: str, read: Callable[..., T], *arguments: object) -> T | None:
        """Returns what `read` finds in the folder, or warns and returns None."""
        try:
            return read(model_dir, *arguments)
        except UserError as error:
            console.warning(f"The report leaves out {what} of {model_dir}, which cannot be read: {error}")
            return None

    speed = part("the verdict", verdict.read)
    run = Run(
        name=name or files.basename(files.absolute(model_dir)),
        settings=settings_table(saved) if saved else {},
        task_report=task_report,
        rows=rows,
        verdict=speed.advice if speed else "",
        measurements=speed.lines() if speed else (),
        batch=part("the training images", stored.read, stored.Batch),
        ending=part("the ending", stored.read, stored.Ending),
        evaluation=part("the predictions", stored.read, task_report.record_type),
        others=part("the other evaluations", stored.read_others, task_report.record_type) or (),
        calibration=part("the calibration", stored.read, stored.Calibration),
        applied_fit=part("the temperature and the threshold", stored.read, stored.AppliedFit),
        leaderboard=part("the leaderboard", stored.read, stored.Leaderboard),
        folds=[read_run(folder) for folder in fold_folders],
        fold_statistics=part("the means over the folds", cross_validation.read) if fold_folders else None,
    )
    if params is None:
        return run
    return dataclasses.replace(run, summary=_summary(run, params))


def _distinct_names(folders: Sequence[str]) -> list[str]:
    """Returns each absolute path without the parent folder that all of them share."""
    parent = files.dirname(folders[0])
    while parent != files.dirname(parent):
        if all(folder.startswith(files.join(parent, "")) for folder in folders):
            break
        parent = files.dirname(parent)
    return [folder.removeprefix(files.join(parent, "")) for folder in folders]


def write(model_dirs: Sequence[str], path: str = "") -> str:
    """Writes the page of one run, or of several side by side. Returns its path, by default in the first folder."""
    path = path or files.join(model_dirs[0], FILE_NAME)
    if files.is_dir(path):
        raise UserError(f"{path} is a folder. Name the page's file, as in {files.join(path, FILE_NAME)}.")
    folders = [files.absolute(model_dir) for model_dir in model_dirs]
    runs = [read_run(folder, name) for folder, name in zip(folders, _distinct_names(folders), strict=True)]
    files.make_dirs(files.dirname(files.absolute(path)))
    files.write_text(path, rendering.page(runs))
    return path
