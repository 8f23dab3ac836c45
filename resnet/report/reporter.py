"""Keeps a run's report up to date."""

import contextlib
import functools
from collections.abc import Iterator

import numpy as np

from resnet.common.base import console
from resnet.common.base.errors import UserError
from resnet.common.base.stopwatch import Stopwatch
from resnet.common.storage import files
from resnet.datasets.data_set import DataSet
from resnet.datasets.tfrecords.records import Split
from resnet.inference.answers import Runner
from resnet.report import class_figures, page, pictures, stored, task_reports
from resnet.report.pictures import IMAGES_IN_A_GRID, ExamplePictures
from resnet.report.stored import AnyRecord, AppliedFit, Calibration, Measured, OodThreshold
from resnet.report.task_report import Gallery, GalleryImage
from resnet.report.verdict import Verdict
from resnet.settings import phases
from resnet.settings.params import Params
from resnet.tasks.scored import Scored
from resnet.trained.model import TrainedModel


def _write_per_class_csv(model_dir: str, text: str | None) -> None:
    if text is not None:
        files.write_text(files.join(model_dir, class_figures.CSV_FILE_NAME), text)


def write_per_class(params: Params, scored: Scored) -> None:
    """Writes per_class.csv of an evaluation that is not in the report, if its task has classes."""
    task_report = task_reports.for_task(scored.task.name)
    record = task_report.record(Measured(scored.step, params.eval_split), scored, params.class_names)
    _write_per_class_csv(params.model_dir, task_report.per_class_csv(record))


def _applied_fit(model: TrainedModel) -> AppliedFit:
    fit = model.members[0].fit
    if fit is None:
        return AppliedFit(model.step)
    ood = None
    if model.ood_detector is not None:
        threshold = model.ood_detector.threshold
        kept = sum(score >= threshold for score in fit.validation_scores)
        ood = OodThreshold(threshold=threshold, kept=kept, count=len(fit.validation_scores))
    temperature = model.temperature if model.options.calibrate else None
    return AppliedFit(model.step, temperature=temperature, ood=ood)


