"""Reads ResNets from safetensors files in the naming of timm and torchvision, or of transformers."""

import json
import re
from typing import Any

import ml_dtypes
import numpy as np
import safetensors

from resnet.catalog import start_weights
from resnet.catalog.architecture import BLOCKS_PER_STAGE, Architecture
from resnet.catalog.start_weights import StartWeights
from resnet.common.base.errors import UserError
from resnet.common.config.schema import Values
from resnet.common.storage import files
from resnet.settings.params import SCHEMA

_DTYPES = {"F32": np.float32, "F16": np.float16, "BF16": ml_dtypes.bfloat16, "F64": np.float64}
_NORM_VARIABLES = {"gamma": "weight", "beta": "bias", "moving_mean": "running_mean", "moving_variance": "running_var"}
# For a file with no config.json beside it: timm's defaults for ResNets.
_PREPROCESSING = {"eval_resize": "antialiased_bicubic", "eval_crop_fraction": 0.875}


def variable_names(architecture: Architecture) -> dict[str, str]:
    """Maps our names to timm's."""
    layers = {"stem_conv": "conv1", "stem_bn": "bn1"}
    for block in architecture.blocks():
        prefix = f"layer{block.stage}.{block.index - 1}"
        layers |= {layer.name: f"{prefix}.{layer.name.rpartition('_')[2]}" for layer in block.convs}
        layers |= {layer.name: f"{prefix}.{layer.name.rpartition('_')[2]}" for layer in block.norms}
        if block.shortcut and block.shortcut_norm:
            layers |= {
                block.shortcut.name: f"{prefix}.downsample.0",
                block.shortcut_norm.name: f"{prefix}.downsample.1",
            }
    names = {f"{conv.name}/kernel": f"{layers[conv.name]}.weight" for conv in architecture.convs()}
    for norm in architecture.norms():
        names |= {f"{norm.name}/{ours}": f"{layers[norm.name]}.{theirs}" for ours, theirs in _NORM_VARIABLES.items()}
    return names | {"logits/kernel": "fc.weight", "logits/bias": "fc.bias"}


def _as_timm_name(name: str) -> str:
    name = re.sub(r"^(module\.|resnet\.)", "", name).replace("classifier.1.", "fc.")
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
        _as_timm_name(name): np.frombuffer(entry["data"], _DTYPES[entry["dtype"]]).reshape(entry["shape"])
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
            "image_size": size[-1] if isinstance(size, list) and size else None,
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


def read(path: str, source: str) -> StartWeights:
    """`source` is what the user called the weights."""
    tensors, config = _tensors(path, source), _json_beside(path, "config.json")
    candidates = (Architecture(depth, resnet_variant="torchvision") for depth in BLOCKS_PER_STAGE)
    architecture, names = start_weights.identify(source, tensors, candidates, variable_names)
    order = {4: (2, 3, 1, 0), 2: (1, 0)}  # PyTorch keeps output channels first.
    arrays = {
        ours: np.ascontiguousarray(tensors[theirs].transpose(order.get(tensors[theirs].ndim)), np.float32)
        for ours, theirs in names.items()
    }
    labels = config.get("label_names") or (
        config["id2label"].values() if isinstance(config.get("id2label"), dict) else ()
    )
    known = tuple(map(str, labels)) if len(set(map(str, labels))) == len(arrays.get("logits/bias", ())) else ()
    classes = start_weights.default_class_names(arrays) or known
    start_weights.check_shapes(source, architecture, arrays)
    return StartWeights(source, architecture, _preprocessing(path, config), arrays, classes)
