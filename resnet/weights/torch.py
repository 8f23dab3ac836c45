"""Reads safetensors files in the naming of timm and torchvision, or of transformers."""

import json
import re
from typing import Any

import ml_dtypes
import numpy as np
import safetensors

from resnet.catalog import backbones, pretrained, transformer
from resnet.catalog.architecture import Architecture
from resnet.catalog.head import Head
from resnet.catalog.pretrained import PretrainedWeights
from resnet.common.base.errors import UserError, some
from resnet.common.config.schema import Values
from resnet.common.storage import files
from resnet.common.storage.checkpoints import Arrays
from resnet.settings.params import SCHEMA
from resnet.weights import dinov2, timm_family

_DTYPES = {"F32": np.float32, "F16": np.float16, "BF16": ml_dtypes.bfloat16, "F64": np.float64}
_WRAPPERS = re.compile(r"^(module\.|_orig_mod\.)+")  # What DataParallel and torch.compile add.
POOLINGS = ("avg", "max")
# For a file with no config.json beside it: timm's defaults for ResNets.
_PREPROCESSING = {"eval_resize": "antialiased_bicubic", "eval_crop_fraction": 0.875}


def _as_timm_name(name: str) -> str:
    name = name.removeprefix("resnet.").replace("classifier.1.", "fc.")
    name = name.replace("embedder.embedder.convolution", "conv1").replace("embedder.embedder.normalization", "bn1")
    name = re.sub(r"encoder\.stages\.(\d)\.layers", lambda match: f"layer{int(match[1]) + 1}", name)
    name = re.sub(r"layer\.(\d)\.convolution", lambda match: f"conv{int(match[1]) + 1}", name)
    name = re.sub(r"layer\.(\d)\.normalization", lambda match: f"bn{int(match[1]) + 1}", name)
    return name.replace("shortcut.convolution", "downsample.0").replace("shortcut.normalization", "downsample.1")


def _tensors(path: str, source: str) -> dict[str, np.ndarray]:
    try:
        entries = safetensors.deserialize(files.read_bytes(path))
    except safetensors.SafetensorError as error:
        raise UserError(
            f"{source} is not a whole safetensors file ({error}). "
            "PyTorch's .pth and .bin files are pickles, and are never read: convert them to safetensors."
        ) from None
    return {
        _WRAPPERS.sub("", name): np.frombuffer(entry["data"], _DTYPES[entry["dtype"]]).reshape(entry["shape"])
        for name, entry in entries
        if entry["dtype"] in _DTYPES and not name.endswith("num_batches_tracked")
    }


def _json_beside(path: str, name: str) -> dict[str, Any]:
    path = files.join(files.dirname(path), name)
    try:
        content = json.loads(files.read_bytes(path)) if files.exists(path) else {}
    except (ValueError, RecursionError) as error:
        raise UserError(f"{path} is not valid JSON: {error}") from None
    return content if isinstance(content, dict) else {}


def _preprocessing(path: str, config: dict[str, Any]) -> Values:
    timm = config.get("pretrained_cfg")
    if isinstance(timm, dict):
        size = timm.get("input_size")
        raw = {
            "image_size": size[-2:] if isinstance(size, list) and size else None,
            "resize_mode": "squash" if timm.get("crop_mode") == "squash" and timm.get("crop_pct") == 1 else None,
            "eval_crop_fraction": timm.get("crop_pct"),
            "eval_resize": f"antialiased_{timm.get('interpolation', 'bicubic')}",
            "mean_rgb": timm.get("mean"),
            "stddev_rgb": timm.get("std"),
        }
    else:
        processor = _json_beside(path, "preprocessor_config.json")
        keys = {"eval_crop_fraction": "crop_pct", "mean_rgb": "image_mean", "stddev_rgb": "image_std"}
        raw = {ours: processor.get(theirs) for ours, theirs in keys.items()}
    values = SCHEMA.parse(raw, f"The configuration beside {path}")
    return _PREPROCESSING | {name: value for name, value in values.items() if value is not None}


def _class_names(path: str, config: dict[str, Any], count: int) -> tuple[str, ...]:
    """Empty unless the configuration has a different name for each class. A mapping is read by its keys."""
    labels = config.get("label_names") or config.get("id2label") or ()
    if isinstance(labels, dict) and len(labels) == count:
        if missing := [str(index) for index in range(count) if str(index) not in labels]:
            raise UserError(f"The configuration beside {path} names {count:,} classes, but not {some(missing)}.")
        labels = [labels[str(index)] for index in range(count)]
    return tuple(map(str, labels)) if isinstance(labels, list) and len(set(map(str, labels))) == count else ()


def _head(source: str, config: dict[str, Any]) -> Head:
    if (
        pooling := (config.get("model_args") or {}).get("global_pool", config.get("global_pool", "avg"))
    ) not in POOLINGS:
        raise UserError(f"{source} has global_pool={pooling}. This release reads {', '.join(POOLINGS)}.")
    return Head(head_pooling=pooling)


def _resnet(source: str, config: dict[str, Any], stored: Arrays) -> tuple[Architecture, Arrays]:
    timm_family.refuse_other_networks(source, config)
    tensors = {_as_timm_name(name): tensor for name, tensor in stored.items()}
    candidates = timm_family.candidates({name: tensor.shape for name, tensor in tensors.items()})
    architecture, names = pretrained.identify(source, tensors, candidates, timm_family.variable_names)
    return architecture, {ours: timm_family.as_ours(tensors[theirs]) for ours, theirs in names.items()}


def read(path: str, source: str) -> PretrainedWeights:
    """`source` is what the user called the weights."""
    tensors, config = _tensors(path, source), _json_beside(path, "config.json")
    is_dinov2 = config.get("model_type") == dinov2.MODEL_TYPE
    architecture, arrays = (dinov2.read if is_dinov2 else _resnet)(source, config, tensors)
    pretrained.check_shapes(source, architecture, arrays)
    known = _class_names(path, config, len(arrays.get("logits/bias", ())))
    # Others' names for ImageNet's classes give way to ours, which a data set's synsets are matched with.
    is_own = known and not known[0].lower().startswith(("tench", "n01440764", "label_0", "0"))
    classes = known if is_own else pretrained.default_class_names(arrays) or known
    backbone, head = transformer.NAME if is_dinov2 else backbones.RESNET, _head(source, config)
    return PretrainedWeights(source, architecture, _preprocessing(path, config), arrays, classes, backbone, head)
