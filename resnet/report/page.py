"""Builds report.html from what model folders hold, without TensorFlow."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import TypeVar

from resnet.common.base import console
from resnet.common.base.errors import UserError, short_list
from resnet.common.storage import files, run_log
from resnet.report import cross_validation, kept_runs, rendering, stored, task_reports, verdict
from resnet.report.advice import Advisor
from resnet.report.runs import Run, SettingInForce
from resnet.report.verdict import Verdict
from resnet.settings import model_folder
from resnet.settings.model_folder import Saved
from resnet.settings.params import SCHEMA, Params
from resnet.trained import held_out_store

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
    outputs = f"{params.num_label_classes:,} classes"
    if not params.task.has_classes:
        outputs = f"predicting {short_list(params.class_names)}"
    return [
        ("Network", f"{params.describe_network()} at {params.pixels}, {outputs}"),
        ("Data", params.data_dir or "an input_fn"),
        ("Training", f"{length}, from {first_weights}"),
    ]


def _whole_seconds(run: Run, params: Params, speed: Verdict | None) -> float | None:
    """Returns the time of the whole run from its start, though the last command may have made only a part of it."""
    if run.folds:
        known = [fold.advisor.seconds for fold in run.folds if fold.advisor and fold.advisor.seconds]
        return sum(known) if known else None
    if speed is None or not speed.figures.images_per_sec:
        return None
    figures = speed.figures
    around_steps = (1 - figures.time_fraction("training steps", "waiting for input")) * sum(figures.seconds.values())
    return around_steps + params.train_steps * params.train_batch_size / speed.figures.images_per_sec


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
        mirrored=part("the mirrored classes", stored.read, stored.Mirrored),
        folds=[read_run(folder) for folder in fold_folders],
        fold_statistics=part("the means over the folds", cross_validation.read) if fold_folders else None,
    )
    if params is None or saved is None:
        return run
    invocation = part("how it was started", stored.read, stored.Invocation) or stored.Invocation()
    seconds = _whole_seconds(run, params, speed)
    params = dataclasses.replace(params, eval_split=run.split)
    targets = part("the targets", held_out_store.stored_targets) or {}
    is_search = run.leaderboard is not None
    advisor = Advisor(files.absolute(model_dir), params, saved.given, invocation, seconds, is_search, targets)
    return dataclasses.replace(run, summary=_summary(run, params), advisor=advisor)


def _distinct_names(folders: Sequence[str]) -> list[str]:
    """Returns each absolute path without the parent folder that all of them share."""
    parent = files.dirname(folders[0])
    while parent != files.dirname(parent):
        if all(folder.startswith(files.join(parent, "")) for folder in folders):
            break
        parent = files.dirname(parent)
    return [folder.removeprefix(files.join(parent, "")) for folder in folders]


def _runs_at(folder: str, name: str, is_compared: bool) -> list[Run]:
    saved = model_folder.read(folder) if files.is_dir(folder) else None
    exported = [] if saved else kept_runs.of_exports(folder, name)
    if exported:
        return exported
    run = read_run(folder, name)
    return [kept_runs.with_answers(run, folder, _begun_folds(folder, saved) or [folder]) if is_compared else run]


def read_runs(paths: Sequence[str]) -> list[Run]:
    """Returns the runs of model folders and exports. An export gives one for each of its files that was evaluated."""
    folders = list(dict.fromkeys(map(files.absolute, paths)))
    named = zip(folders, _distinct_names(folders), strict=True)
    return [run for folder, name in named for run in _runs_at(folder, name, is_compared=len(folders) > 1)]


def write_runs(runs: Sequence[Run], path: str) -> None:
    if files.is_dir(path):
        raise UserError(f"{path} is a folder. Name the page's file, as in {files.join(path, FILE_NAME)}.")
    files.make_dirs(files.dirname(files.absolute(path)))
    files.write_text(path, rendering.page(runs))


def write(model_dirs: Sequence[str], path: str = "") -> str:
    """Writes the page of one run, or of several side by side. Returns its path, by default in the first folder."""
    path = path or files.join(model_dirs[0], FILE_NAME)
    write_runs(read_runs(model_dirs), path)
    return path
