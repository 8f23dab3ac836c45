"""Keeps a run's report up to date, and previews one that has not begun."""

import contextlib
import functools
from collections.abc import Iterator, Sequence

import numpy as np

from resnet.common.base import console
from resnet.common.base.stopwatch import Stopwatch
from resnet.common.storage import files
from resnet.datasets.discovery import DataSet
from resnet.datasets.records import Split
from resnet.report import page, rendering, stored
from resnet.report.charts import Points
from resnet.report.confusion import Confusion
from resnet.report.pictures import GRID, ExamplePictures, of_each_class, training_batch
from resnet.report.stored import Evaluation, Prediction
from resnet.report.verdict import Verdict
from resnet.settings import phases
from resnet.settings.params import Params
from resnet.settings.resolution import Settings


def write_per_class(params: Params, examples: np.ndarray) -> Confusion:
    confusion = Confusion.of(params.class_names, *examples[:, :2].T.astype(int))
    files.write_text(files.join(params.model_dir, "per_class.csv"), confusion.as_csv())
    return confusion


class Reporter:
    """Only the chief writes. A failure here is a warning: it is not worth a run."""

    def __init__(self, params: Params, data: DataSet, is_chief: bool, stopwatch: Stopwatch) -> None:
        self._params, self._data, self._folder, self._stopwatch = params, data, params.model_dir, stopwatch
        self.writes = bool(self._folder) and is_chief
        self._shown_phase: int | None = None

    @functools.cached_property
    def _pictures(self) -> ExamplePictures:
        return ExamplePictures(self._data.split(self._params.eval_split))

    @contextlib.contextmanager
    def _harmless(self) -> Iterator[None]:
        try:
            with self._stopwatch.timing("report"):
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

            confusion, split = write_per_class(self._params, examples), self._params.eval_split
            stored.write(self._folder, Evaluation(step, split, confusion, shown(sample), shown(mistakes)))

    def add_training_images(self, phase: int) -> None:
        if self.writes and phase != self._shown_phase:
            self._shown_phase, params = phase, self._params
            with self._harmless():
                stored.write(self._folder, training_batch(self._data.split("train"), params, phases.of(params)[phase]))

    def write_page(self, verdict: Verdict | None = None) -> None:
        if self.writes:
            with self._harmless():
                if verdict is not None:
                    verdict.write(self._folder)
                page.write([self._folder])


def preview(settings: Settings, train: Split, summary: Sequence[tuple[str, str]], rates: Points) -> None:
    """Writes the data, the schedule and a batch of the last phase, which has the strongest augmentation."""
    params = settings.params
    *_, last = (phase for phase in phases.of(params) if phase.first_step < params.train_steps)
    name, table = f"Preview of {files.basename(params.model_dir)}", page.settings_table(settings.as_saved())
    batch, by_class = training_batch(train, params, last), of_each_class(train, params)
    run = rendering.Run(name, summary, settings=table, batch=batch, schedule=rates, by_class=by_class)
    files.write_text(path := files.join(params.model_dir, "preview.html"), rendering.page([run]))
    console.info(f"Nothing was trained. The schedule and a batch are in {path}.")
