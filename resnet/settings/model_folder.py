"""params.yaml: the settings of a model folder, and how they pass to a later run."""

import dataclasses
from collections.abc import Mapping
from typing import Any

from resnet.common.base.errors import UserError, some
from resnet.common.config import yaml_text
from resnet.common.config.schema import Scope, Values
from resnet.common.storage import files, text_files
from resnet.settings.params import SCHEMA, Params

FORMAT_VERSION = 1
FILE_NAME = "params.yaml"
LASTING = (Scope.DATA, Scope.MODEL, Scope.RECIPE)
_SECTIONS = ("given", "derived", "defaults")
_RECOUNTED = ("num_train_images", "num_eval_images", "train_steps")
_HEADER = (
    "# The settings in force: those given, those worked out, and the defaults of the release that wrote this.\n"
    "# Later runs in this folder start from them, and --config_file accepts this file.\n"
)


@dataclasses.dataclass(frozen=True)
class Saved:
    given: Values
    derived: Values
    defaults: Values

    @property
    def in_force(self) -> Values:
        return self.defaults | self.derived | self.given

    def lasting_derived(self) -> Values:
        """What was not given and may pass to a later run: everything but the device's settings and the counts."""
        values = SCHEMA.within(self.defaults | self.derived, *LASTING)
        return {name: value for name, value in values.items() if name not in _RECOUNTED}

    def as_config(self) -> Values:
        """The file as a recipe for another run, which finds the classes in its own data."""
        chosen = {
            name: value
            for name, value in self.lasting_derived().items()
            if name not in ("class_names", "num_label_classes", "split_version") and value is not None
            if name in self.derived or value != SCHEMA.fields[name].default
        }
        return chosen | self.given

    def differences(self, params: Params) -> tuple[str, ...]:
        """How a later run's recipe and data differ from these."""

        def shown(value: object) -> str:
            return some(value) if isinstance(value, tuple) else "unset" if value is None else str(value)

        return tuple(
            f"{name}: {shown(before)} -> {shown(getattr(params, name))}"
            for name, before in SCHEMA.within(self.in_force, *LASTING).items()
            if before != getattr(params, name) and name != "num_eval_images"
        )


def is_saved_settings(document: Mapping[str, Any]) -> bool:
    return "format_version" in document


def parse(document: Mapping[str, Any], path: str) -> Saved:
    text_files.check_version(path, document.get("format_version"), FORMAT_VERSION)
    if stray := [key for key in document if key not in ("format_version", *_SECTIONS)]:
        raise UserError(f"{path}: {stray[0]} must go under `given:`.")
    sections = [document.get(name) or {} for name in _SECTIONS]
    if not all(isinstance(section, dict) for section in sections):
        raise UserError(f"{path} is damaged: given, derived and defaults must each hold `name: value` lines.")
    return Saved(*(SCHEMA.parse(section, path) for section in sections))


def folds_in(saved: Saved | None) -> int:
    """0 for the folder of one model, though that be a fold's."""
    return 0 if saved is None or saved.in_force.get("fold") else saved.in_force.get("num_folds") or 0


def fold_folders(model_dir: str, count: int) -> list[str]:
    """Each is an ordinary model folder."""
    return [files.join(model_dir, f"fold-{number + 1}") for number in range(count)]


def holds_tf1_checkpoint(model_dir: str) -> bool:
    return any(name.endswith(".index") for name in files.list_dir(model_dir))


def read(model_dir: str) -> Saved | None:
    path = files.join(model_dir, FILE_NAME)
    if not files.exists(path):
        return None
    document = yaml_text.read_mapping(path)
    if not is_saved_settings(document):
        raise UserError(f"{path} was not written by this trainer, and would be replaced. Use another --model_dir.")
    return parse(document, path)


def write(model_dir: str, saved: Saved) -> None:
    document: dict[str, Any] = {"format_version": FORMAT_VERSION}
    for section in _SECTIONS:
        kept = SCHEMA.within(getattr(saved, section), Scope.DEVICE, *LASTING)
        document[section] = {name: kept[name] for name in SCHEMA.fields if name in kept}
    files.write_text(files.join(model_dir, FILE_NAME), _HEADER + yaml_text.dump(document))