class Reporter:
    """Only the chief writes, and only to a model folder. A failure here is a warning: it is not worth a run."""

    def __init__(self, params: Params, data: DataSet, is_chief: bool, stopwatch: Stopwatch) -> None:
        self._params = params
        self._data = data
        self._stopwatch = stopwatch
        self._model_dir = params.model_dir
        self._writes = bool(params.model_dir) and is_chief
        self._task_report = task_reports.for_task(params.task.name)
        self._shown_phase: int | None = None

    @property
    def _eval_split(self) -> Split:
        return self._data.split(self._params.eval_split)

    @functools.cached_property
    def _pictures(self) -> ExamplePictures:
        return ExamplePictures(self._eval_split)

    @contextlib.contextmanager
    def _warning_on_failure(self) -> Iterator[None]:
        """Also counts the time as the report's."""
        try:
            with self._stopwatch.timing("report"):
                yield
        except Exception as error:
            console.warning(f"The report could not be brought up to date: {type(error).__name__}: {error}")

    def _gallery(self, wrongness: np.ndarray, explained: np.ndarray, runner: Runner | None) -> Gallery:
        """With a `runner`, each mistake has a heat map of its `explained` output."""
        evenly_spaced = np.linspace(0, len(wrongness) - 1, IMAGES_IN_A_GRID).astype(int)
        sample: list[int] = np.unique(evenly_spaced).tolist()
        wrong = np.flatnonzero(wrongness)
        worst_first = wrong[np.argsort(-wrongness[wrong], kind="stable")]
        mistakes: list[int] = worst_first[:IMAGES_IN_A_GRID].tolist()

        shown = self._pictures.get({*sample, *mistakes})
        heat_maps = {}
        if runner is not None:
            with self._warning_on_failure():
                outputs = {place: int(explained[place]) for place in mistakes if shown[place].picture}
                heat_maps = pictures.heat_maps(self._eval_split, outputs, runner)

        def example(place: int, heat_map: str = "") -> GalleryImage:
            return GalleryImage(place=place, file=shown[place].file, picture=shown[place].picture, heat_map=heat_map)

        return Gallery(
            sample=[example(place) for place in sample],
            mistakes=[example(place, heat_maps.get(place, "")) for place in mistakes],
        )

    def _read(self, record_type: type[AnyRecord]) -> AnyRecord | None:
        """Returns None if there is no such record that can be read, or this is not the chief."""
        if not self._writes:
            return None
        try:
            return stored.read(self._model_dir, record_type)
        except UserError:  # The page will warn of it.
            return None

    @property
    def headline(self) -> Measured | None:
        """The evaluation that the page begins with, or None."""
        return self._read(self._task_report.record_type)

    def shows_another_model(self, model: TrainedModel) -> bool:
        """Returns whether the page begins with another checkpoint or temperature. Only the chief knows."""
        headline = self.headline
        if headline is None:
            return False
        fit = self._read(AppliedFit)
        temperature = fit.temperature if fit and fit.step == headline.step else None
        return headline.step != model.step or (temperature or 1) != model.temperature

    def add_evaluation(
        self, scored: Scored, runner: Runner | None = None, is_headline: bool = True, is_latest: bool = True
    ) -> None:
        """`runner` has the weights that were evaluated. per_class.csv is of the latest, as eval_results.json is."""
        if not self._writes:
            return
        with self._warning_on_failure():
            common = Measured(
                step=scored.step,
                split=self._params.eval_split,
                data=self._data.location,
                identity=f"{self._eval_split.identity}/{len(scored.examples)}",
                metrics=scored.metrics,
                reliability=scored.reliability,
            )
            record = self._task_report.record(common, scored, self._params.class_names)
            if is_latest:
                _write_per_class_csv(self._model_dir, self._task_report.per_class_csv(record))
            make_gallery = functools.partial(self._gallery, runner=runner if self._params.report_heat_maps else None)
            record = self._task_report.with_pictures(record, scored, make_gallery)
            if is_headline:
                stored.write(self._model_dir, record)
            else:
                stored.add_other(self._model_dir, record)

    def add_model(self, model: TrainedModel) -> None:
        """Notes the temperature and the out-of-distribution threshold of the model that the page begins with."""
        if not self._writes or model.is_ensemble:  # An ensemble's are its folds', and they have noted their own.
            return
        with self._warning_on_failure():
            fit = _applied_fit(model)
            is_fitted = fit.temperature is not None or fit.ood is not None
            was_fitted = stored.exists(self._model_dir, AppliedFit) or stored.exists(self._model_dir, Calibration)
            if is_fitted or was_fitted:
                stored.write(self._model_dir, fit)

    def add_ending(self, step: int, how: str = "", best: int | None = None) -> None:
        if not self._writes:
            return
        with self._warning_on_failure():
            stored.write(self._model_dir, stored.Ending(step=step, how=how, best=best))

    def add_training_images(self, phase: int) -> None:
        """Stores a batch of that phase, unless the last call did."""
        if not self._writes or phase == self._shown_phase:
            return
        self._shown_phase = phase
        with self._warning_on_failure():
            batch = pictures.training_batch(self._data.split("train"), self._params, phases.of(self._params)[phase])
            stored.write(self._model_dir, batch)

    def judge(self) -> None:
        """Shows the verdict on the model, and keeps it as a file."""
        if not self._writes:
            return
        with self._warning_on_failure():
            diagnosis = page.read_run(self._model_dir).diagnosis
            if diagnosis is not None:
                diagnosis.show()
                diagnosis.write(self._model_dir)

    def write_page(self, verdict: Verdict | None = None) -> None:
        """Also writes the verdict on the speed, if there is a new one."""
        if not self._writes:
            return
        with self._warning_on_failure():
            if verdict is not None:
                verdict.write(self._model_dir)
            page.write([self._model_dir])
