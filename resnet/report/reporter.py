"""Keeps a run's report up to date."""

import contextlib
import dataclasses
import functools
from collections.abc import Iterator, Sequence

import numpy as np

from resnet.common.base import console
from resnet.common.base.errors import UserError
from resnet.common.base.stopwatch import Stopwatch
from resnet.common.storage import files, text_files
from resnet.datasets.data_set import DataSet
from resnet.datasets.tfrecords.records import Split
from resnet.inference.answers import Runner
from resnet.inference.exports import Export
from resnet.report import (
    class_figures,
    diagnosis,
    kept,
    mirroring,
    operating_points,
    page,
    pictures,
    results,
    slices,
    stored,
    task_reports,
)
from resnet.report.pictures import IMAGES_IN_A_GRID, ExamplePictures
from resnet.report.single_label import SingleLabelEvaluation
from resnet.report.stored import AnyRecord, AppliedFit, Calibration, Measured, OodThreshold, SliceFigures
from resnet.report.task_report import Gallery, GalleryImage, Outcomes
from resnet.report.verdict import Verdict
from resnet.settings import phases
from resnet.settings.commands import Caller
from resnet.settings.params import Params
from resnet.tasks.scored import Scored
from resnet.trained.model import TrainedModel


def _applied_fit(model: TrainedModel) -> AppliedFit:
    fit = model.members[0].fit
    if fit is None:
        return AppliedFit(model.step)
    ood = None
    if model.ood_detector is not None:
        threshold = model.ood_detector.threshold
        kept_count = sum(score >= threshold for score in fit.validation_scores)
        ood = OodThreshold(threshold=threshold, kept=kept_count, count=len(fit.validation_scores))
    temperature = model.temperature if model.options.calibrate else None
    return AppliedFit(model.step, temperature=temperature, ood=ood)


