"""Writes a ResNet as timm stores it, so that `timm.create_model("local-dir:VERSION", pretrained=True)` opens it."""

import dataclasses
import json
import os
from typing import Any

import numpy as np
import safetensors.numpy

from resnet.catalog import sizes
from resnet.catalog.architecture import BLOCKS_PER_STAGE, Architecture
from resnet.catalog.head import Head
from resnet.common.base import console
from resnet.common.base.errors import UserError
from resnet.common.storage import files
from resnet.export.source import ExportSource
from resnet.models import layer_graph
from resnet.pipeline import preprocessing
from resnet.settings.params import Params
from resnet.weights import timm_family, torch

_SE_RATIO, _SE_RATIO_OF_RS = 1 / 16, 1 / 4


def _stem(architecture: Architecture) -> dict[str, Any] | None:
    """None for one that timm lacks."""
    if not architecture.use_resnetd_stem:
        return {"stem_type": ""}
    width = architecture.stem_channels[1]
    kinds = {(3 * (width // 4), width, 2 * width): "deep_tiered", (width, width, 2 * width): "deep"}
    kind = kinds.get(architecture.stem_channels)  # type: ignore[arg-type]
    return {"stem_type": kind, "stem_width": width} if kind and width % 32 == 0 else None


def refuse_what_it_lacks(source: ExportSource) -> None:
    params, own = source.params, source.params.architecture
    is_alike = own.convs() == dataclasses.replace(own, resnet_variant="timm").convs()
    se_ratios = (None, 0, _SE_RATIO, *[_SE_RATIO_OF_RS] * own.has_bottlenecks)
    lacking = {
        f"backbone={params.backbone}": not isinstance(params.own_shape, Architecture),
        "an average of folds; export one fold's folder": source.trained and source.trained.is_ensemble,
        f"a head of {params.head.describe()}": params.head not in [Head(head_pooling=one) for one in torch.POOLINGS],
        "pre_activation": own.pre_activation,
        "small_image_stem": own.small_image_stem,
        "width_multiplier": own.width_multiplier != 1,
        f"stem_channels={own.stem_channels}": _stem(own) is None,
        f"se_ratio={own.se_ratio} here": own.se_ratio not in se_ratios,
        f"resnet_variant={own.resnet_variant} here; train with --resnet_variant=timm": not is_alike
        or (own.resnet_variant == "tpu" and own.has_max_pool),
        "eval_flip": params.eval_flip,
        "resize_mode=pad": params.resize_mode == "pad",
    }
    if cause := next((what for what, applies in lacking.items() if applies), None):
        raise UserError(f"timm's ResNet cannot express {cause}. Change that, or leave timm out of --export_formats.")


def _network(own: Architecture) -> tuple[str, dict[str, Any]]:
    """The name of one of timm's with the same kind of block, and how ours differs from that."""
    arguments = {"layers": BLOCKS_PER_STAGE[own.resnet_depth], "avg_down": own.resnetd_shortcut, **(_stem(own) or {})}
    arguments["replace_stem_pool"] = own.replace_stem_max_pool
    if own.has_bottlenecks:
        arguments |= {"cardinality": own.cardinality, "base_width": own.base_width}
    if own.se_ratio == _SE_RATIO_OF_RS:
        return "resnetrs50", arguments
    if own.se_ratio or own.use_eca:
        arguments["block_args"] = {"attn_layer": "eca" if own.use_eca else "se"}
    plain = own.resnet_depth in (18, 34, 50, 101, 152)
    return f"resnet{own.resnet_depth if plain else 50 if own.has_bottlenecks else 18}", arguments


def _config(params: Params) -> dict[str, Any]:
    (name, arguments), crops = _network(params.architecture), params.resize_mode == "crop"
    shape, classes = [3, *sizes.sides(params.image_size)], params.num_label_classes
    return {
        "architecture": name,
        "num_classes": classes,
        "model_args": arguments | {"global_pool": params.head_pooling},
        "label_names": params.class_names,
        "pretrained_cfg": {
            "input_size": shape,
            "test_input_size": shape,
            "interpolation": params.eval_resize.removeprefix("antialiased_"),
            "crop_pct": preprocessing.crop_fraction(params) if crops else 1.0,
            "crop_mode": "center" if crops else "squash",
            "mean": params.mean_rgb,
            "std": params.stddev_rgb,
            "num_classes": classes,
            "first_conv": "conv1.0" if params.use_resnetd_stem else "conv1",
            "classifier": "fc",
        },
    }


def write(path: str, source: ExportSource) -> None:
    params, names = source.params, timm_family.variable_names(source.params.architecture)
    variables = layer_graph.named_variables(source.network.model.layers)
    tensors = {names[name]: timm_family.as_theirs(name, one.numpy()) for name, one in variables.items()}
    norms = [name.removesuffix("running_var") for name in tensors if name.endswith("running_var")]
    tensors |= {f"{norm}num_batches_tracked": np.zeros((), np.int64) for norm in norms}
    with open(path, "wb") as file:
        file.write(safetensors.numpy.save(tensors, {"format": "pt"}))
    files.write_text(os.path.join(os.path.dirname(path), "config.json"), json.dumps(_config(params), indent=1) + "\n")
    if source.ood_detector:
        console.notice("reject_unknown has no effect on the timm export: timm's ResNet has no output for it.")
    if params.eval_resize == "bicubic":
        console.notice(
            "timm resizes with antialiasing, and eval_resize=bicubic without, so its answers differ a little."
        )
