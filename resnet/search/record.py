"""search.json and leaderboard.csv: what a search has decided and found, so that a later command goes on from there."""

import dataclasses

from resnet.common.storage import files, text_files
from resnet.search.candidates import Pass

FORMAT_VERSION = 1
FILE_NAME = "search.json"


@dataclasses.dataclass(frozen=True)
class Trial:
    """One candidate. `metrics` are of its out-of-fold answers, and `seconds` includes its pass's features."""

    features: Pass
    head: str
    metrics: dict[str, float]
    seconds: float
    megabytes: float
    latency_ms: float


@dataclasses.dataclass
class SearchRecord:
    """`trials` are of the data and the fixed settings that `problem` stands for.

    `passes` are those that were begun, in order, and `is_pass_open` says that the last is not done. `saved` is the
    index of the trial that the checkpoint holds. `seconds_spent` counts towards `time_limit` until it `has_ended`.
    `training_steps` has the length of each training that the last pass has begun, by its number.
    """

    time_limit: float
    problem: str
    metric: str
    passes: list[Pass] = dataclasses.field(default_factory=list)
    is_pass_open: bool = False
    trials: list[Trial] = dataclasses.field(default_factory=list)
    saved: int | None = None
    seconds_spent: float = 0.0
    has_ended: bool = False
    expected: str = ""
    training_steps: dict[str, int] = dataclasses.field(default_factory=dict)


def read(model_dir: str) -> SearchRecord | None:
    """Returns None for a folder that no search has written to."""
    return text_files.read_json_if_there(files.join(model_dir, FILE_NAME), FORMAT_VERSION, SearchRecord)


def write(model_dir: str, record: SearchRecord) -> None:
    text_files.write_json(files.join(model_dir, FILE_NAME), FORMAT_VERSION, record)
