"""What the report shows beyond the logs. It is kept in MODEL_DIR/report/, so the page can be built again anywhere.

The names of these files, and of the records' fields, are part of the model folder's format.
"""

import base64
import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any, ClassVar, TypeVar

import msgspec
import numpy as np

from resnet.common.base.errors import UserError
from resnet.common.storage import files, text_files
from resnet.settings.commands import Caller
from resnet.tasks.calibration import Bin
from resnet.tasks.operating_point import Counts, OperatingPoint

FORMAT_VERSION = 1
_FOLDER = "report"
_OTHERS_FILE = "others.json"
_MAX_OTHERS = 6


class Record:
    """A dataclass that has a file of its own."""

    file_name: ClassVar[str]


@dataclasses.dataclass(frozen=True)
class SliceFigures:
    """The images that share a value of slice_column. `intervals` has the 95% interval of some of the `metrics`."""

    name: str
    count: int
    metrics: Mapping[str, float]
    intervals: Mapping[str, tuple[float, float]]
    is_worse: bool  # Than the other images, beyond chance.


@dataclasses.dataclass(frozen=True)
class PointFigures:
    """What an operating point gives, and what the model would without it. `curve` has (recall, precision)."""

    class_name: str
    point: OperatingPoint
    counts: Counts
    counts_without: Counts
    curve: Sequence[tuple[float, float]]


@dataclasses.dataclass(frozen=True)
class Measured(Record):
    """What every evaluation has, whatever its task. A task's report may store a subclass.

    `data` is where the images are, and `identity` tells sets of images and labels apart. `hits` has a bit for each
    image that was right, as base64. The first release stored only `step` and `split` of these. `folder` keeps
    its results, within the model folder.
    """

    file_name: ClassVar[str] = "measured.json"
    key_in_others: ClassVar[str] = "measured"

    step: int
    split: str
    _: dataclasses.KW_ONLY
    data: str = ""
    identity: str = ""
    metrics: Mapping[str, float] = dataclasses.field(default_factory=dict)
    hits: str = ""
    reliability: Sequence[Bin] = ()
    folder: str = ""
    slice_column: str = ""
    slices: Sequence[SliceFigures] = ()
    points: Sequence[PointFigures] = ()

    @property
    def count(self) -> int:
        """The number of images."""
        return int(self.metrics.get("num_examples", 0))

    @property
    def is_right(self) -> np.ndarray:
        """`hits` as booleans, padded with False to a multiple of eight."""
        packed = np.frombuffer(base64.b64decode(self.hits), np.uint8)
        return np.unpackbits(packed).astype(bool)


def pack_hits(is_right: np.ndarray) -> str:
    return base64.b64encode(np.packbits(is_right).tobytes()).decode()


@dataclasses.dataclass(frozen=True)
class Batch(Record):
    """Training images as (picture, caption)."""

    file_name = "batch.json"

    image_size: int | str
    images: Sequence[Sequence[str]]


@dataclasses.dataclass(frozen=True)
class Calibration(Record):
    """The temperature of a checkpoint, and its reliability on the validation images without and with it."""

    file_name = "calibration.json"

    step: int
    temperature: float
    before: Sequence[Bin]
    after: Sequence[Bin]


@dataclasses.dataclass(frozen=True)
class OodThreshold:
    """An out-of-distribution threshold, which keeps `kept` of `count` validation images."""

    threshold: float
    kept: int
    count: int


@dataclasses.dataclass(frozen=True)
class AppliedFit(Record):
    """What was in force in the run's own evaluation, of `step`. Each is None if its option was off."""

    file_name = "applied_fit.json"

    step: int
    temperature: float | None = None
    ood: OodThreshold | None = None


@dataclasses.dataclass(frozen=True)
class Ending(Record):
    """The step that training last reached. `how` is empty, "stopped early" or "diverged".

    `best` is the step that later commands use, if they take the best.
    """

    file_name = "ending.json"

    step: int
    how: str = ""
    best: int | None = None


@dataclasses.dataclass(frozen=True)
class Invocation(Record):
    """What advice must know of how the run was started. `time_limit` is 0 without one."""

    file_name = "invocation.json"

    caller: Caller = dataclasses.field(default_factory=Caller)
    has_image_files: bool = False
    time_limit: float = 0.0


@dataclasses.dataclass(frozen=True)
class Mirrored(Record):
    """Pairs of classes that the checkpoint of `step` confuses, and that are each other's mirror images."""

    file_name = "mirrored.json"

    step: int
    pairs: Sequence[tuple[str, str]]


@dataclasses.dataclass(frozen=True)
class LeaderboardRow:
    """`score` is None where the metric is not defined."""

    features: str
    head: str
    score: float | None
    seconds: float
    megabytes: float
    latency_ms: float


@dataclasses.dataclass(frozen=True)
class Leaderboard(Record):
    """A search's candidates, the best first, and what is `expected` of that one."""

    file_name = "leaderboard.json"

    metric: str
    expected: str
    rows: Sequence[LeaderboardRow]


AnyRecord = TypeVar("AnyRecord", bound=Record)
AnyMeasured = TypeVar("AnyMeasured", bound=Measured)


def _path(model_dir: str, file_name: str) -> str:
    return files.join(model_dir, _FOLDER, file_name)


def _write_file(model_dir: str, file_name: str, content: Any) -> None:
    files.make_dirs(files.join(model_dir, _FOLDER))
    text_files.write_json(_path(model_dir, file_name), FORMAT_VERSION, content, indent=None)


def write(model_dir: str, record: Record) -> None:
    _write_file(model_dir, record.file_name, record)


def exists(model_dir: str, record_type: type[Record]) -> bool:
    return files.exists(_path(model_dir, record_type.file_name))


def read(model_dir: str, record_type: type[AnyRecord]) -> AnyRecord | None:
    """Returns None if there is no such file. Raises UserError if it is damaged or of a newer format."""
    return text_files.read_json_if_there(_path(model_dir, record_type.file_name), FORMAT_VERSION, record_type)


def read_others(model_dir: str, record_type: type[AnyMeasured]) -> list[AnyMeasured]:
    """Returns the evaluations of other checkpoints, splits or data than the run's own, the newest first.

    Raises UserError if their file is damaged or of a newer format.
    """
    path = _path(model_dir, _OTHERS_FILE)
    document = text_files.read_json_if_there(path, FORMAT_VERSION, dict) or {}
    try:
        entries = msgspec.convert(document.get(record_type.key_in_others, []), list)
        return [msgspec.convert(entry, record_type) for entry in entries]
    except msgspec.ValidationError as error:
        raise UserError(f"{path} is damaged: {error}") from None


def add_other(model_dir: str, new: Measured) -> None:
    """It replaces an earlier evaluation of the same checkpoint on the same images. Only the newest few are kept."""
    others = [new]
    for earlier in read_others(model_dir, type(new)):
        is_same = (earlier.step, earlier.split, earlier.identity) == (new.step, new.split, new.identity)
        if not is_same or earlier.folder not in ("", new.folder):
            others.append(earlier)
    document: dict[str, list[Measured]] = {"evaluations": [], "taggings": []}  # The file has always had both.
    document[new.key_in_others] = others[:_MAX_OTHERS]
    _write_file(model_dir, _OTHERS_FILE, document)
