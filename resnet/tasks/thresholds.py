"""thresholds.json: for each checkpoint evaluated on validation, the probability from which each tag is given."""

import dataclasses

from resnet.common.storage import files, text_files
from resnet.common.storage.checkpoints import CheckpointFolder

FORMAT_VERSION = 1
FILE_NAME = "thresholds.json"


@dataclasses.dataclass(frozen=True)
class _Stored:
    by_step: dict[str, tuple[float, ...]]


def _all(folder: str) -> dict[str, tuple[float, ...]]:
    found = text_files.read_json_if_there(files.join(folder, FILE_NAME), FORMAT_VERSION, _Stored)
    return found.by_step if found else {}


def read(folder: str, step: int) -> tuple[float, ...]:
    return _all(folder).get(str(step), ())


def write(folder: str, step: int, thresholds: tuple[float, ...]) -> None:
    steps = set(map(str, CheckpointFolder(folder).steps()))
    kept = {other: values for other, values in _all(folder).items() if other in steps}
    text_files.write_json(files.join(folder, FILE_NAME), FORMAT_VERSION, _Stored(kept | {str(step): thresholds}), None)
