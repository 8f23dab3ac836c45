"""Keeps a run's report up to date, and previews one that has not begun."""

import contextlib
import functools
from collections.abc import Iterator

import numpy as np

from resnet import job_summary, optimization, report_page, report_pictures
from resnet.common import console, files, report, report_data
from resnet.common.confusion import Confusion
from resnet.common.report_data import Evaluation, Prediction
from resnet.job import Job
from resnet.phases import Plan
from resnet.report_pictures import GRID, ExamplePictures
from resnet.verdict import Verdict

_SCHEDULE_POINTS = 400


class Reporter:
    """Only the chief writes. A failure here is a warning: it is not worth a run."""

    def __init__(self, job: Job) -> None:
        self._job, self._folder = job, job.params.model_dir
        self.writes = bool(self._folder) and job.devices.is_chief
        self._shown_plan: Plan | None = None

    @functools.cached_property
    def _pictures(self) -> ExamplePictures:
        return ExamplePictures(self._job.require_data().split(self._job.params.eval_split))

    @contextlib.contextmanager
    def _harmless(self) -> Iterator[None]:
        try:
            with self._job.stopwatch.timing("report"):
                yield
        except Exception as error:
            console.warning(f"The report could not be brought up to date: {type(error).__name__}: {error}")

    def add_evaluation(self, step: int, examples: np.ndarray) -> None:
        """`examples` has a row for each, in the split's order: its class, the predicted class and its probability."""
        if not self.writes:
            return
        with self._harmless():
            (labels, predicted), probabilities = examples[:, :2].T.astype(int), np.nan_to_num(examples[:, 2])
            sample = np.unique(np.linspace(0, len(labels) - 1, GRID).astype(int)).tolist()
            wrong = np.flatnonzero(labels != predicted)
            mistakes = wrong[np.argsort(-probabilities[wrong], kind="stable")][:GRID].tolist()
            pictures = self._pictures.get({*sample, *mistakes})

            def shown(places: list[int]) -> list[Prediction]:
                return [
                    Prediction(*pictures[at], int(labels[at]), int(predicted[at]), round(float(probabilities[at]), 6))
                    for at in places
                ]

            params = self._job.params
            confusion = Confusion.of(params.class_names, labels, predicted)
            files.write_text(files.join(self._folder, "per_class.csv"), confusion.as_csv())
            report_data.write(
                self._folder, Evaluation(step, params.eval_split, confusion, shown(sample), shown(mistakes))
            )

    def add_training_images(self, plan: Plan) -> None:
        if self.writes and plan != self._shown_plan:
            self._shown_plan = plan
            with self._harmless():
                report_data.write(self._folder, report_pictures.training_batch(self._job, plan))

    def write_page(self, verdict: Verdict | None = None) -> None:
        if self.writes:
            with self._harmless():
                if verdict is not None:
                    verdict.write(self._folder)
                report_page.write([self._folder])


def preview(job: Job) -> None:
    """Writes the schedule and a batch of the last phase, which has the strongest augmentation, and nothing else."""
    params, settings = job.params, job.settings
    steps = np.unique(np.linspace(0, params.train_steps - 1, _SCHEDULE_POINTS).astype(int))
    rates = optimization.schedule(params, job.schedule_offset)(steps).numpy()
    plans = [plan for plan in job.classifier.plans if plan.first_step < params.train_steps]
    run = report.Run(
        f"Preview of {files.basename(files.absolute(params.model_dir))}",
        job_summary.lines(job),
        settings=report_page.settings_table(default=vars(params), derived=settings.derived, given=settings.given),
        batch=report_pictures.training_batch(job, plans[-1]),
        schedule=list(zip(steps.tolist(), rates.tolist(), strict=True)),
    )
    path = files.join(params.model_dir, "preview.html")
    files.write_text(path, report.page([run]))
    console.info(f"Nothing was trained. The schedule and a batch are in {path}.")
