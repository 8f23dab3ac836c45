"""What operating points are fitted from: targets.json, and in held_out/ a model's answers for images it never saw."""

import dataclasses

import numpy as np
import safetensors.numpy

from resnet.common.base.errors import UserError, short_list
from resnet.common.config.schema import Values
from resnet.common.storage import files, text_files
from resnet.common.storage.checkpoints import CheckpointFolder
from resnet.settings.params import Params
from resnet.tasks import operating_point
from resnet.tasks.operating_point import PRECISION, RECALL, Target

FORMAT_VERSION = 1
TARGETS_FILE = "targets.json"
FOLDER = "held_out"


@dataclasses.dataclass(frozen=True)
class _Targets:
    """Each is the setting of the same name."""

    target_recall: tuple[str, ...] = ()
    target_precision: tuple[str, ...] = ()


SETTINGS = tuple(field.name for field in dataclasses.fields(_Targets))


@dataclasses.dataclass(frozen=True)
class HeldOutAnswers:
    """They are for the first images of `split`, in order: validation, or train if they are out of fold."""

    split: str
    identity: str
    labels: np.ndarray
    probabilities: np.ndarray


@dataclasses.dataclass(frozen=True)
class _Record:
    step: int
    split: str
    identity: str


def _given(given: Values) -> _Targets | None:
    """Returns None if the command gives neither setting."""
    entries = {name: given[name] for name in SETTINGS if given.get(name) is not None}
    kept = {name: tuple(entry for entry in texts if entry.lower() != "none") for name, texts in entries.items()}
    return _Targets(**kept) if entries else None


def _stored(model_dir: str) -> _Targets | None:
    return text_files.read_json_if_there(files.join(model_dir, TARGETS_FILE), FORMAT_VERSION, _Targets)


def stored_targets(model_dir: str) -> Values:
    """Returns the folder's targets, as the settings that give them."""
    return {name: entries for name, entries in vars(_stored(model_dir) or _Targets()).items() if entries}


def targets_in_force(params: Params, given: Values) -> list[Target]:
    """Returns the command's targets, or else the folder's. Raises UserError for those that the model cannot meet."""
    texts = _given(given)
    if texts is None and params.model_dir:
        texts = _stored(params.model_dir)
    if texts is None:
        return []
    entries = [(RECALL, entry) for entry in texts.target_recall]
    entries += [(PRECISION, entry) for entry in texts.target_precision]
    targets = [operating_point.parse_target(metric, entry, params.class_names) for metric, entry in entries]
    listed = short_list(entry for _, entry in entries)
    if len({target.class_id for target in targets}) < len(targets):
        raise UserError(f"A class has one threshold, and so one target, but these name it twice: {listed}.")
    if len(targets) > 1 and not params.task.has_thresholds:
        raise UserError(f"An image gets one class, so only one class can have a target. Keep one of {listed}.")
    return targets


def remember_targets(model_dir: str, given: Values) -> None:
    """A command's targets replace the folder's. One that turns them off does so for itself only."""
    texts = _given(given)
    if model_dir and texts not in (None, _Targets()):
        text_files.write_json(files.join(model_dir, TARGETS_FILE), FORMAT_VERSION, texts)


def read(model_dir: str, key: str) -> HeldOutAnswers | None:
    """Returns the answers of the weights that have this key, or None if there are none or no folder."""
    stem = files.join(model_dir, FOLDER, key)
    record = text_files.read_json_if_there(f"{stem}.json", FORMAT_VERSION, _Record) if model_dir else None
    if record is None:
        return None
    try:
        arrays = safetensors.numpy.load(files.read_bytes(f"{stem}.safetensors"))
        return HeldOutAnswers(record.split, record.identity, arrays["labels"], arrays["probabilities"])
    except (safetensors.SafetensorError, FileNotFoundError, KeyError):
        raise UserError(
            f"{stem}.safetensors is damaged. Delete {stem}.json, and repeat the training command."
        ) from None


def write(model_dir: str, key: str, step: int, answers: HeldOutAnswers) -> None:
    """Stores them, and drops those of checkpoints that are gone."""
    folder = files.join(model_dir, FOLDER)
    files.make_dirs(folder)
    steps = {step, *CheckpointFolder(model_dir).steps()}
    for name in files.list_dir(folder):
        path = files.join(folder, name)
        if name.endswith(".json") and text_files.read_json(path, FORMAT_VERSION, _Record).step not in steps:
            files.remove(path)
            files.remove(f"{path.removesuffix('.json')}.safetensors")
    arrays = {"labels": answers.labels, "probabilities": answers.probabilities.astype(np.float32)}
    with files.replacing(files.join(folder, f"{key}.safetensors")) as file:
        file.write(safetensors.numpy.save({name: np.ascontiguousarray(array) for name, array in arrays.items()}))
    record = _Record(step, answers.split, answers.identity)
    text_files.write_json(files.join(folder, f"{key}.json"), FORMAT_VERSION, record)
