"""What the report shows beyond the logs. It is kept in MODEL_DIR/report/, so the page can be built again anywhere."""

import base64
import dataclasses
import io
from collections.abc import Sequence
from typing import Any

from PIL import Image

from resnet.common import files, text_files
from resnet.common.confusion import Confusion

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
class Batch:
    """Training images as (picture, caption)."""

    image_size: int
    images: Sequence[Sequence[str]]


def _path(model_dir: str, name: str) -> str:
    return files.join(model_dir, "report", f"{name}.json")


def write(model_dir: str, data: Evaluation | Batch) -> None:
    files.make_dirs(files.join(model_dir, "report"))
    content = dict(vars(data))
    if isinstance(data, Evaluation):
        content["confusion"] = {"names": data.confusion.names, "cells": data.confusion.cells}
        content |= {name: list(map(vars, content[name])) for name in ("sample", "mistakes")}
    text_files.write_json(_path(model_dir, type(data).__name__.lower()), FORMAT_VERSION, content, indent=None)


def _read(model_dir: str, name: str) -> dict[str, Any]:
    path = _path(model_dir, name)
    return text_files.read_json(path, FORMAT_VERSION) if files.exists(path) else {}


def read_evaluation(model_dir: str) -> Evaluation | None:
    if not (found := _read(model_dir, "evaluation")):
        return None
    sample, mistakes = ([Prediction(**one) for one in found[name]] for name in ("sample", "mistakes"))
    return Evaluation(found["step"], found["split"], Confusion(**found["confusion"]), sample, mistakes)


def read_batch(model_dir: str) -> Batch | None:
    found = _read(model_dir, "batch")
    return Batch(found["image_size"], found["images"]) if found else None
