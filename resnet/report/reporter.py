"""Keeps a run's report up to date, and previews one that has not begun."""

import contextlib
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import TypeVar

import numpy as np

from resnet.common.base import console
from resnet.common.base.stopwatch import Stopwatch
from resnet.common.storage import files
from resnet.datasets.discovery import DataSet
from resnet.datasets.records import Split
from resnet.report import page, rendering, stored, tag_figures
from resnet.report.charts import Points
from resnet.report.confusion import Confusion
from resnet.report.pictures import GRID, ExamplePictures, of_each_class, training_batch
from resnet.report.stored import Evaluation, Prediction, Tagged, Tagging
from resnet.report.tag_figures import TagFigures
from resnet.report.verdict import Verdict
from resnet.settings import phases
from resnet.settings.params import Params
from resnet.settings.resolution import Settings
from resnet.tasks.kinds import Tags
from resnet.tasks.scored import Scored

T = TypeVar("T")


def write_per_class(params: Params, scored: Scored) -> Confusion | list[TagFigures]:
    path = files.join(params.model_dir, "per_class.csv")
    if isinstance(scored.task, Tags) and scored.probabilities is not None:
        figures = tag_figures.of(params.class_names, scored.task, scored.labels, scored.probabilities)
        files.write_text(path, tag_figures.as_csv(figures))
        return figures
    confusion = Confusion.of(params.class_names, *scored.examples[:, :2].T.astype(int))
    files.write_text(path, confusion.as_csv())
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

    def _shown(self, wrongness: np.ndarray, describe: Callable[[int, str, str], T]) -> list[list[T]]:
        """An even sample, and the worst mistakes. `describe` takes an example's place, picture and file."""
        sample = np.unique(np.linspace(0, len(wrongness) - 1, GRID).astype(int)).tolist()
        wrong = np.flatnonzero(wrongness)
        mistakes = wrong[np.argsort(-wrongness[wrong], kind="stable")][:GRID].tolist()
        pictures = self._pictures.get({*sample, *mistakes})
        return [[describe(at, *pictures[at]) for at in places] for places in (sample, mistakes)]

    def _of_classes(self, scored: Scored, confusion: Confusion) -> Evaluation:
        (labels, predicted), shares = scored.examples[:, :2].T.astype(int), np.nan_to_num(scored.examples[:, 2])

        def describe(at: int, picture: str, file: str) -> Prediction:
            return Prediction(picture, file, int(labels[at]), int(predicted[at]), round(float(shares[at]), 6))

        shown = self._shown((labels != predicted) * (1.0 + shares.astype(float)), describe)
        return Evaluation(scored.step, self._params.eval_split, confusion, *shown)

    def _of_tags(self, scored: Scored, figures: list[TagFigures]) -> Tagging:
        assert isinstance(scored.task, Tags) and scored.probabilities is not None
        names, true, given = (
            np.array(self._params.class_names),
            scored.labels > 0,
            scored.task.given(scored.probabilities),
        )

        def describe(at: int, picture: str, file: str) -> Tagged:
            kinds = true[at] & given[at], given[at] & ~true[at], true[at] & ~given[at]
            return Tagged(picture, file, *(names[kind].tolist() for kind in kinds))

        shown = self._shown(tag_figures.wrongness(scored.task, scored.labels, scored.probabilities), describe)
        return Tagging(scored.step, self._params.eval_split, figures, *shown)

    def add_evaluation(self, scored: Scored) -> None:
        if self.writes:
            with self._harmless():
                found = write_per_class(self._params, scored)
                shown = (
                    self._of_classes(scored, found) if isinstance(found, Confusion) else self._of_tags(scored, found)
                )
                stored.write(self._folder, shown)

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
