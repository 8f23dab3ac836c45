"""Keeps a run's report up to date, and previews one that has not begun."""

import contextlib
import dataclasses
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any, TypeVar

import numpy as np

from resnet.common.base import console
from resnet.common.base.errors import UserError
from resnet.common.base.stopwatch import Stopwatch
from resnet.common.storage import files
from resnet.datasets.data_set import DataSet
from resnet.datasets.tfrecords.records import Split
from resnet.inference.answers import Runner
from resnet.report import page, rendering, stored, tag_figures
from resnet.report.charts import Points
from resnet.report.confusion import Confusion
from resnet.report.pictures import GRID, ExamplePictures, heat_maps, of_each_class, training_batch
from resnet.report.runs import Run
from resnet.report.stored import Classified, Evaluation, Measured, Tagged, Tagging
from resnet.report.tag_figures import TagFigures
from resnet.report.verdict import Verdict
from resnet.settings import phases
from resnet.settings.params import Params
from resnet.settings.resolution import Settings
from resnet.tasks.multi_label import MultiLabel
from resnet.tasks.scored import Scored
from resnet.trained.model import TrainedModel

T = TypeVar("T", Classified, Tagged)


def _per_class(params: Params, scored: Scored) -> Confusion | list[TagFigures]:
    if isinstance(scored.task, MultiLabel) and scored.probabilities is not None:
        return tag_figures.of(params.class_names, scored.task, scored.labels, scored.probabilities)
    return Confusion.of(params.class_names, *scored.examples[:, :2].T.astype(int))


def write_per_class(params: Params, scored: Scored) -> None:
    _write_figures(params, _per_class(params, scored))


def _write_figures(params: Params, found: Confusion | list[TagFigures]) -> None:
    text = found.as_csv() if isinstance(found, Confusion) else tag_figures.as_csv(found)
    files.write_text(files.join(params.model_dir, "per_class.csv"), text)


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

    def _shown(
        self, wrongness: np.ndarray, blamed: np.ndarray, describe: Callable[[int, str, str], T], runner: Runner | None
    ) -> list[list[T]]:
        """An even sample, and the worst mistakes. `describe` takes an example's place, picture and file.

        With a `runner`, each mistake has a heat map of its `blamed` class.
        """
        sample: list[int] = np.unique(np.linspace(0, len(wrongness) - 1, GRID).astype(int)).tolist()
        wrong = np.flatnonzero(wrongness)
        mistakes: list[int] = wrong[np.argsort(-wrongness[wrong], kind="stable")][:GRID].tolist()
        pictures, heat = self._pictures.get({*sample, *mistakes}), {}
        if runner is not None:
            with self._harmless():
                classes = {at: int(blamed[at]) for at in mistakes if pictures[at][0]}
                heat = heat_maps(self._data.split(self._params.eval_split), classes, runner)
        lit = [dataclasses.replace(describe(at, *pictures[at]), heat=heat.get(at, "")) for at in mistakes]
        return [[describe(at, *pictures[at]) for at in sample], lit]

    def _about(self, scored: Scored, is_right: np.ndarray) -> dict[str, Any]:
        identity = f"{self._data.split(self._params.eval_split).identity}/{len(is_right)}"
        about = {"data": self._data.location, "identity": identity, "hits": stored.packed(is_right)}
        return about | {"metrics": scored.metrics, "reliability": scored.reliability}

    def _of_classes(self, scored: Scored, confusion: Confusion, runner: Runner | None) -> Evaluation:
        (labels, predicted), shares = scored.examples[:, :2].T.astype(int), np.nan_to_num(scored.examples[:, 2])

        def describe(at: int, picture: str, file: str) -> Classified:
            return Classified(picture, file, int(labels[at]), int(predicted[at]), round(float(shares[at]), 6))

        shown = self._shown((labels != predicted) * (1.0 + shares.astype(float)), predicted, describe, runner)
        return Evaluation(
            scored.step, self._params.eval_split, confusion, *shown, **self._about(scored, labels == predicted)
        )

    def _of_tags(self, scored: Scored, figures: list[TagFigures], runner: Runner | None) -> Tagging:
        assert isinstance(scored.task, MultiLabel) and scored.probabilities is not None
        names, true = np.array(self._params.class_names), scored.labels > 0
        given = scored.task.is_given(scored.probabilities)

        def describe(at: int, picture: str, file: str) -> Tagged:
            kinds = true[at] & given[at], given[at] & ~true[at], true[at] & ~given[at]
            return Tagged(picture, file, *(names[kind].tolist() for kind in kinds))

        wrongness = tag_figures.wrongness(scored.task, scored.labels, scored.probabilities)
        shown = self._shown(wrongness.max(1), wrongness.argmax(1), describe, runner)
        return Tagging(
            scored.step, self._params.eval_split, figures, *shown, **self._about(scored, (true == given).all(1))
        )

    @property
    def headline(self) -> Measured | None:
        """The evaluation that the page begins with."""
        with contextlib.suppress(UserError):  # The page says so.
            return (
                stored.read(self._folder, Tagging if self._params.multi_label else Evaluation) if self.writes else None
            )
        return None

    def add_evaluation(
        self, scored: Scored, runner: Runner | None = None, is_headline: bool = True, is_latest: bool = True
    ) -> None:
        """`runner` has the weights that were evaluated. per_class.csv is of the latest, as eval_results.json is."""
        if self.writes:
            with self._harmless():
                found, runner = _per_class(self._params, scored), runner if self._params.report_heat_maps else None
                if is_latest:
                    _write_figures(self._params, found)
                shown = (
                    self._of_classes(scored, found, runner)
                    if isinstance(found, Confusion)
                    else self._of_tags(scored, found, runner)
                )
                stored.write(self._folder, shown) if is_headline else stored.add_other(self._folder, shown)

    def add_model(self, model: TrainedModel) -> None:
        """Notes what was fitted for the model that the page begins with."""

    def add_ending(self, step: int, how: str = "", best: int | None = None) -> None:
        if self.writes:
            with self._harmless():
                stored.write(self._folder, stored.Ending(step, how, best))

    def judge(self) -> None:
        """Shows the verdict on the model, and keeps it as a file."""
        if self.writes:
            with self._harmless():
                if (found := page.read_run(self._folder).diagnosis) is not None:
                    found.show()
                    found.write(self._folder)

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
    run = Run(name, summary, settings=table, batch=batch, schedule=rates, by_class=by_class)
    files.write_text(path := files.join(params.model_dir, "preview.html"), rendering.page([run]))
    console.info(f"Nothing was trained. The schedule and a batch are in {path}.")
