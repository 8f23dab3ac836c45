"""Merges the sources of settings: defaults < the model folder < file < overrides < flags."""

import collections
import dataclasses
import os
from collections.abc import Mapping, Sequence
from typing import Any

from resnet import backbones, model_folder
from resnet.common import files, overrides, text_files, yaml_text
from resnet.common.errors import UserError, some
from resnet.common.settings import Scope, Settings, Values
from resnet.model_folder import Saved
from resnet.resnet_params import BUILT_IN_DATA, SCHEMA, Params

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
        names = tuple(text_files.read_lines(names[0]))
    if len(names) == 1:
        raise UserError("class_names needs at least two names.")
    if repeated := [name for name, count in collections.Counter(names).items() if count > 1]:
        raise UserError(f"class_names has these more than once: {some(repeated)}.")
    return names


def given_values(config_files: Sequence[str], override_texts: Sequence[str], flags: Mapping[str, Any]) -> Values:
    """Returns what this command sets. None stands for null, which clears what a lower source set."""
    values: Values = {}
    for path in filter(None, config_files):
        values |= _layer(yaml_text.read_mapping(path), path)
    for text in override_texts:
        values |= _layer(overrides.parse(text, "params_override"), "params_override")
    values |= _layer(flags, "")
    if values.get("class_names"):
        values["class_names"] = _class_names(values["class_names"])
    if values.get("backbone"):
        values["backbone"] = backbones.canonical(values["backbone"])
    for name in ("data_dir", "model_dir", "export_dir"):
        if values.get(name) and not (name == "data_dir" and values[name] in BUILT_IN_DATA):
            values[name] = files.absolute(values[name])
    if values.get("predict_input"):  # It stays relative, since predictions.csv shows it.
        values["predict_input"] = os.path.expanduser(values["predict_input"])
    return values


def _refuse_another_network(given: Values, saved: Saved, model_dir: str) -> None:
    before = dataclasses.asdict(SCHEMA.build(saved.in_force))
    conflicts = [
        f"{name} is {before.get(name)} there, not {value}"
        for name, value in SCHEMA.within(given, Scope.MODEL).items()
        if name != "class_names" and value is not None and (value or None) != (before[name] or None)
    ]
    if given.get("class_names") and len(given["class_names"]) != before.get("num_label_classes"):
        conflicts.append(f"it has {before.get('num_label_classes')} classes, not {len(given['class_names'])}")
    if conflicts:
        raise UserError(
            f"{model_dir} holds another network: {'; '.join(conflicts)}. Use a new --model_dir for this one."
        )


def over_saved(given: Values, saved: Saved | None) -> Settings[Params]:
    """Lays this command's values over those of a model folder."""
    if saved is None:
        return Settings(SCHEMA, given)
    _refuse_another_network(given, saved, given["model_dir"])
    before = saved.in_force
    given = {
        name: value
        for name, value in given.items()
        if value is not None or SCHEMA.fields[name].rules.scope != Scope.MODEL
    }
    changed = {name for name, value in given.items() if value != before.get(name)}
    derived = {
        name: value
        for name, value in saved.lasting_derived().items()
        if name not in given and not changed.intersection(SCHEMA.fields[name].rules.follows)
        if value is not None
    }
    return Settings(SCHEMA, SCHEMA.within(saved.given, *model_folder.LASTING) | given, derived)


def differences(saved: Saved, params: Params) -> list[str]:
    """Describes how a resumed run's recipe and data differ from the folder's."""

    def shown(value: object) -> str:
        return some(value) if isinstance(value, tuple) else "unset" if value is None else str(value)

    return [
        f"{name}: {shown(before)} -> {shown(getattr(params, name))}"
        for name, before in SCHEMA.within(saved.in_force, *model_folder.LASTING).items()
        if before != getattr(params, name) and name != "num_eval_images"
    ]
