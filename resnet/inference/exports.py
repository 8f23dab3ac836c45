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
        if not self.format.is_folder:
            return [self.path]
        variables = files.join(self.path, "variables")
        return [files.join(self.path, self.format.file), *(files.join(variables, n) for n in files.list_dir(variables))]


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
    known_from: float | None  # The familiarity, in an export that has it.


def versions(export_dir: str) -> list[int]:
    return sorted(int(name) for name in files.list_dir(export_dir) if re.fullmatch(r"0|[1-9][0-9]*", name))


def _at(file: str, format: Format) -> Export:
    return Export(files.dirname(file) if format.is_folder else file, format)


def in_version(folder: str) -> dict[str, Export]:
    """By format. On a bucket, saved_model.pb is uploaded last; or the description, where there is no SavedModel."""
    present = set(files.list_dir(folder))
    if (SAVED_MODEL.file if present & {"assets.extra", SAVED_MODEL.file} else DESCRIPTION) not in present:
        return {}
    return {name: _at(files.join(folder, one.file), one) for name, one in FORMATS.items() if one.file in present}


def newest_first(path: str) -> Iterator[tuple[str, dict[str, Export]]]:
    """The whole versions at `path`, which is one of them or their parent, each with its name."""
    if found := in_version(path):
        yield files.basename(path), found
        return
    for version in reversed(versions(path)):
        if found := in_version(files.join(path, str(version))):
            yield str(version), found


def find(path: str, wanted: str | None = None) -> Export | None:
    """An export's file, a version or a folder of versions. Without `wanted`, the first of FORMATS that can run."""
    if not files.is_dir(path):
        named = [one for one in FORMATS.values() if one.file == files.basename(path)]
        if files.exists(path):
            ending = os.path.splitext(path.lower())[1]
            named += [one for one in FORMATS.values() if os.path.splitext(one.file)[1] == ending and not one.is_folder]
            return _at(path, named[0]) if named else None
        if named and (there := in_version(files.dirname(path))):
            present = ", ".join(export.format.file for export in there.values())
            raise UserError(f"There is no {path}. That version has only {present}.")
        return None
    for _, found in newest_first(path):
        if wanted and wanted not in found:
            raise UserError(f"The newest export in {path} has no {wanted}, only {', '.join(found)}.")
        return found[wanted] if wanted else max(found.values(), key=lambda export: export.format.can_run)
    return None