class Reporter:
    """Only the chief writes, and only to a model folder. A failure here is a warning: it is not worth a run."""

    def __init__(
        self, params: Params, data: DataSet, is_chief: bool, stopwatch: Stopwatch, caller: Caller | None = None
    ) -> None:
        self._params = params
        self._data = data
        self._stopwatch = stopwatch
        self._model_dir = params.model_dir
        self._writes = bool(params.model_dir) and is_chief
        self._task_report = task_reports.for_task(params.task.name)
        self._caller = caller
        self._slices: Sequence[SliceFigures] = ()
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

    def _answers(self, scored: Scored, outcomes: Outcomes, export: str) -> kept.Answers:
        split = self._params.eval_split
        count = len(outcomes.errors)
        digests = [f"{digest:016x}" for digest in self._data.digests(split)[:count].tolist()]
        return kept.Answers(
            task=scored.task.name,
            step=scored.step,
            split=split,
            export=export,
            root=self._data.root,
            images=digests or [f"{self._eval_split.identity}#{place}" for place in range(count)],
            files=self._file_names[:count],
            labels=outcomes.labels,
            answers=outcomes.answers,
            errors=outcomes.errors.tolist(),
        )

    @functools.cached_property
    def _file_names(self) -> list[str]:
        """Those of the evaluated split. Records are read for them only where slices need them."""
        names = self._data.file_names(self._params.eval_split)
        return names or [example.name for example in (self._eval_split.examples() if self._data.slices else ())]

    def _record(self, scored: Scored, outcomes: Outcomes | None) -> Measured:
        """Returns what is stored of an evaluation, as yet without pictures."""
        self._slices = ()
        if self._data.slices and outcomes:
            names = self._file_names[: len(outcomes.errors)]
            self._slices = slices.figures(
                scored, [self._data.slices.get(name, slices.NO_VALUE) for name in names], outcomes.errors
            )
        common = Measured(
            step=scored.step,
            split=self._params.eval_split,
            data=self._data.location,
            identity=f"{self._eval_split.identity}/{len(scored.examples)}",
            metrics=scored.metrics,
            reliability=scored.reliability,
            slice_column=self._params.slice_column if self._slices else "",
            slices=self._slices,
            points=operating_points.figures(scored, self._params.class_names),
        )
        return self._task_report.record(common, scored, self._params.class_names)

    def _write_tables(self, folder: str, record: Measured) -> None:
        """A table that this evaluation lacks is removed, so that none of an earlier one passes for its own."""
        tables = {
            class_figures.CSV_FILE_NAME: self._task_report.per_class_csv(record),
            slices.FILE_NAME: slices.as_csv(record.slices) if record.slices else None,
        }
        for name, text in tables.items():
            if text is None:
                files.remove(files.join(folder, name))
            else:
                files.write_text(files.join(folder, name), text)

    def _keep(self, scored: Scored, is_latest: bool, is_other_step: bool = False, export: str = "") -> Measured:
        """Writes an evaluation's files, and returns its record."""
        outcomes = self._task_report.outcomes(scored, self._params.class_names)
        record = self._record(scored, outcomes)
        if is_latest:
            self._write_tables(self._model_dir, record)
        if outcomes is None:
            return record
        answers = self._answers(scored, outcomes, export)
        name = kept.folder_name(self._data.location, answers, is_other_step)
        folder = files.join(self._model_dir, name)
        kept.write(folder, answers)
        self._write_tables(folder, record)
        content = scored.as_result(record.split) | {"data": record.data} | ({"export": export} if export else {})
        text_files.write_json(files.join(folder, results.FILE_NAME), results.FORMAT_VERSION, content)
        return dataclasses.replace(record, folder=name)

    def add_evaluation(
        self, scored: Scored, runner: Runner | None = None, is_headline: bool = True, is_latest: bool = True
    ) -> None:
        """`runner` has the weights that were evaluated. per_class.csv is of the latest, as eval_results.json is."""
        if not self._writes:
            return
        with self._warning_on_failure():
            headline = None if is_headline else self.headline
            record = self._keep(scored, is_latest, is_other_step=headline is not None and headline.step != scored.step)
            make_gallery = functools.partial(self._gallery, runner=runner if self._params.report_heat_maps else None)
            record = self._task_report.with_pictures(record, scored, make_gallery)
            if is_headline:
                stored.write(self._model_dir, record)
            else:
                stored.add_other(self._model_dir, record)

    def add_export_evaluation(self, scored: Scored, export: Export) -> None:
        """An export has no page, so its record lies with its results, for a comparison."""
        if not self._writes:
            return
        with self._warning_on_failure():
            record = self._keep(scored, is_latest=True, export=kept.export_name(export))
            if record.folder:
                record = self._task_report.with_pictures(record, scored, functools.partial(self._gallery, runner=None))
                path = files.join(self._model_dir, record.folder, kept.RECORD_FILE)
                text_files.write_json(path, kept.FORMAT_VERSION, record, indent=None)
        self.show_slices()

    def show_slices(self) -> None:
        """Names the last evaluation's slices that are worse, where no verdict follows it."""
        if self._slices:
            text = diagnosis.describe_weak_slices(self._params.slice_column, self._slices)
            console.titled([("Slices", text or f"No {self._params.slice_column} is worse beyond chance.")])

    def look_for_mirrored_classes(self) -> None:
        """Notes whether the classes that the headline confuses are ones that the run's mirroring turns into another."""
        params = self._params
        headline = self.headline
        is_augmented = params.freeze == "none" or params.augment_while_frozen or params.unfreeze_epoch is not None
        mirrors = params.eval_flip or (params.random_flip and is_augmented)
        if not (mirrors and isinstance(headline, SingleLabelEvaluation)):
            return
        with self._warning_on_failure():
            pairs = mirroring.mirrored_pairs(headline.confusion, self._data.splits.get("train", self._eval_split))
            stored.write(self._model_dir, stored.Mirrored(headline.step, pairs))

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

    def judge(self, with_findings: bool = True) -> None:
        """Shows the verdict on the model, and keeps it as a file."""
        if not self._writes:
            return
        with self._warning_on_failure():
            verdict = page.read_run(self._model_dir).diagnosis
            if verdict is not None:
                verdict.write(self._model_dir)
                (verdict if with_findings else dataclasses.replace(verdict, findings={})).show()

    def _note_the_caller(self) -> None:
        """Advice is for whoever trained the model, or has evaluated it since on data that a command can name."""
        params = self._params
        earlier = self._read(stored.Invocation)
        if self._caller and params.trains:
            invocation = stored.Invocation(self._caller, self._data.is_image_folder, params.time_limit or 0.0)
            stored.write(self._model_dir, invocation)
        elif self._caller and params.data_dir and not (earlier and earlier.caller.inputs):
            stored.write(self._model_dir, dataclasses.replace(earlier or stored.Invocation(), caller=self._caller))

    def write_page(self, verdict: Verdict | None = None) -> None:
        """Also writes the verdict on the speed, if there is a new one."""
        if not self._writes:
            return
        with self._warning_on_failure():
            if verdict is not None:
                verdict.write(self._model_dir)
            self._note_the_caller()
            page.write([self._model_dir])
