"""Classifies images with an export. On a LiteRT or ONNX file it needs no TensorFlow.

from resnet.predictor import Predictor

predictor = Predictor("run/export")
print(predictor.predict("rose.jpg").class_name)
"""

import dataclasses
import itertools
import os
import threading
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np
from PIL import Image

from resnet.common.base import machine
from resnet.common.base.errors import UserError
from resnet.common.storage import files
from resnet.images import heat, reading
from resnet.images.reading import BadImageError
from resnet.inference import answers, exports, runners

__all__ = ["BadImageError", "Prediction", "Predictor", "UserError"]
ImageLike = str | os.PathLike[str] | bytes | Image.Image | np.ndarray


@dataclasses.dataclass(frozen=True)
class Prediction:
    """`probabilities` is in the order of the predictor's `class_names`. `embedding` is None unless asked for.

    A model of tags gives those that reach their thresholds as `tags`, and the likeliest as the class.
    `known` and `familiarity` are None unless the model has reject_unknown.
    """

    class_name: str
    class_id: int
    probability: float
    probabilities: np.ndarray = dataclasses.field(repr=False)
    embedding: np.ndarray | None = dataclasses.field(repr=False)
    tags: tuple[str, ...] = ()
    known: bool | None = None
    familiarity: float | None = None


class RunnerPredictor:
    """For an export, or for a model on its devices."""

    def __init__(self, runner: answers.Runner, class_names: tuple[str, ...]) -> None:
        self._runner, self._lock, self.class_names = runner, threading.Lock(), class_names

    def _prepared(self, image: ImageLike, prepare: Any = None) -> Any:
        try:
            if isinstance(image, np.ndarray):
                if image.dtype != np.uint8 or image.shape[2:] != (3,) or not image.size:
                    raise BadImageError(f"an array must be uint8 [height, width, 3], not {image.dtype} {image.shape}")
                image = Image.fromarray(image)
            is_path = isinstance(image, str | os.PathLike)
            return (prepare or self._runner.prepare)(reading.read(os.fspath(image)) if is_path else image)  # type: ignore[arg-type]
        except BadImageError as error:
            raise BadImageError(f"{image}: {error}" if isinstance(image, str | os.PathLike) else str(error)) from None

    def _run(self, batch: list[tuple[Any, Any]], embeddings: bool) -> Iterator[Prediction | BadImageError]:
        with self._lock:
            found = self._runner.answers(batch, embeddings)
        for _, answer in found:
            if isinstance(answer, BadImageError):
                yield answer
            else:
                shares, best = answer.probabilities, int(answer.logits.argmax())
                is_tag = answer.task.decisions(shares).get("tags", ())
                tags = tuple(itertools.compress(self.class_names, is_tag))
                more = answer.embedding, tags, answer.known, answer.familiarity
                yield Prediction(self.class_names[best], best, float(shares[best]), shares, *more)

    def predict(self, image: ImageLike, embedding: bool = False) -> Prediction:
        """Takes a path, encoded bytes, a Pillow image or an RGB uint8 array. Raises BadImageError."""
        [result] = self._run([(image, self._prepared(image))], embedding)
        if isinstance(result, BadImageError):
            raise result
        return result

    def heat_map(self, image: ImageLike) -> Image.Image:
        """The image, lit where it speaks for the likeliest class. Raises BadImageError."""
        shown, best = self._prepared(image, heat.canvas), self.predict(image).class_id
        with self._lock:
            return self._runner.heat_maps([shown], [best])[0]

    def predict_many(
        self, images: Iterable[ImageLike], embedding: bool = False, batch_size: int = 32
    ) -> Iterator[Prediction | BadImageError]:
        """Yields one result for each image, in order, and holds only a batch. An unreadable image yields its error."""
        for batch in answers.batches(self._prepared, images, max(batch_size, 1), machine.cores()):
            yield from self._run(batch, embedding)


class Predictor(RunnerPredictor):
    """`path` is an export's file, a version, or a folder of versions; `format` chooses among a version's formats."""

    def __init__(self, path: str | os.PathLike[str], format: str | None = None) -> None:
        export = exports.find(files.absolute(os.fspath(path)), format)
        if export is None:
            raise UserError(f"{os.fspath(path)} is not an export. Make one with --mode=export.")
        super().__init__(runner := runners.load(export), runner.description.class_names)
