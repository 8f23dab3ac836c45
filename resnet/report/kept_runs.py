"""Reads kept evaluations for a comparison: a run's answers, and the whole of an export's."""

import dataclasses
import itertools

from resnet.common.base.errors import UserError
from resnet.common.storage import files, text_files
from resnet.inference import exports
from resnet.report import kept, task_reports
from resnet.report.kept import Answers
from resnet.report.runs import Run
from resnet.trained import data_record


def _without_images(answers: Answers, images: set[str]) -> Answers:
    is_kept = [image not in images for image in answers.images]
    columns = ("images", "files", "labels", "answers", "errors")
    shortened = {name: list(itertools.compress(getattr(answers, name), is_kept)) for name in columns}
    return dataclasses.replace(answers, **shortened)  # type: ignore[arg-type]


def with_answers(run: Run, model_dir: str, trained_in: list[str]) -> Run:
    """Returns the run with the answers of its headline's checkpoint, but for images that it was trained on."""
    trained_on = {f"{digest:016x}" for digest in data_record.read_digests(trained_in).tolist()}
    fair = []
    for _, answers in kept.read_all(model_dir):
        if run.headline and answers.step == run.headline.step and not answers.export:
            is_out_of_fold = answers.split == "out-of-fold" or (bool(run.folds) and answers.split == "validation")
            fair.append(answers if is_out_of_fold else _without_images(answers, trained_on))
    return dataclasses.replace(run, answers=fair)


def of_exports(path: str, name: str) -> list[Run]:
    """Returns a run for each evaluated file of the export at `path`; or none, if that is no export."""
    export = exports.find(path)
    if export is None:
        return []
    by_file: dict[str, list[tuple[str, Answers]]] = {}
    named = exports.in_version(export.folder).values() if files.is_dir(path) else [export]
    wanted = set(map(kept.export_name, named))
    # Results lie in whichever was evaluated: the version, or the folder of versions.
    for folder, answers in itertools.chain(*map(kept.read_all, (files.dirname(export.folder), export.folder))):
        if answers.export in wanted:
            by_file.setdefault(files.basename(answers.export), []).insert(0, (folder, answers))
    if not by_file:
        raise UserError(f"{path} has not been evaluated. Run --mode=eval with it as --model_dir, and with --data_dir.")
    runs = []
    for file, evaluations in by_file.items():
        task_report = task_reports.for_task(evaluations[0][1].task)
        newest, *others = [
            text_files.read_json(files.join(folder, kept.RECORD_FILE), kept.FORMAT_VERSION, task_report.record_type)
            for folder, _ in evaluations
        ]
        full_name = f"{name}/{file}" if files.is_dir(path) else name
        answers_of_file = [answers for _, answers in evaluations]
        runs.append(Run(full_name, task_report=task_report, evaluation=newest, others=others, answers=answers_of_file))
    return runs
