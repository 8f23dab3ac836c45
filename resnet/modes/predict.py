"""--mode=predict: writes predictions.csv, and gives the accuracy where labels are known."""

import contextlib
import itertools
from collections.abc import Iterator
from typing import IO

import numpy as np

from resnet.common.base import console
from resnet.common.base.errors import UserError
from resnet.common.base.stopwatch import Pace
from resnet.common.estimator.engine import Engine
from resnet.common.storage import files, text_files
from resnet.datasets.discovery import DataSet
from resnet.evaluation import answering
from resnet.evaluation.heat_maps import HeatMaps
from resnet.evaluation.prediction_table import PredictionTable
from resnet.inference import runners
from resnet.inference.answers import Answer, Runner
from resnet.pipeline import predict_input
from resnet.pipeline.predict_input import Item
from resnet.settings.params import Params
from resnet.settings.resolution import Settings
from resnet.trained.origin import ModelFn, Origin, estimator_for
from resnet.training.model_fn import Classifier

_ROWS_SHOWN = 10


def runner_for(params: Params, origin: Origin, engine: Engine, model_fn: ModelFn | None) -> Runner:
    if origin.export:
        return runners.load(origin.export)
    return answering.ModelRunner(one := Classifier(params), estimator_for(one, origin, engine, model_fn))


class Answers:
    """It reports each unreadable image and goes on."""

    def __init__(self, runner: Runner, params: Params) -> None:
        self._runner, self._params, self.skipped, self.pace = runner, params, 0, Pace()

    def of(self, items: Iterator[Item]) -> Iterator[tuple[Item, Answer]]:
        params = self._params
        for batch in self.pace.watch(answering.batches(self._runner, items, params.predict_batch_size, params)):
            for item, answer in self._runner.answers(batch, params.predict_embeddings):
                if isinstance(answer, Answer):
                    self.pace.count(1)
                    yield item, answer
                else:
                    console.warning(f"Skipping {item.name}: {answer}.")
                    self.skipped += 1


class GrowingArray:
    """A .npy file, written row by row. NumPy pads a header so that the count of rows can grow in place."""

    def __init__(self, file: IO[bytes]) -> None:
        self._file, self._shape = file, (0, 0)
        self._write_header()

    def _write_header(self) -> None:
        np.lib.format.write_array_header_1_0(self._file, {"descr": "<f4", "fortran_order": False, "shape": self._shape})

    def add(self, row: np.ndarray) -> None:
        self._file.write(row.astype("<f4").tobytes())
        self._shape = self._shape[0] + 1, row.size

    def finish(self) -> None:
        self._file.seek(0)
        self._write_header()


@contextlib.contextmanager
def _embeddings_file(params: Params) -> Iterator[GrowingArray | None]:
    path = files.join(params.model_dir, "embeddings.npy")
    if not params.predict_embeddings:
        yield None
        if params.model_dir and files.exists(path):
            console.notice(f"{path} is of an earlier command, and does not match these predictions.")
        return
    with files.replacing(path) as file:
        yield (array := GrowingArray(file))
        array.finish()


def run(settings: Settings, data: DataSet | None, origin: Origin, engine: Engine, model_fn: ModelFn | None) -> None:
    params, source = settings.params, predict_input.find(settings, data)
    answers = Answers(runner := runner_for(params, origin, engine, model_fn), params)
    heat_maps = HeatMaps(runner, params) if params.predict_heat_maps else None
    more = [*["known", "familiarity"] * runner.rejects, *["heat_map"] * params.predict_heat_maps]
    table = PredictionTable(params, source.labelled, more)
    total = min(source.count, params.num_test_images or source.count)
    path = files.join(params.model_dir, "predictions.csv") if params.model_dir else ""
    done = known = right = strangers = 0
    with (
        files.replacing(path) if path else contextlib.nullcontext() as file,
        _embeddings_file(params) as embeddings,
        console.Progress("Predicting", total, "images") as progress,
    ):
        if file:
            file.write(text_files.csv_line(table.header).encode())
        for item, answer in answers.of(itertools.islice(source.items, params.num_test_images)):
            chosen = answer.task.chosen(probabilities := answer.probabilities)
            if embeddings is not None and answer.embedding is not None:
                embeddings.add(answer.embedding)
            if file:
                added = [] if answer.familiarity is None else [str(answer.known).lower(), round(answer.familiarity, 6)]
                added += [heat_maps.add(item, int(answer.logits.argmax()))] if heat_maps else []
                cells = table.row(item, probabilities, answer.task, *added)
                file.write(text_files.csv_line(cells).encode(errors="backslashreplace"))
            if done < _ROWS_SHOWN or not file:
                shown = (f"{params.class_names[index]} ({probabilities[index]:.1%})" for index in chosen)
                text = ", ".join(shown) or "no tag"
                console.info(
                    f"{item.name}: {f'none of these; the nearest is {text}' if answer.known is False else text}"
                )
            if item.classes is not None:
                known, right = known + 1, right + (sorted(item.classes) == chosen)
            done, strangers = done + 1, strangers + (answer.known is False)
            progress.advance(1)
        if not done:
            raise UserError("None of the images could be read.")
        if heat_maps:
            heat_maps.flush()
    skipped = f", and skipped {answers.skipped:,} unreadable" if answers.skipped else ""
    where = f"The results are in {path}." if path else "With --model_dir they are saved as predictions.csv."
    console.info(answers.pace.describe())
    console.info(f"Predicted {done:,} image{'s' * (done != 1)}{skipped}. {where}")
    if runner.rejects:
        console.info(
            f"{strangers:,} of them {'is' if strangers == 1 else 'are'} unlike the training images (known is false)."
        )
    if known:
        title = "All tags right" if params.multi_label else "Accuracy"
        console.info(f"{title}: {right / known:.2%} ({right:,} of {known:,} labelled images).")
