"""timm's ResNets: which of its names we build, how it names their variables, and what their shapes tell."""

import re
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from resnet.catalog.architecture import BLOCKS_PER_STAGE, Architecture
from resnet.common.base.errors import UserError

FAMILIES = "ResNet with its -C, -D, -S, -T and -RS; ResNeXt; wide, SE and ECA ResNets; and transformers' DINOv2"
_NAME = re.compile(
    r"(tv_|ssl_|swsl_|ig_|gluon_)?(wide_)?(se|eca)?res(net|next|netrs)\d+[cdst]?(_\d+x\d+d|_2|_v1[bcds])?"
)
_NORM_VARIABLES = {"gamma": "weight", "beta": "bias", "moving_mean": "running_mean", "moving_variance": "running_var"}
_DEEP_STEM = {"stem_conv1": "conv1.0", "stem_bn1": "conv1.1", "stem_conv2": "conv1.3", "stem_bn2": "conv1.4"}
_IN_A_BLOCK = {"se_reduce": "se.fc1", "se_expand": "se.fc2", "eca": "se.conv"}
# The arguments of timm's constructor that show in the tensors, or have no part in inference.
_HARMLESS = {"layers", "cardinality", "base_width", "stem_width", "stem_type", "avg_down", "replace_stem_pool"}
_HARMLESS |= {"num_classes", "global_pool", "drop_rate", "drop_path_rate", "drop_block_rate", "zero_init_last"}
_OF_TRANSFORMERS = {"model_type": "resnet", "hidden_act": "relu"}
_OF_TRANSFORMERS |= dict.fromkeys(("downsample_in_bottleneck", "downsample_in_first_stage"), "False")


def refuse_other_networks(source: str, config: Mapping[str, Any]) -> None:
    """Some differ from those that we build in nothing that is stored, as the blur-pooled ones do."""
    name, arguments = str(config.get("architecture", "resnet0")).partition(".")[0], config.get("model_args") or {}
    attention: tuple[object, ...] = ({}, {"attn_layer": "se"}, {"attn_layer": "eca"})
    odd = [f"is a {name[:80]}"] * (not _NAME.fullmatch(name.lower()))
    odd += [
        f"has {key}={config[key]}" for key, usual in _OF_TRANSFORMERS.items() if str(config.get(key, usual)) != usual
    ]
    odd += [
        f"has {key} in its model_args"
        for key in (arguments if isinstance(arguments, dict) else ["no mapping"])
        if key not in _HARMLESS and not (key == "block_args" and arguments[key] in attention)
    ]
    if odd:
        raise UserError(f"{source} {odd[0][:160]}, which this release does not build. It reads {FAMILIES}.")


def variable_names(architecture: Architecture) -> dict[str, str]:
    """Maps our names to timm's."""
    layers = {"stem_conv": "conv1.6" if architecture.use_resnetd_stem else "conv1", "stem_bn": "bn1", **_DEEP_STEM}
    layers |= {"stem_pool_conv": "maxpool.0", "stem_pool_bn": "maxpool.1"}
    first = int(architecture.resnetd_shortcut)  # After the pooling, or what stands for it.
    inner = _IN_A_BLOCK | {"shortcut_conv": f"downsample.{first}", "shortcut_bn": f"downsample.{first + 1}"}
    for block in architecture.blocks():
        for layer in filter(None, (*block.convs, *block.norms, *block.excitation, block.shortcut, block.shortcut_norm)):
            own = layer.name.removeprefix(f"{block.name}_")
            layers[layer.name] = f"layer{block.stage}.{block.index - 1}.{inner.get(own, own)}"
    names = {f"{conv.name}/kernel": f"{layers[conv.name]}.weight" for conv in architecture.convs()}
    names |= {f"{conv.name}/bias": f"{layers[conv.name]}.bias" for conv in architecture.convs() if conv.has_bias}
    for norm in architecture.norms():
        names |= {f"{norm.name}/{ours}": f"{layers[norm.name]}.{theirs}" for ours, theirs in _NORM_VARIABLES.items()}
    return names | {"logits/kernel": "fc.weight", "logits/bias": "fc.bias"}


def as_ours(tensor: np.ndarray) -> np.ndarray:
    """PyTorch keeps output channels first."""
    tensor = tensor[..., None] if tensor.ndim == 3 else tensor
    return np.ascontiguousarray(tensor.transpose({4: (2, 3, 1, 0), 2: (1, 0)}.get(tensor.ndim)), np.float32)


def as_theirs(name: str, array: np.ndarray) -> np.ndarray:
    tensor = array.transpose({4: (3, 2, 0, 1), 2: (1, 0)}.get(array.ndim))
    return np.ascontiguousarray(tensor[..., 0] if name.endswith("_eca/kernel") else tensor)


def candidates(shapes: Mapping[str, tuple[int, ...]]) -> Iterator[Architecture]:
    """At every depth, with all else as the shapes show it."""
    values: dict[str, Any] = {"resnet_variant": "torchvision", "use_eca": "layer1.0.se.conv.weight" in shapes}
    values["resnetd_shortcut"] = "layer2.0.downsample.2.weight" in shapes
    values["replace_stem_max_pool"] = "maxpool.0.weight" in shapes
    if all(stem := [shapes.get(f"conv1.{place}.weight", ()) for place in (0, 3, 6)]):
        values |= {"use_resnetd_stem": True, "stem_channels": tuple(shape[0] for shape in stem)}
    if (
        len(middle := shapes.get("layer1.0.conv2.weight", ())) == 4
        and "layer1.0.conv3.weight" in shapes
        and all(middle)
    ):
        values |= {"cardinality": max(middle[0] // middle[1], 1), "base_width": middle[1]}
    if len(gate := shapes.get("layer4.0.se.fc1.weight", ())) == 4 and all(gate):
        values |= {"se_ratio": gate[0] / gate[1], "resnet_variant": "timm"}
    return (Architecture(depth, **values) for depth in BLOCKS_PER_STAGE)
