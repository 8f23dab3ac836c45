"""MODEL_DIR/evaluations/: a folder for each data set and split that was scored, which no other's results replace."""

import dataclasses
import hashlib
import re
from collections.abc import Iterator, Sequence

from resnet.common.storage import files, text_files
from resnet.inference.exports import Export

FORMAT_VERSION = 1
FOLDER = "evaluations"
RECORD_FILE = "evaluation.json"  # Of an export, which has no report/ of its own.
_ANSWERS_FILE = "answers.json"
_LONGEST_NAME = 40


@dataclasses.dataclass(frozen=True)
class Answers:
    """The lists have an entry for each image. `images` tells them apart: by its file's digest, where that is known.

    `export` is the file that answered, if one did, as `export_name` gives it.
    `files` are relative to `root`, and there may be none.
    """

    task: str
    step: int
    split: str
    export: str
    root: str
    images: Sequence[str]
    files: Sequence[str]
    labels: Sequence[str]
    answers: Sequence[str]
    errors: Sequence[float]


def export_name(export: Export) -> str:
    """Returns its version and its file, as in 1/model.onnx."""
    return f"{files.basename(export.folder)}/{files.basename(export.parts()[0])}"


def _plain(name: str) -> str:
    return re.sub(r"[^A-Za-z0-9]+", "_", name)[-_LONGEST_NAME:].strip("_")


def folder_name(data: str, answers: Answers, other_step: bool) -> str:
    """Returns the folder's path within the model folder, such as evaluations/photos-test-1a2b3c4d."""
    content = ascii(sorted(zip(answers.images, answers.labels, strict=True)))
    parts = [_plain(files.basename(data)) or "data", answers.split, hashlib.sha256(content.encode()).hexdigest()[:8]]
    if answers.export:
        parts.append(_plain(answers.export))
    if other_step:
        parts.append(f"step{answers.step}")
    return f"{FOLDER}/{'-'.join(parts)}"


def write(folder: str, answers: Answers) -> None:
    files.make_dirs(folder)
    text_files.write_json(files.join(folder, _ANSWERS_FILE), FORMAT_VERSION, answers, indent=None)


def read_all(model_dir: str) -> Iterator[tuple[str, Answers]]:
    """Yields each evaluation's folder and answers, the oldest first. Raises UserError at one that is damaged."""
    paths = [
        files.join(model_dir, FOLDER, name, _ANSWERS_FILE) for name in files.list_dir(files.join(model_dir, FOLDER))
    ]
    for path in sorted(filter(files.exists, paths), key=lambda path: files.stat(path).modified_ns):
        yield files.dirname(path), text_files.read_json(path, FORMAT_VERSION, Answers)
