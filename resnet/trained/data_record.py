"""data.json and trained_on.safetensors: the data that a model folder was trained and scored on."""

import dataclasses
from collections.abc import Iterable

import numpy as np
import safetensors.numpy

from resnet.common.base.errors import UserError
from resnet.common.storage import files, text_files

FORMAT_VERSION = 1
FILE_NAME = "data.json"
_DIGESTS_FILE = "trained_on.safetensors"


@dataclasses.dataclass(frozen=True)
class SplitRecord:
    """`trained_on` counts the images of a held-out split that the weights have seen."""

    identity: str
    count: int
    trained_on: int = 0


@dataclasses.dataclass(frozen=True)
class DataRecord:
    """Evaluations after the step `scores_after` were all of `scored`, and so can be compared."""

    class_names: tuple[str, ...]
    splits: dict[str, SplitRecord]
    scored: str = ""
    scores_after: int = -1

    def held_out_split(self, identity: str) -> SplitRecord | None:
        """Returns the validation or test split with this identity, if there is one."""
        held_out = [split for name, split in self.splits.items() if name != "train"]
        return next((split for split in held_out if split.identity == identity), None)


def read(folder: str) -> DataRecord | None:
    """Returns None for a folder that has no record, as those of the first release."""
    return text_files.read_json_if_there(files.join(folder, FILE_NAME), FORMAT_VERSION, DataRecord)


def write(folder: str, record: DataRecord) -> None:
    text_files.write_json(files.join(folder, FILE_NAME), FORMAT_VERSION, record)


def read_digests(folders: Iterable[str]) -> np.ndarray:
    """Returns the digest of every file that any of the folders was trained on."""
    digests = np.empty(0, np.uint64)
    for folder in folders:
        path = files.join(folder, _DIGESTS_FILE)
        if not files.exists(path):
            continue
        try:
            digests = np.union1d(digests, safetensors.numpy.load(files.read_bytes(path))["digests"])
        except safetensors.SafetensorError:
            raise UserError(
                f"{path} is damaged. Restore it, or delete it to go on without knowing what was seen."
            ) from None
    return digests


def write_digests(folder: str, digests: np.ndarray) -> None:
    with files.replacing(files.join(folder, _DIGESTS_FILE)) as file:
        file.write(safetensors.numpy.save({"digests": digests}))
