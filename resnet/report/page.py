"""Builds report.html from what model folders hold, without TensorFlow."""

from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import msgspec

from resnet.common.base import console
from resnet.common.base.errors import UserError
from resnet.common.storage import files, run_log
from resnet.report import rendering, stored, verdict
from resnet.report.runs import Run
from resnet.settings import model_folder
from resnet.settings.model_folder import Saved
from resnet.settings.params import SCHEMA

FILE_NAME = "report.html"
T = TypeVar("T")


def settings_table(saved: Saved) -> dict[str, tuple[Any, str]]:
    by_source = {"default": saved.defaults, "derived": saved.derived, "given": saved.given}
    found = {name: (value, source) for source, values in by_source.items() for name, value in values.items()}
    return {name: found[name] for name in SCHEMA.fields if name in found}


def _if_whole(read: Callable[[str], T], model_dir: str, what: str) -> T | None:
    try:
        return read(model_dir)
    except (UserError, msgspec.ValidationError) as error:
        console.warning(f"The report leaves out {what} of {model_dir}, which cannot be read: {error}")
        return None


def _length(planned: int, rows: Sequence[run_log.Row], ending: stored.Ending | None) -> str:
    done = max([ending.step if ending else 0, *(row["step"] for row in rows)])
    how = f"{ending.how} after " if ending and ending.how and ending.step == done else ""
    return how + (f"{done:,} of " if 0 < done < planned else "") + f"{planned:,} steps"


def read_run(model_dir: str, name: str = "") -> Run:
    saved, rows = model_folder.read(model_dir), run_log.read_rows(model_dir)
    if saved is None and not rows:
        raise UserError(f"{model_dir} is not a model folder: it has neither params.yaml nor metrics.jsonl.")

    def part(kind: type[T], what: str) -> T | None:
        return _if_whole(lambda folder: stored.read(folder, kind), model_dir, what)

    summary, settings, ending = [], {}, part(stored.Ending, "the ending")
    if saved is not None:
        params = SCHEMA.build(saved.in_force)
        start = params.resnet_checkpoint or "scratch"
        summary = [
            ("Network", f"{params.describe_network()} at {params.pixels}, {params.num_label_classes:,} classes"),
            ("Data", params.data_dir),
            (
                "Training",
                f"{_length(params.train_steps, rows, ending)} at batch {params.train_batch_size:,}, from {start}",
            ),
        ]
        settings = settings_table(saved)
    judged = _if_whole(verdict.read, model_dir, "the verdict")
    others = part(stored.Others, "the other evaluations") or stored.Others()
    return Run(
        name or files.basename(files.absolute(model_dir)),
        summary,
        rows,
        settings,
        judged.advice if judged else "",
        judged.lines() if judged else (),
        part(stored.Evaluation, "the predictions"),
        part(stored.Batch, "the training images"),
        tagging=part(stored.Tagging, "the predictions"),
        others=[*others.evaluations, *others.taggings],
        calibration=part(stored.Calibration, "the calibration"),
        ending=ending,
    )


def _runs_in(folder: str) -> list[str]:
    """A folder of folds has a run of its own only once they were evaluated together."""
    folds = model_folder.fold_folders(folder, model_folder.folds_in(model_folder.read(folder)))
    begun = [fold for fold in folds if files.exists(files.join(fold, model_folder.FILE_NAME))]
    return [folder] * bool(not begun or run_log.read_rows(folder)) + begun


def write(model_dirs: Sequence[str], path: str = "") -> str:
    """Runs are named by the part of their paths that differs. Returns the page's path."""
    folders = [run for folder in model_dirs for run in _runs_in(files.absolute(folder))]
    shared = files.dirname(folders[0])
    while shared != files.dirname(shared) and not all(folder.startswith(files.join(shared, "")) for folder in folders):
        shared = files.dirname(shared)
    path = path or files.join(model_dirs[0], FILE_NAME)
    if files.is_dir(path):
        raise UserError(f"{path} is a folder. Name the page's file, as in {files.join(path, FILE_NAME)}.")
    files.make_dirs(files.dirname(files.absolute(path)))
    files.write_text(
        path, rendering.page([read_run(folder, folder.removeprefix(files.join(shared, ""))) for folder in folders])
    )
    return path
