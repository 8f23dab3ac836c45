"""Reads DINOv2 as transformers stores it."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from resnet.catalog.transformer import EPSILON, PATCH, Transformer
from resnet.common.base.errors import UserError, some
from resnet.common.storage.checkpoints import Arrays
from resnet.settings.params import SCHEMA
from resnet.weights import timm_family

MODEL_TYPE = "dinov2"
_USUAL = {"patch_size": PATCH, "hidden_act": "gelu", "layer_norm_eps": EPSILON, "qkv_bias": True, "num_channels": 3}
_KINDS = {"kernel": "weight", "gamma": "weight", "beta": "bias", "bias": "bias", "factors": "lambda1"}
_KINDS |= {"class_token": "cls_token", "positions": "position_embeddings"}
_LAYERS = {"patches": "embeddings.patch_embeddings.projection", "tokens": "embeddings", "final_norm": "layernorm"}
_LAYERS["logits"] = "classifier"
_IN_A_BLOCK = {name: f"attention.attention.{name}" for name in ("query", "key", "value")}
_IN_A_BLOCK |= {"projection": "attention.output.dense", "scale1": "layer_scale1", "scale2": "layer_scale2"}


def _shape(source: str, config: Mapping[str, Any], tensors: Arrays) -> Transformer:
    if odd := [f"{key}={config[key]}" for key, usual in _USUAL.items() if config.get(key, usual) != usual]:
        raise UserError(f"{source} has {some(odd)}, which this release does not build.")
    swiglu = "encoder.layer.0.mlp.weights_out.weight" in tensors
    needed = f"encoder.layer.0.mlp.{'weights_out' if swiglu else 'fc2'}.weight", "embeddings.position_embeddings"
    if any(name not in tensors or tensors[name].ndim < 2 for name in needed):
        raise UserError(f"{source} is said to be DINOv2, but lacks {' or '.join(needed)}.")
    last, positions = (tensors[name].shape for name in needed)
    values = {"vit_layers": config.get("num_hidden_layers", 12), "vit_heads": config.get("num_attention_heads", 12)}
    values |= {
        "vit_width": last[0],
        "vit_mlp_width": last[1],
        "vit_swiglu": swiglu,
        "vit_grid": int(positions[1] ** 0.5),
    }
    return Transformer(**SCHEMA.parse(values, source))


def their_name(ours: str, swiglu: bool) -> str:
    layer, kind = ours.split("/")
    block, _, inner = layer.removeprefix("block").partition("_")
    mlp = {"fc1": "mlp.weights_in", "fc2": "mlp.weights_out"} if swiglu else {"fc1": "mlp.fc1", "fc2": "mlp.fc2"}
    place = _LAYERS.get(layer) or f"encoder.layer.{int(block) - 1}.{(_IN_A_BLOCK | mlp).get(inner, inner)}"
    return f"{place}.{_KINDS[kind]}"


def read(source: str, config: Mapping[str, Any], tensors: Arrays) -> tuple[Transformer, Arrays]:
    tensors = {name.removeprefix("dinov2."): one for name, one in tensors.items() if not name.endswith("mask_token")}
    shape, classes = _shape(source, config, tensors), len(tensors.get("classifier.bias", ()))
    ours = (name for name in shape.variable_shapes(classes) if classes or not name.startswith("logits"))
    names = {name: their_name(name, shape.vit_swiglu) for name in ours}
    if mismatch := tensors.keys() ^ set(names.values()):
        raise UserError(f"{source} is not a {shape.describe()}. These are missing or extra: {some(sorted(mismatch))}.")
    return shape, {
        name: np.array(tensors[theirs], np.float32).ravel()
        if "tokens/" in name
        else timm_family.as_ours(tensors[theirs])
        for name, theirs in names.items()
    }
