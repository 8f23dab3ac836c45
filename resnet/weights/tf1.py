"""Reads the TF1 checkpoints of tensorflow/tpu."""

import itertools
import re
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from resnet.catalog import pretrained
from resnet.catalog.architecture import BLOCKS_PER_STAGE, NORM_VARIABLES, Architecture
from resnet.catalog.class_names import CLASSES_WITH_BACKGROUND
from resnet.catalog.head import LOGITS_VARIABLES
from resnet.catalog.pretrained import PretrainedWeights
from resnet.common.base import runtime
from resnet.common.base.errors import UserError
from resnet.common.storage import files
from resnet.common.storage.checkpoints import Arrays

_FILE_ENDING = re.compile(r"\.(index|meta|data-\d+-of-\d+)$")
# Its group is the variable's name without its scopes.
_VARIABLE = re.compile(r"(?:.*/)?([^/]+/(?:kernel|bias|gamma|beta|v|moving_mean|moving_variance))")
_EMA_SUFFIX = "/ExponentialMovingAverage"
_PREPROCESSING = {"eval_resize": "bicubic"}
_LAST_CHANNELS_WITH_BOTTLENECKS = 2048


def _numbers_in(name: str) -> list[int]:
    return [int(number) for number in re.findall(r"\d+", name)]


def find_prefix(path: str) -> str | None:
    """Returns the prefix of the checkpoint that a path names, or None if it names none.

    The path may be that prefix, one of the checkpoint's files, or a folder, whose newest checkpoint is meant.
    """
    if files.is_dir(path):
        # The folder's `checkpoint` file is not used: it often holds the path of another machine.
        indexes = [name for name in files.list_dir(path) if name.endswith(".index") and not name.startswith(".")]
        if not indexes:
            return None
        path = files.join(path, max(indexes, key=_numbers_in))
    prefix = _FILE_ENDING.sub("", path)
    return prefix if files.exists(f"{prefix}.index") else None


def _numbered(layer_type: str, index: int) -> str:
    return f"{layer_type}_{index}" if index else layer_type


def variable_names(architecture: Architecture) -> dict[str, str]:
    """Returns TF1's name for each of our variables. It numbers each type of layer in the order of creation."""
    names = {}
    for index, conv in enumerate(architecture.convs()):
        layer = _numbered("conv2d", index)
        names[f"{conv.name}/kernel"] = f"{layer}/kernel"
        if conv.has_bias:
            names[f"{conv.name}/bias"] = f"{layer}/bias"
    norm_type = "batch_normalization" if architecture.norm_act_layer == "bn_relu" else "evonorm"
    for index, norm in enumerate(architecture.norms()):
        for kind in NORM_VARIABLES[architecture.norm_act_layer]:
            names[f"{norm.name}/{kind}"] = f"{_numbered(norm_type, index)}/{kind}"
    return names | {"logits/kernel": "dense/kernel", "logits/bias": "dense/bias"}


def _norm_act_layer(shapes: Mapping[str, Sequence[int]]) -> str:
    if "evonorm/v" not in shapes:
        return "bn_relu"
    return "evonorm_b0" if "evonorm/moving_variance" in shapes else "evonorm_s0"


def _se_ratio(shapes: Mapping[str, Sequence[int]]) -> float | None:
    """Returns the ratio of squeeze-and-excitation, or None without it. No other convolution has a bias."""
    gate_kernels = []
    for name in shapes:
        kernel = name.removesuffix("bias") + "kernel"
        if name.startswith("conv2d") and name.endswith("bias") and kernel in shapes:
            gate_kernels.append(shapes[kernel])
    if not gate_kernels:
        return None
    channels = max(gate_kernels, key=max)[2:]  # The widest layers give the ratio most exactly.
    return min(channels) / max(channels)


def _candidates(shapes: Mapping[str, Sequence[int]]) -> Iterator[Architecture]:
    """Yields the architectures that the shapes allow.

    ResNet-D's shortcut has the same variables as the plain one. It is taken to come with ResNet-D's stem.
    """
    is_resnet_d = "conv2d/kernel" in shapes and shapes["conv2d/kernel"][0] == 3
    norm_act_layer = _norm_act_layer(shapes)
    se_ratio = _se_ratio(shapes)
    has_bottlenecks = any(_LAST_CHANNELS_WITH_BOTTLENECKS in shape for shape in shapes.values())
    depths = [depth for depth in BLOCKS_PER_STAGE if Architecture(depth).has_bottlenecks == has_bottlenecks]
    for depth, pre_activation, replaces_pool in itertools.product(depths, (False, True), (False, True)):
        yield Architecture(
            resnet_depth=depth,
            pre_activation=pre_activation,
            resnet_variant="tpu",
            norm_act_layer=norm_act_layer,
            use_resnetd_stem=is_resnet_d,
            resnetd_shortcut=is_resnet_d,
            replace_stem_max_pool=replaces_pool,
            se_ratio=se_ratio,
        )


def _read_arrays(prefix: str, reader: Any) -> tuple[Architecture, Arrays, bool]:
    """Returns the architecture, its weights under our names, and whether those are the moving averages."""
    shapes = reader.get_variable_to_shape_map()
    keys = {}  # By the names without scopes.
    for key in shapes:
        if match := _VARIABLE.fullmatch(key):
            keys[match.group(1)] = key
    candidates = _candidates({name: shapes[key] for name, key in keys.items()})
    architecture, names = pretrained.identify(prefix, keys, candidates, variable_names)

    is_average = all(key + _EMA_SUFFIX in shapes for key in keys.values())
    suffix = _EMA_SUFFIX if is_average else ""
    arrays = {}
    for ours, theirs in names.items():
        array = reader.get_tensor(keys[theirs] + suffix).astype(np.float32)
        arrays[ours] = array.ravel() if theirs.startswith("evonorm") else array
    return architecture, arrays, is_average


def read(prefix: str) -> PretrainedWeights:
    """Returns the checkpoint's weights. Raises UserError if it cannot be read, or is of no ResNet that we build.

    They are the moving averages where every variable has one, since tensorflow/tpu evaluates those.
    """
    tf = runtime.tensorflow()
    try:
        architecture, arrays, is_average = _read_arrays(prefix, tf.train.load_checkpoint(prefix))
    except (tf.errors.OpError, ValueError, IndexError) as error:
        raise UserError(f"Cannot read the checkpoint {prefix}: {str(error).splitlines()[0]}") from None
    if pretrained.class_count(arrays) == CLASSES_WITH_BACKGROUND:  # Early checkpoints keep class 0 for it.
        for name in LOGITS_VARIABLES:
            arrays[name] = arrays[name][..., 1:]
    pretrained.check_shapes(prefix, architecture, arrays)
    return PretrainedWeights(
        source=f"{prefix} (moving averages)" if is_average else prefix,
        architecture=architecture,
        preprocessing=_PREPROCESSING,
        arrays=arrays,
        class_names=pretrained.default_class_names(arrays),
        guessed=("resnetd_shortcut",),
        is_average=is_average,
    )
