"""The one loop from images to answers, for a model or an export: prepared on threads, and run in batches."""

import abc
import dataclasses
import itertools
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, TypeVar

import numpy as np
from PIL import Image

from resnet.common.base import parallel
from resnet.images import heat
from resnet.images.reading import BadImageError
from resnet.tasks.task import Task

T = TypeVar("T")


@dataclasses.dataclass(frozen=True)
class Answer:
    """For one class, `logits` are right up to a constant. The last two are None without reject_unknown."""

    task: Task
    logits: np.ndarray
    embedding: np.ndarray | None = None
    familiarity: float | None = None
    known: bool | None = None

    @property
    def probabilities(self) -> np.ndarray:
        return self.task.probabilities(self.logits)

    @property
    def classes(self) -> list[int]:
        """The likeliest class, or the tags that reach their thresholds."""
        return self.task.predicted_classes(self.probabilities)


def of_batch(task: Task, logits: np.ndarray, embeddings: Any, familiarity: Any, least: float | None) -> list[Answer]:
    """`least` is the familiarity from which an image is known, and None without reject_unknown."""
    found = [Answer(task, row, None if embeddings is None else embeddings[at]) for at, row in enumerate(logits)]
    if least is None:
        return found
    scores = np.ravel(familiarity).tolist()
    return [dataclasses.replace(one, familiarity=x, known=x >= least) for one, x in zip(found, scores, strict=True)]


class Runner(abc.ABC):
    """`preprocessing` is as in an export's description."""

    preprocessing: Mapping[str, Any]
    task: Task
    detects_ood: bool

    @abc.abstractmethod
    def prepare(self, image: bytes | Image.Image) -> Any:
        """May be called on many threads at once. Raises BadImageError."""

    @abc.abstractmethod
    def run(self, prepared: Sequence[Any], embeddings: bool = False) -> Sequence[Answer | BadImageError]:
        """Is called on one thread at a time."""

    @abc.abstractmethod
    def saliency(self, images: Sequence[Image.Image], classes: Sequence[int]) -> Sequence[np.ndarray]:
        """For each image, a grid over the input: how much each place speaks for its class."""

    def heat_maps(self, images: Sequence[Image.Image], classes: Sequence[int]) -> list[Image.Image]:
        """Of images from `heat.canvas`."""
        return [
            heat.overlaid(image, heat.spread(grid, image, heat.seen_box(image, self.preprocessing)))
            for image, grid in zip(images, self.saliency(images, classes), strict=True)
        ]

    def answers(
        self, batch: Sequence[tuple[T, Any]], embeddings: bool = False
    ) -> list[tuple[T, Answer | BadImageError]]:
        """For one of `batches`. An image that could not be prepared keeps its error."""
        good = [image for _, image in batch if not isinstance(image, BadImageError)]
        results = iter(self.run(good, embeddings) if good else ())
        return [(item, image if isinstance(image, BadImageError) else next(results)) for item, image in batch]


def batches(prepare: Callable[[T], Any], items: Iterable[T], size: int, workers: int) -> Iterator[list[tuple[T, Any]]]:
    """Each item with what `prepare` makes of it, or the BadImageError that it raises."""

    def attempt(item: T) -> tuple[T, Any]:
        try:
            return item, prepare(item)
        except BadImageError as error:
            return item, error

    prepared = parallel.ordered_map(attempt, items, workers)
    return iter(lambda: list(itertools.islice(prepared, size)), [])
