"""Merges what one command sets: files < overrides < flags."""

import collections
import importlib
import os
from collections.abc import Mapping, Sequence
from typing import Any

from resnet.catalog import backbones
from resnet.common.base import console
from resnet.common.base.errors import UserError, short_list
from resnet.common.config import overrides, yaml_text
from resnet.common.config.schema import Values
from resnet.common.storage import files, text_files
from resnet.settings import model_folder
from resnet.settings.params import BUILT_IN_DATA, SCHEMA
from resnet.settings.traits import Trait
from resnet.tasks import kinds

_LENGTHS = {"train_steps": "train_epochs", "train_epochs": "train_steps"}


def _layer(raw: Mapping[str, Any], source: str) -> Values:
    if model_folder.is_saved_settings(raw):
        values = model_folder.parse(raw, source).as_config()
    else:
        values = SCHEMA.parse(raw, source)
    lengths = [name for name in _LENGTHS if values.get(name) is not None]
    if len(lengths) == 2:
        raise UserError(f"{source or 'The flags'}: give train_steps or train_epochs, not both.")
    return values | {_LENGTHS[name]: None for name in lengths}


def _class_names(names: tuple[str, ...]) -> tuple[str, ...]:
    if len(names) == 1:  # No classifier has one class, so this is a file.
        path, names = names[0], tuple(text_files.read_lines(names[0]))
        if len(names) < 2:
            raise UserError(f"class_names needs at least two names, one a line, but {path} has {len(names)}.")
    if repeated := [name for name, count in collections.Counter(names).items() if count > 1]:
        raise UserError(f"class_names has these more than once: {short_list(repeated)}.")
    return names


def given_values(config_files: Sequence[str], override_texts: Sequence[str], flags: Mapping[str, Any]) -> Values:
    """Returns what this command sets. None stands for null, which clears what a lower source set."""
    values: Values = {}
    for path in filter(None, config_files):
        if not (document := yaml_text.read_mapping(path)):
            console.warning(f"config_file {path} has no settings in it, so it has no effect.")
        values |= _layer(document, path)
    for text in override_texts:
        values |= _layer(overrides.parse(text, "params_override"), "params_override")
    values |= _layer(flags, "")
    if values.get("class_names"):
        values["class_names"] = _class_names(values["class_names"])
    if (metric := (values.get("early_stopping_metric") or "").strip().lower()) in kinds.metric_names():
        values["early_stopping_metric"] = metric
    if values.get("backbone"):
        values["backbone"] = backbones.canonical(values["backbone"])
    for name in SCHEMA.having(Trait.PATH):
        if values.get(name) and not (name == "data_dir" and values[name] in BUILT_IN_DATA):
            values[name] = files.absolute(values[name])
    for name in SCHEMA.having(Trait.LABEL_FILE):
        if values.get(name) and files.exists(path := files.absolute(values[name])):
            values[name] = path.removeprefix(files.join(values.get("data_dir") or "\0", ""))
    if values.get("predict_input"):  # It stays relative, since predictions.csv shows it.
        values["predict_input"] = os.path.expanduser(values["predict_input"])
    return values


def recipe_path(name: str) -> str:
    """Of one of the recipes that come with the trainer."""
    return os.path.join(next(iter(importlib.import_module("resnet.configs").__path__)), f"{name}.yaml")
