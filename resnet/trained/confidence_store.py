"""MODEL_DIR/confidence/: what was asked for, and what was fitted for each set of weights, by their checksum."""

import dataclasses
import zlib
from typing import Any

import safetensors.numpy

from resnet.common.base.errors import UserError
from resnet.common.storage import files, text_files
from resnet.common.storage.checkpoints import Arrays, CheckpointFolder
from resnet.settings.params import Params
from resnet.tasks.ood import OodDetector

FORMAT_VERSION = 1
_FOLDER, _WISHES = "confidence", "wishes.json"


@dataclasses.dataclass(frozen=True)
class Wishes:
    """Each is the setting of the same name."""

    calibrate: bool = False
    reject_unknown: float = 0.0

    def __bool__(self) -> bool:
        return self.calibrate or bool(self.reject_unknown)


@dataclasses.dataclass(frozen=True)
class Fit:
    """On the validation split whose identity is `data`. `scores` are the familiarity of its images, if measured."""

    step: int
    data: str
    temperature: float
    scores: tuple[float, ...] = ()


def wishes(folder: str) -> Wishes:
    path = files.join(folder, _FOLDER, _WISHES)
    return (text_files.read_json_if_there(path, FORMAT_VERSION, Wishes) if folder else None) or Wishes()


def keep(folder: str, wanted: Wishes) -> None:
    if wanted != wishes(folder):
        files.make_dirs(files.join(folder, _FOLDER))
        text_files.write_json(files.join(folder, _FOLDER, _WISHES), FORMAT_VERSION, wanted)


def key(weights: Arrays, params: Params) -> str:
    value = zlib.crc32(ascii((params.image_size, params.resize_mode, params.eval_flip)).encode())
    for name in sorted(weights):
        value = zlib.crc32(weights[name].tobytes(), value)
    return f"{value:08x}"


def read(folder: str, key: str) -> tuple[Fit, OodDetector | None] | None:
    path = files.join(folder, _FOLDER, key)
    if not folder or (fit := text_files.read_json_if_there(f"{path}.json", FORMAT_VERSION, Fit)) is None:
        return None
    try:
        arrays: Any = safetensors.numpy.load(files.read_bytes(f"{path}.safetensors")) if fit.scores else None
        return fit, OodDetector(**arrays) if fit.scores else None
    except (safetensors.SafetensorError, FileNotFoundError, TypeError):
        raise UserError(f"{path}.safetensors is damaged. Delete {path}.json, and it is fitted again.") from None


def write(model_dir: str, key: str, fit: Fit, found: OodDetector | None) -> None:
    """Also removes those of checkpoints that are gone."""
    files.make_dirs(folder := files.join(model_dir, _FOLDER))
    steps = {0, *CheckpointFolder(model_dir).steps()}
    for name in (name for name in files.list_dir(folder) if name.endswith(".json") and name != _WISHES):
        if text_files.read_json(path := files.join(folder, name), FORMAT_VERSION, Fit).step not in steps:
            files.remove(path)
            files.remove(path.removesuffix("json") + "safetensors")
    if found is not None:
        with files.replacing(files.join(folder, f"{key}.safetensors")) as file:
            file.write(safetensors.numpy.save({name: one for name, one in vars(found).items() if name != "threshold"}))
    text_files.write_json(files.join(folder, f"{key}.json"), FORMAT_VERSION, fit, None)
