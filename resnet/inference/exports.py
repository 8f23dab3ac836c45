"""The layout of an export, and the description that each of its files carries. It needs no TensorFlow."""

import dataclasses
import os
import re
from collections.abc import Iterator
from typing import Any

from resnet.common.base.errors import UserError
from resnet.common.storage import files
from resnet.inference.formats import FORMATS, SAVED_MODEL, Format
from resnet.tasks.task import Task

FORMAT_VERSION = 1
DESCRIPTION = "model.json"  # Its name in assets.extra, in a LiteRT file's archive, and in ONNX's and HDF5's metadata.


@dataclasses.dataclass(frozen=True)
class Export:
    """`path` is a file, or a SavedModel's folder."""

    path: str
    format: Format

    @property
    def folder(self) -> str:
        return self.path if self.format.is_folder else files.dirname(self.path)

    def parts(self) -> list[str]:
        """Returns the paths of the files that hold the model. The format's own file is the first."""
        if not self.format.is_folder:
            return [self.path]
        variables_folder = files.join(self.path, "variables")
        variables = [files.join(variables_folder, name) for name in files.list_dir(variables_folder)]
        return [files.join(self.path, self.format.file), *variables]


@dataclasses.dataclass(frozen=True)
class Description:
    """`preprocessing` and `data` have the settings of the same names, as they were in the run."""

    class_names: tuple[str, ...]
    preprocessing: dict[str, Any]
    global_step: int
    data: dict[str, Any]
    task: Task
    is_ensemble: bool
    was_corrected: bool  # Whether it was trained with --corrections.
    known_from: float | None  # The out-of-distribution threshold on `familiarity`. None without reject_unknown.
    training_sample: tuple[int, ...] | None = None  # Digests of a few training images. None in older exports.


def versions(export_dir: str) -> list[int]:
    """Returns the numbers of the version folders, whole or not, in rising order."""
    return sorted(int(name) for name in files.list_dir(export_dir) if re.fullmatch(r"0|[1-9][0-9]*", name))


def _export_with_file(file: str, format: Format) -> Export:
    return Export(files.dirname(file) if format.is_folder else file, format)


def _is_whole(file_names: set[str]) -> bool:
    """On a bucket, saved_model.pb is uploaded last; or the description, where there is no SavedModel."""
    has_saved_model = "assets.extra" in file_names or SAVED_MODEL.file in file_names
    last_uploaded = SAVED_MODEL.file if has_saved_model else DESCRIPTION
    return last_uploaded in file_names


def in_version(folder: str) -> dict[str, Export]:
    """Returns a version's exports by the name of their format, or none if the version is not whole."""
    file_names = set(files.list_dir(folder))
    if not _is_whole(file_names):
        return {}
    return {
        name: _export_with_file(files.join(folder, format.file), format)
        for name, format in FORMATS.items()
        if format.file in file_names
    }


def newest_first(path: str) -> Iterator[tuple[str, dict[str, Export]]]:
    """Yields the name and the exports of each whole version at `path`, which is one of them or their parent."""
    if by_format := in_version(path):
        yield files.basename(path), by_format
        return
    for version in reversed(versions(path)):
        if by_format := in_version(files.join(path, str(version))):
            yield str(version), by_format


def _format_by_name(path: str) -> Format | None:
    for format in FORMATS.values():
        if format.file == files.basename(path):
            return format
    return None


def _format_by_extension(path: str) -> Format | None:
    """Returns the format of a file that may have been renamed, or None."""
    extension = os.path.splitext(path.lower())[1]
    for format in FORMATS.values():
        if not format.is_folder and os.path.splitext(format.file)[1] == extension:
            return format
    return None


def _find_file(path: str) -> Export | None:
    format = _format_by_name(path)
    if files.exists(path):
        format = format or _format_by_extension(path)
        return _export_with_file(path, format) if format else None
    siblings = in_version(files.dirname(path)) if format else {}
    if siblings:
        present = ", ".join(export.format.file for export in siblings.values())
        raise UserError(f"There is no {path}. That version has only {present}.")
    return None


def find(path: str, wanted: str | None = None) -> Export | None:
    """Returns the export at `path`, which is its file, a version or a folder of versions; or None if there is none.

    In a version it takes the `wanted` format, or else the first of FORMATS that can run here. Raises UserError if the
    version lacks the format or the file that was asked for.
    """
    if not files.is_dir(path):
        return _find_file(path)
    newest = next(newest_first(path), None)
    if newest is None:
        return None
    _, by_format = newest
    if not wanted:
        return max(by_format.values(), key=lambda export: export.format.can_run)
    if wanted not in by_format:
        raise UserError(f"The newest export in {path} has no {wanted}, only {', '.join(by_format)}.")
    return by_format[wanted]
