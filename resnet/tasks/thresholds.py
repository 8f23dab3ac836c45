"""thresholds.json: for each checkpoint evaluated on validation, the probability from which each tag is given."""

import dataclasses

from resnet.common.storage import files, text_files
from resnet.common.storage.checkpoints import CheckpointFolder

FORMAT_VERSION = 1
FILE_NAME = "thresholds.json"


@dataclasses.dataclass(frozen=True)
class _StoredThresholds:
    by_step: dict[str, tuple[float, ...]]


def _read_all(folder: str) -> dict[str, tuple[float, ...]]:
    stored = text_files.read_json_if_there(files.join(folder, FILE_NAME), FORMAT_VERSION, _StoredThresholds)
    return stored.by_step if stored else {}


def read(folder: str, step: int) -> tuple[float, ...]:
    """Returns a checkpoint's thresholds, for its logits without a temperature; or none, if it has none."""
    return _read_all(folder).get(str(step), ())


def write(folder: str, step: int, thresholds: tuple[float, ...]) -> None:
    """Stores a checkpoint's thresholds, and drops those of checkpoints that are gone."""
    existing = {str(number) for number in CheckpointFolder(folder).steps()}
    by_step = {name: values for name, values in _read_all(folder).items() if name in existing}
    by_step[str(step)] = thresholds
    text_files.write_json(files.join(folder, FILE_NAME), FORMAT_VERSION, _StoredThresholds(by_step), indent=None)
