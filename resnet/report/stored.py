"""What the report shows beyond the logs. It is kept in MODEL_DIR/report/, so the page can be built again anywhere."""

import base64
import dataclasses
import io
from collections.abc import Sequence
from typing import TypeVar

from PIL import Image

from resnet.common.storage import files, text_files
from resnet.report.confusion import Confusion
from resnet.report.tag_figures import TagFigures

T = TypeVar("T")
FORMAT_VERSION = 1
PICTURE_SIDE = 160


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
class Prediction:
    """`picture` is empty where the data has none to show."""

    picture: str
    file: str
    label: int
    predicted: int
    probability: float


@dataclasses.dataclass(frozen=True)
class Evaluation:
    step: int
    split: str
    confusion: Confusion
    sample: Sequence[Prediction]
    mistakes: Sequence[Prediction]


@dataclasses.dataclass(frozen=True)
class Tagged:
    """The tags that an image was rightly given, wrongly given, and not given though it has them."""

    picture: str
    file: str
    right: Sequence[str]
    extra: Sequence[str]
    missed: Sequence[str]


@dataclasses.dataclass(frozen=True)
class Tagging:
    """An evaluation of a model of tags."""

    step: int
    split: str
    tags: Sequence[TagFigures]
    sample: Sequence[Tagged]
    mistakes: Sequence[Tagged]


@dataclasses.dataclass(frozen=True)
class Batch:
    """Training images as (picture, caption)."""

    image_size: int | str
    images: Sequence[Sequence[str]]


def _path(model_dir: str, kind: type) -> str:
    return files.join(model_dir, "report", f"{kind.__name__.lower()}.json")


def write(model_dir: str, data: Evaluation | Tagging | Batch) -> None:
    files.make_dirs(files.join(model_dir, "report"))
    text_files.write_json(_path(model_dir, type(data)), FORMAT_VERSION, data, indent=None)


def read(model_dir: str, kind: type[T]) -> T | None:
    return text_files.read_json_if_there(_path(model_dir, kind), FORMAT_VERSION, kind)
