"""Reads a safetensors file from PyTorch, with the configuration beside it. A family's reader names its tensors."""

import json
import pkgutil
import re
from collections.abc import Callable, Mapping
from typing import Any

import ml_dtypes
import numpy as np
import safetensors

from resnet.catalog import families, pretrained
from resnet.catalog.backbone_spec import BackboneShape
from resnet.catalog.families import FAMILIES, Family
from resnet.catalog.head import Head
from resnet.catalog.pretrained import PretrainedWeights
from resnet.common.base.errors import UserError, short_list
from resnet.common.config.schema import Values
from resnet.common.storage import files
from resnet.common.storage.checkpoints import Arrays
from resnet.settings.params import SCHEMA

# From what the user called the weights, config.json and the tensors, to the backbone's shape and our arrays.
Reader = Callable[[str, Mapping[str, Any], Arrays], tuple[BackboneShape, Arrays]]
POOLINGS = ("avg", "max")
_DTYPES = {"F32": np.float32, "F16": np.float16, "BF16": ml_dtypes.bfloat16, "F64": np.float64}
_WRAPPERS = re.compile(r"^(module\.|_orig_mod\.)+")  # What DataParallel and torch.compile add.
# For a file with no config.json beside it: timm's defaults for ResNets.
_DEFAULT_PREPROCESSING = {"eval_resize": "antialiased_bicubic", "eval_crop_fraction": 0.875}
# How the first class's name starts where the names are ImageNet's, or mere placeholders.
_STOCK_FIRST_NAMES = ("tench", "n01440764", "label_0", "0")


def _tensors(path: str, source: str) -> Arrays:
    """Returns the file's floating-point tensors. Raises UserError if it is not a safetensors file."""
    try:
        entries = safetensors.deserialize(files.read_bytes(path))
    except safetensors.SafetensorError as error:
        raise UserError(
            f"{source} is not a whole safetensors file ({error}). "
            "PyTorch's .pth and .bin files are pickles, and are never read: convert them to safetensors."
        ) from None
    tensors = {}
    for name, entry in entries:
        if entry["dtype"] in _DTYPES and not name.endswith("num_batches_tracked"):
            values = np.frombuffer(entry["data"], _DTYPES[entry["dtype"]])
            tensors[_WRAPPERS.sub("", name)] = values.reshape(entry["shape"])
    return tensors


def _json_beside(path: str, name: str) -> dict[str, Any]:
    """Returns the mapping in the file `name` of the same folder, or an empty one if there is none."""
    json_path = files.join(files.dirname(path), name)
    try:
        content = json.loads(files.read_bytes(json_path)) if files.exists(json_path) else {}
    except (ValueError, RecursionError) as error:
        raise UserError(f"{json_path} is not valid JSON: {error}") from None
    return content if isinstance(content, dict) else {}


def _timm_preprocessing(pretrained_cfg: Mapping[str, Any]) -> dict[str, Any]:
    size = pretrained_cfg.get("input_size")
    squashes = pretrained_cfg.get("crop_mode") == "squash" and pretrained_cfg.get("crop_pct") == 1
    return {
        "image_size": size[-2:] if isinstance(size, list) and size else None,
        "resize_mode": "squash" if squashes else None,
        "eval_crop_fraction": pretrained_cfg.get("crop_pct"),
        "eval_resize": f"antialiased_{pretrained_cfg.get('interpolation', 'bicubic')}",
        "mean_rgb": pretrained_cfg.get("mean"),
        "stddev_rgb": pretrained_cfg.get("std"),
    }


def _transformers_preprocessing(processor: Mapping[str, Any]) -> dict[str, Any]:
    return {
        "eval_crop_fraction": processor.get("crop_pct"),
        "mean_rgb": processor.get("image_mean"),
        "stddev_rgb": processor.get("image_std"),
    }


def _preprocessing(path: str, config: Mapping[str, Any]) -> Values:
    """Returns the settings that prepare images as these weights expect."""
    if isinstance(config.get("pretrained_cfg"), dict):
        unchecked = _timm_preprocessing(config["pretrained_cfg"])
    else:
        unchecked = _transformers_preprocessing(_json_beside(path, "preprocessor_config.json"))
    values = SCHEMA.parse(unchecked, f"The configuration beside {path}")
    return _DEFAULT_PREPROCESSING | {name: value for name, value in values.items() if value is not None}


def _configured_class_names(path: str, config: Mapping[str, Any], count: int) -> tuple[str, ...]:
    """Returns nothing unless the configuration has a different name for each class. A mapping is read by its keys."""
    labels = config.get("label_names") or config.get("id2label")
    if isinstance(labels, dict) and len(labels) == count:
        keys = [str(index) for index in range(count)]
        missing = [key for key in keys if key not in labels]
        if missing:
            raise UserError(f"The configuration beside {path} names {count:,} classes, but not {short_list(missing)}.")
        labels = [labels[key] for key in keys]
    if not isinstance(labels, list):
        return ()
    names = tuple(map(str, labels))
    return names if len(set(names)) == count else ()


def _class_names(path: str, config: Mapping[str, Any], arrays: Arrays) -> tuple[str, ...]:
    """Returns the classes' names, or nothing if they are unknown."""
    configured = _configured_class_names(path, config, count=pretrained.class_count(arrays))
    if configured and not configured[0].lower().startswith(_STOCK_FIRST_NAMES):
        return configured
    # Others' names for ImageNet's classes give way to ours, which a data set's synsets are matched with.
    return pretrained.default_class_names(arrays) or configured


def _head(source: str, config: Mapping[str, Any]) -> Head:
    arguments = config.get("model_args") or {}
    pooling = arguments.get("global_pool", config.get("global_pool", "avg"))
    if pooling not in POOLINGS:
        raise UserError(f"{source} has global_pool={pooling}. This release reads {', '.join(POOLINGS)}.")
    return Head(head_pooling=pooling)


def _family(config: Mapping[str, Any]) -> Family:
    """Returns the family that the configuration names. timm and torchvision name none, so the default is ResNet."""
    for family in FAMILIES.values():
        if family.safetensors_reader and family.model_type == config.get("model_type"):
            return family
    return FAMILIES[families.RESNET]


def read(path: str, source: str) -> PretrainedWeights:
    """Returns the weights in the file, which the user called `source`. Raises UserError if we cannot use them."""
    tensors = _tensors(path, source)
    config = _json_beside(path, "config.json")
    family = _family(config)
    reader: Reader = pkgutil.resolve_name(family.safetensors_reader)
    shape, arrays = reader(source, config, tensors)
    pretrained.check_shapes(source, shape, arrays)
    return PretrainedWeights(
        source=source,
        architecture=shape,
        arrays=arrays,
        class_names=_class_names(path, config, arrays),
        backbone=family.backbones[0].name,
        head=_head(source, config),
        preprocessing=_preprocessing(path, config),
    )
