"""The layout of an export, and the description that each of its files carries. It needs no TensorFlow."""

import dataclasses
import importlib.util
import io
import json
import zipfile
from collections.abc import Iterable, Iterator
from typing import Any

from resnet.common import files, text_files
from resnet.common.errors import UserError

FORMAT_VERSION = 1
DESCRIPTION = "model.json"  # Its name in assets.extra, in a LiteRT file's archive, and in ONNX's and HDF5's metadata.
FILES = {
    "saved_model": "saved_model.pb",
    "litert": "model.tflite",
    "litert_float16": "model_float16.tflite",
    "litert_int8": "model_int8.tflite",
    "onnx": "model.onnx",
    "keras": "model.h5",
}
KERAS_ARCHITECTURE, KERAS_WEIGHTS = "architecture.json", "weights.h5"
_BY_ENDING = {".tflite": "litert", ".onnx": "onnx", ".h5": "keras"}
_PACKAGES = {"litert": ("ai_edge_litert",), "onnx": ("onnxruntime", "onnx", "tf2onnx")}
_MOST_DESCRIPTION_BYTES = 2**27


@dataclasses.dataclass(frozen=True)
class Export:
    """`path` is a file, or a SavedModel's folder. `kind` says what runs it: saved_model, litert, onnx or keras."""

    path: str
    kind: str

    @property
    def folder(self) -> str:
        return self.path if self.kind == "saved_model" else files.dirname(self.path)

    def parts(self) -> list[str]:
        if self.kind != "saved_model":
            return [self.path]
        variables = files.join(self.path, "variables")
        return [files.join(self.path, FILES[self.kind]), *(files.join(variables, n) for n in files.list_dir(variables))]


@dataclasses.dataclass(frozen=True)
class Description:
    """`preprocessing` and `data` have the settings of the same names, as they were in the run."""

    class_names: tuple[str, ...]
    preprocessing: dict[str, Any]
    global_step: int
    data: dict[str, Any]


def require_packages(formats: Iterable[str], to_write: bool) -> None:
    for extra in dict.fromkeys(name.partition("_")[0] for name in formats):
        for package in _PACKAGES.get(extra, ())[: None if to_write else 1]:
            if importlib.util.find_spec(package) is None:
                raise UserError(f'The {extra} format needs {package}. In the checkout, run: pip install ".[{extra}]"')


def versions(export_dir: str) -> list[int]:
    return sorted(
        int(name)
        for name in files.list_dir(export_dir)
        if name.isascii() and name.isdecimal() and name == str(int(name))
    )


def in_version(folder: str) -> dict[str, Export]:
    """By format. On a bucket, saved_model.pb is uploaded last; or the description, where there is no SavedModel."""
    present = set(files.list_dir(folder))
    has_saved_model = bool(present & {"assets.extra", FILES["saved_model"]})
    if (FILES["saved_model"] if has_saved_model else DESCRIPTION) not in present:
        return {}

    def export(name: str) -> Export:
        if name == "saved_model":
            return Export(folder, name)
        return Export(files.join(folder, FILES[name]), name.partition("_")[0])

    return {name: export(name) for name in FILES if FILES[name] in present}


def newest_first(path: str) -> Iterator[tuple[str, dict[str, Export]]]:
    """The whole versions at `path`, which is one of them or their parent, each with its name."""
    if found := in_version(path):
        yield files.basename(path), found
        return
    for version in reversed(versions(path)):
        if found := in_version(files.join(path, str(version))):
            yield str(version), found


def _can_run(export: Export) -> bool:
    return importlib.util.find_spec(_PACKAGES.get(export.kind, ("tensorflow",))[0]) is not None


def find(path: str, wanted: str | None = None) -> Export | None:
    """An export's file, a version or a folder of versions. Without `wanted`, the first format in FILES that can run."""
    if not files.is_dir(path):
        if not files.exists(path):
            if files.basename(path) in FILES.values() and (there := in_version(files.dirname(path))):
                present = ", ".join(FILES[name] for name in there)
                raise UserError(f"There is no {path}. That version has only {present}.")
            return None
        if files.basename(path) == FILES["saved_model"]:
            return Export(files.dirname(path), "saved_model")
        kind = next((kind for ending, kind in _BY_ENDING.items() if path.lower().endswith(ending)), None)
        return Export(path, kind) if kind else None
    for _, found in newest_first(path):
        if wanted and wanted not in found:
            raise UserError(f"The newest export in {path} has no {wanted}, only {', '.join(found)}.")
        return found[wanted] if wanted else max(found.values(), key=_can_run)
    return None


def _stored_description(export: Export) -> bytes | str:
    if export.kind == "saved_model":
        return files.read_bytes(files.join(export.path, "assets.extra", DESCRIPTION))
    data = files.read_bytes(export.path)
    if export.kind == "litert":
        with zipfile.ZipFile(io.BytesIO(data)) as archive, archive.open(DESCRIPTION) as file:
            return file.read(_MOST_DESCRIPTION_BYTES)
    if export.kind == "keras":
        import h5py

        with h5py.File(io.BytesIO(data)) as file:
            return str(file.attrs[DESCRIPTION])
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    return str(onnxruntime.InferenceSession(data, options).get_modelmeta().custom_metadata_map[DESCRIPTION])


def describe(export: Export) -> Description:
    require_packages([export.kind], to_write=False)
    try:
        found = json.loads(_stored_description(export))
        text_files.check_version(export.path, found.get("format_version"), FORMAT_VERSION)
        names = tuple(map(str, found["class_names"]))
        return Description(names, dict(found["preprocessing"]), int(found["global_step"]), dict(found.get("data", {})))
    except (UserError, PermissionError):
        raise
    except Exception as error:  # Each format's library has its own errors.
        cause = f"{type(error).__name__}: {str(error)[:200]}"
        raise UserError(f"{export.path} is damaged, or is not an export of this trainer ({cause}).") from None
