"""--mode=predict: writes predictions.csv, and gives the accuracy where labels are known."""

import contextlib
import itertools
from collections.abc import Iterator

import numpy as np

from resnet import export_input, export_runners, predict_input
from resnet.common import console, files, text_files
from resnet.common.errors import UserError
from resnet.common.growing_array import GrowingArray
from resnet.common.stopwatch import Pace
from resnet.export_runners import Answer
from resnet.exports import Export
from resnet.image_files import BadImageError
from resnet.job import Job
from resnet.model_fn import IMAGES
from resnet.predict_input import Item
from resnet.resnet_params import Params

_ROWS_SHOWN = 10


class Answers:
    """From the model or the export. It reports each unreadable image and goes on."""

    def __init__(self, job: Job) -> None:
        self._job, self._params = job, job.params
        self.skipped, self.pace = 0, Pace()

    def _skip(self, item: Item, error: BadImageError) -> None:
        console.warning(f"Skipping {item.name}: {error}.")
        self.skipped += 1

    def _of_export(self, export: Export, items: Iterator[Item]) -> Iterator[tuple[Item, Answer]]:
        params = self._params
        options = (params.predict_batch_size, params.num_parallel_calls, params.predict_embeddings, self.pace)
        for item, answer in export_input.answers(export_runners.load(export), items, *options):
            if isinstance(answer, BadImageError):
                self._skip(item, answer)
            else:
                yield item, answer

    def _of_model(self, items: Iterator[Item]) -> Iterator[tuple[Item, Answer]]:
        job, classes = self._job, self._params.num_label_classes
        batches = predict_input.Preprocessor(job, self._skip).batches(items, self._params.predict_batch_size)
        forward = job.classifier.with_embeddings if self._params.predict_embeddings else None
        for rows, batch in job.estimator.predict((({IMAGES: x}, tag) for x, tag in self.pace.watch(batches)), forward):
            self.pace.count(len(batch))
            yield from ((item, Answer(row[:classes], row[classes:])) for item, row in zip(batch, rows, strict=True))

    def of(self, items: Iterator[Item]) -> Iterator[tuple[Item, Answer]]:
        return self._of_export(self._job.export, items) if self._job.export else self._of_model(items)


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


def _header(top_k: int, labelled: bool) -> list[str]:
    suffixes = ["", *(f"_{rank}" for rank in range(2, top_k + 1))]
    ranked = [f"{column}{suffix}" for suffix in suffixes for column in ("class_name", "class_id", "probability")]
    return ["file", *ranked, *(["true_label"] if labelled else [])]


def run(job: Job) -> None:
    params, source, answers = job.params, predict_input.find(job), Answers(job)
    names, top_k = params.class_names, min(params.predict_top_k, params.num_label_classes)
    total = min(source.count, params.num_test_images or source.count)
    path = files.join(params.model_dir, "predictions.csv") if params.model_dir else ""
    done = known = right = 0
    with (
        files.replacing(path) if path else contextlib.nullcontext() as file,
        _embeddings_file(params) as embeddings,
        console.Progress("Predicting", total, "images") as progress,
    ):
        if file:
            file.write(text_files.csv_line(_header(top_k, source.labelled)).encode())
        for item, answer in answers.of(itertools.islice(source.items, params.num_test_images)):
            probabilities = answer.probabilities
            if embeddings is not None and answer.embedding is not None:
                embeddings.add(answer.embedding)
            best = np.argsort(-probabilities, kind="stable")[:top_k].tolist()
            cells = [item.name, *itertools.chain(*((names[i], i, round(float(probabilities[i]), 6)) for i in best))]
            if source.labelled:
                cells.append("" if item.class_id is None else names[item.class_id])
            if file:
                file.write(text_files.csv_line(cells).encode(errors="backslashreplace"))
            if done < _ROWS_SHOWN or not file:
                console.info(f"{item.name}: {names[best[0]]} ({probabilities[best[0]]:.1%})")
            done, known, right = done + 1, known + (item.class_id is not None), right + (item.class_id == best[0])
            progress.advance(1)
        if not done:
            raise UserError("None of the images could be read.")
    skipped = f", and skipped {answers.skipped:,} unreadable" if answers.skipped else ""
    where = f"The results are in {path}." if path else "With --model_dir they are saved as predictions.csv."
    console.info(answers.pace.describe())
    console.info(f"Predicted {done:,} image{'s' * (done != 1)}{skipped}. {where}")
    if known:
        console.info(f"Accuracy: {right / known:.2%} ({right:,} of {known:,} labelled images).")
