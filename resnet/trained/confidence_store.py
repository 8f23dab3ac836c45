"""MODEL_DIR/confidence/: the options that are on, and what was fitted for each set of weights, by their checksum."""

import dataclasses
import zlib

import safetensors.numpy

from resnet.common.base.errors import UserError
from resnet.common.config.schema import Values
from resnet.common.storage import files, text_files
from resnet.common.storage.checkpoints import Arrays, CheckpointFolder
from resnet.settings.params import SCHEMA, Params
from resnet.settings.traits import Trait
from resnet.tasks import ood
from resnet.tasks.ood import OodDetector

FORMAT_VERSION = 1
FOLDER = "confidence"
_OPTIONS_FILE = "wishes.json"


@dataclasses.dataclass(frozen=True)
class ConfidenceOptions:
    """Each is the setting of the same name."""

    calibrate: bool = False
    reject_unknown: float = 0.0

    def __bool__(self) -> bool:
        return self.calibrate or bool(self.reject_unknown)


@dataclasses.dataclass(frozen=True)
class _FitRecord:
    step: int
    data: str
    temperature: float
    scores: tuple[float, ...] = ()
    has_margin: bool = False


@dataclasses.dataclass(frozen=True)
class Fit:
    """What was fitted for one network's weights, on the validation split that has `validation_identity`.

    With a `detector`, `validation_scores` are that split's out-of-distribution scores, in rising order. An earlier
    release's fit lacks `has_margin`, and keeps the threshold that it had.
    """

    step: int
    validation_identity: str
    temperature: float
    validation_scores: tuple[float, ...] = ()
    detector: OodDetector | None = None
    has_margin: bool = True

    def ood_threshold(self, kept_share: float) -> float:
        find = ood.threshold_with_margin if self.has_margin else ood.threshold
        return find(self.validation_scores, kept_share)


def given_options(given: Values) -> Values:
    """Returns the options among a command's settings."""
    return {name: given[name] for name in SCHEMA.having(Trait.CONFIDENCE) if name in given}


def _stored_options(folder: str) -> ConfidenceOptions:
    if not folder:
        return ConfidenceOptions()
    path = files.join(folder, FOLDER, _OPTIONS_FILE)
    return text_files.read_json_if_there(path, FORMAT_VERSION, ConfidenceOptions) or ConfidenceOptions()


def options_in_force(folder: str, given: Values) -> ConfidenceOptions:
    """Returns the folder's options, with the command's in their place where it gives any."""
    return dataclasses.replace(_stored_options(folder), **given_options(given))


def remember_options(folder: str, given: Values) -> None:
    """What a command turns on stays on for the folder. What it turns off is off for that command only."""
    stored = _stored_options(folder)
    turned_on = {name: value for name, value in given_options(given).items() if value}
    updated = dataclasses.replace(stored, **turned_on)
    if folder and updated != stored:
        files.make_dirs(files.join(folder, FOLDER))
        text_files.write_json(files.join(folder, FOLDER, _OPTIONS_FILE), FORMAT_VERSION, updated)


def key(weights: Arrays, params: Params) -> str:
    """Returns the name under which the fit for these weights and this view of the images is stored."""
    checksum = zlib.crc32(ascii((params.image_size, params.resize_mode, params.eval_flip)).encode())
    for name in sorted(weights):
        checksum = zlib.crc32(weights[name].tobytes(), checksum)
    return f"{checksum:08x}"


def _read_detector(stem: str) -> OodDetector:
    try:
        arrays = safetensors.numpy.load(files.read_bytes(f"{stem}.safetensors"))
        return OodDetector(arrays["mask"], arrays["prototypes"])
    except (safetensors.SafetensorError, FileNotFoundError, KeyError):
        raise UserError(f"{stem}.safetensors is damaged. Delete {stem}.json, and it is fitted again.") from None


def read(folder: str, key: str) -> Fit | None:
    """Returns the stored fit, or None if there is none or no folder."""
    if not folder:
        return None
    stem = files.join(folder, FOLDER, key)
    record = text_files.read_json_if_there(f"{stem}.json", FORMAT_VERSION, _FitRecord)
    if record is None:
        return None
    detector = _read_detector(stem) if record.scores else None
    return Fit(record.step, record.data, record.temperature, record.scores, detector, record.has_margin)


def _remove_those_of_deleted_checkpoints(model_dir: str) -> None:
    steps = {0, *CheckpointFolder(model_dir).steps()}  # Step 0 stands for pretrained weights.
    for name in files.list_dir(files.join(model_dir, FOLDER)):
        if not name.endswith(".json") or name == _OPTIONS_FILE:
            continue
        stem = files.join(model_dir, FOLDER, name.removesuffix(".json"))
        if text_files.read_json(f"{stem}.json", FORMAT_VERSION, _FitRecord).step not in steps:
            files.remove(f"{stem}.json")
            files.remove(f"{stem}.safetensors")


def write(model_dir: str, key: str, fit: Fit) -> None:
    files.make_dirs(files.join(model_dir, FOLDER))
    _remove_those_of_deleted_checkpoints(model_dir)
    stem = files.join(model_dir, FOLDER, key)
    if fit.detector is not None:
        with files.replacing(f"{stem}.safetensors") as file:
            file.write(safetensors.numpy.save({"mask": fit.detector.mask, "prototypes": fit.detector.prototypes}))
    record = _FitRecord(fit.step, fit.validation_identity, fit.temperature, fit.validation_scores, fit.has_margin)
    text_files.write_json(f"{stem}.json", FORMAT_VERSION, record, indent=None)
