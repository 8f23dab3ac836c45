"""--mode=predict: writes predictions.csv, and gives the accuracy where labels are known."""

import contextlib
import itertools
from collections.abc import Iterator

import numpy as np

from resnet import predict_input
from resnet.common import console, files, text_files
from resnet.common.errors import UserError
from resnet.job import Job
from resnet.model_fn import IMAGES
from resnet.predict_input import Item

_ROWS_SHOWN = 10


def _probabilities(job: Job, batches: Iterator[tuple[np.ndarray, list[Item]]]) -> Iterator[tuple[Item, np.ndarray]]:
    for logits, items in job.estimator.predict(({IMAGES: pixels}, items) for pixels, items in batches):
        exponentials = np.exp(logits - logits.max(axis=1, keepdims=True), dtype=np.float64)
        yield from zip(items, exponentials / exponentials.sum(axis=1, keepdims=True), strict=True)


def _header(top_k: int, labelled: bool) -> list[str]:
    suffixes = ["", *(f"_{rank}" for rank in range(2, top_k + 1))]
    ranked = [f"{column}{suffix}" for suffix in suffixes for column in ("class_name", "class_id", "probability")]
    return ["file", *ranked, *(["true_label"] if labelled else [])]


def run(job: Job) -> None:
    params, source, preprocessor = job.params, predict_input.find(job), predict_input.Preprocessor(job)
    names, top_k = params.class_names, min(params.predict_top_k, params.num_label_classes)
    total = min(source.count, params.num_test_images or source.count)
    batches = preprocessor.batches(itertools.islice(source.items, params.num_test_images), params.predict_batch_size)
    path = files.join(params.model_dir, "predictions.csv") if params.model_dir else ""
    done = known = right = 0
    with (
        files.replacing(path) if path else contextlib.nullcontext() as file,
        console.Progress("Predicting", total, "images") as progress,
    ):
        if file:
            file.write(text_files.csv_line(_header(top_k, source.labelled)).encode())
        for item, probabilities in _probabilities(job, batches):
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
    skipped = f", and skipped {preprocessor.skipped:,} unreadable" if preprocessor.skipped else ""
    where = f"The results are in {path}." if path else "With --model_dir they are saved as predictions.csv."
    console.info(f"Predicted {done:,} image{'s' * (done != 1)}{skipped}. {where}")
    if known:
        console.info(f"Accuracy: {right / known:.2%} ({right:,} of {known:,} labelled images).")
