"""cross_validation.json, as the report reads it."""

import dataclasses
from collections.abc import Mapping

import msgspec

from resnet.common.base.errors import UserError
from resnet.common.storage import files, text_files

FORMAT_VERSION = 1
FILE_NAME = "cross_validation.json"


@dataclasses.dataclass(frozen=True)
class FoldStatistics:
    """Each metric's mean and standard deviation over the folds. `global_step` is the highest of their steps."""

    global_step: int
    num_examples: float
    mean: Mapping[str, float]
    std: Mapping[str, float]


def read(model_dir: str) -> FoldStatistics | None:
    """Returns None until every fold has ended. Raises UserError if the file is damaged or of a newer format."""
    path = files.join(model_dir, FILE_NAME)
    document = text_files.read_json_if_there(path, FORMAT_VERSION, dict)
    if document is None:
        return None
    try:
        names = msgspec.convert(document.get("std"), dict)
        means = {name: document.get(name) for name in names}  # They stand at the top level, among other things.
        return msgspec.convert(document | {"mean": means}, FoldStatistics)
    except msgspec.ValidationError as error:
        raise UserError(f"{path} is damaged: {error}") from None
