"""What the report shows beyond the logs. It is kept in MODEL_DIR/report/, so the page can be built again anywhere."""

import base64
import dataclasses
import io
from collections.abc import Mapping, Sequence
from typing import TypeVar

import numpy as np
from PIL import Image

from resnet.common.storage import files, text_files
from resnet.report.confusion import Confusion
from resnet.report.tag_figures import TagFigures
from resnet.tasks.calibration import Bin

T = TypeVar("T")
FORMAT_VERSION = 1
PICTURE_SIDE, _MOST_OTHERS = 160, 6


def encoded(image: Image.Image, lossless: bool = False) -> str:
    """A picture as base64. Browsers tell PNG from JPEG by the content."""
    output = io.BytesIO()
    image.save(output, "PNG") if lossless else image.save(output, "JPEG", quality=80)
    return base64.b64encode(output.getvalue()).decode()


def thumbnail(image: Image.Image) -> str:
    image = image.copy()
    image.thumbnail((PICTURE_SIDE, PICTURE_SIDE))
    return encoded(image, lossless=max(image.size) <= 48)


@dataclasses.dataclass(frozen=True)
class Classified:
    """`picture` is empty where the data has none to show. `heat` is the same with its heat map."""

    picture: str
    file: str
    label: int
    predicted: int
    probability: float
    heat: str = ""


@dataclasses.dataclass(frozen=True)
class Measured:
    """`identity` tells sets of images and labels apart. `hits` has a bit for each image that was right, as base64.

    Folders of format version 1 have the first two only.
    """

    step: int
    split: str
    _: dataclasses.KW_ONLY
    data: str = ""
    identity: str = ""
    metrics: Mapping[str, float] = dataclasses.field(default_factory=dict)
    hits: str = ""
    reliability: Sequence[Bin] = ()

    @property
    def is_right(self) -> np.ndarray:
        return np.unpackbits(np.frombuffer(base64.b64decode(self.hits), np.uint8)).astype(bool)


def packed(is_right: np.ndarray) -> str:
    return base64.b64encode(np.packbits(is_right).tobytes()).decode()


@dataclasses.dataclass(frozen=True)
class Evaluation(Measured):
    confusion: Confusion
    sample: Sequence[Classified]
    mistakes: Sequence[Classified]


@dataclasses.dataclass(frozen=True)
class Tagged:
    """The tags that an image was rightly given, wrongly given, and not given though it has them."""

    picture: str
    file: str
    right: Sequence[str]
    extra: Sequence[str]
    missed: Sequence[str]
    heat: str = ""


@dataclasses.dataclass(frozen=True)
class Tagging(Measured):
    """An evaluation of a model of tags."""

    tags: Sequence[TagFigures]
    sample: Sequence[Tagged]
    mistakes: Sequence[Tagged]


@dataclasses.dataclass(frozen=True)
class Batch:
    """Training images as (picture, caption)."""

    image_size: int | str
    images: Sequence[Sequence[str]]


@dataclasses.dataclass(frozen=True)
class Calibration:
    step: int
    temperature: float
    before: Sequence[Bin]
    after: Sequence[Bin]


@dataclasses.dataclass(frozen=True)
class Ending:
    """Where training last was, and whether it has `stopped early` or `diverged` there. `best` is the step that
    later commands use, if they take the best."""

    step: int
    how: str = ""
    best: int | None = None


@dataclasses.dataclass(frozen=True)
class Others:
    """Evaluations of other checkpoints, splits or data than the run's own, the newest first."""

    evaluations: Sequence[Evaluation] = ()
    taggings: Sequence[Tagging] = ()


def _path(model_dir: str, kind: type) -> str:
    return files.join(model_dir, "report", f"{kind.__name__.lower()}.json")


def write(model_dir: str, data: Measured | Batch | Calibration | Ending | Others) -> None:
    files.make_dirs(files.join(model_dir, "report"))
    text_files.write_json(_path(model_dir, type(data)), FORMAT_VERSION, data, indent=None)


def read(model_dir: str, kind: type[T]) -> T | None:
    return text_files.read_json_if_there(_path(model_dir, kind), FORMAT_VERSION, kind)


def add_other(model_dir: str, new: Evaluation | Tagging) -> None:
    name, others = "taggings" if isinstance(new, Tagging) else "evaluations", read(model_dir, Others) or Others()
    kept = [
        one
        for one in getattr(others, name)
        if (one.step, one.split, one.identity) != (new.step, new.split, new.identity)
    ]
    write(model_dir, dataclasses.replace(others, **{name: [new, *kept][:_MOST_OTHERS]}))
