"""Reads the TF1 checkpoints of tensorflow/tpu."""

import itertools
import re
from collections.abc import Iterator, Mapping, Sequence

import numpy as np

from resnet.catalog import pretrained
from resnet.catalog.architecture import BLOCKS_PER_STAGE, NORM_VARIABLES, Architecture
from resnet.catalog.pretrained import PretrainedWeights
from resnet.common.base import runtime
from resnet.common.base.errors import UserError
from resnet.common.storage import files

_FILE_ENDING = re.compile(r"\.(index|meta|data-\d+-of-\d+)$")
_VARIABLE = re.compile(r"(?:.*/)?([^/]+/(?:kernel|bias|gamma|beta|v|moving_mean|moving_variance))")
_AVERAGE = "/ExponentialMovingAverage"
_PREPROCESSING = {"eval_resize": "bicubic"}


def find_prefix(path: str) -> str | None:
    """Returns the checkpoint that a path names: its prefix, one of its files, or a folder's newest."""
    if files.is_dir(path):
        # The folder's `checkpoint` file is not used: it often holds the path of another machine.
        indexes = [name for name in files.list_dir(path) if name.endswith(".index") and not name.startswith(".")]
        if not indexes:
            return None
        path = files.join(path, max(indexes, key=lambda name: [int(number) for number in re.findall(r"\d+", name)]))
    prefix = _FILE_ENDING.sub("", path)
    return prefix if files.exists(f"{prefix}.index") else None


def variable_names(architecture: Architecture) -> dict[str, str]:
    """Maps our names to TF1's, which number each kind of layer in the order of its creation."""

    def numbered(kind: str, index: int) -> str:
        return f"{kind}_{index}" if index else kind

    names: dict[str, str] = {}
    for index, conv in enumerate(architecture.convs()):
        kinds: Sequence[str] = ("kernel", "bias") if conv.has_bias else ("kernel",)
        names |= {f"{conv.name}/{kind}": f"{numbered('conv2d', index)}/{kind}" for kind in kinds}
    kinds = NORM_VARIABLES[architecture.norm_act_layer]
    for index, norm in enumerate(architecture.norms()):
        layer = numbered("batch_normalization" if architecture.norm_act_layer == "bn_relu" else "evonorm", index)
        names |= {f"{norm.name}/{kind}": f"{layer}/{kind}" for kind in kinds}
    return names | {"logits/kernel": "dense/kernel", "logits/bias": "dense/bias"}


def _candidates(shapes: Mapping[str, Sequence[int]]) -> Iterator[Architecture]:
    """ResNet-D's shortcut has the same variables as the plain one. It is taken to come with ResNet-D's stem."""
    norm = "bn_relu"
    if "evonorm/v" in shapes:
        norm = "evonorm_b0" if "evonorm/moving_variance" in shapes else "evonorm_s0"
    resnet_d = shapes.get("conv2d/kernel", [7])[0] == 3
    # Only squeeze-and-excitation has biases. Its widest layers give the ratio most exactly.
    biased = (name.removesuffix("bias") for name in shapes if name.startswith("conv2d") and name.endswith("bias"))
    gates = [shapes[f"{layer}kernel"] for layer in biased if f"{layer}kernel" in shapes]
    se_ratio = None
    if gates:
        widest = max(gates, key=max)[2:]
        se_ratio = min(widest) / max(widest)
    is_wide = any(2048 in shape for shape in shapes.values())
    depths = [depth for depth in BLOCKS_PER_STAGE if Architecture(depth).has_bottlenecks == is_wide]
    for depth, pre_activation, replaces_pool in itertools.product(depths, (False, True), (False, True)):
        yield Architecture(depth, pre_activation, "tpu", norm, resnet_d, resnet_d, replaces_pool, se_ratio)


def read(prefix: str) -> PretrainedWeights:
    """Takes the moving averages where every variable has one, since tensorflow/tpu evaluates those."""
    tf = runtime.tensorflow()
    try:
        reader = tf.train.load_checkpoint(prefix)
        shapes = reader.get_variable_to_shape_map()
        stored = {match.group(1): match.group() for match in map(_VARIABLE.fullmatch, shapes) if match}
        candidates = _candidates({name: shapes[key] for name, key in stored.items()})
        architecture, names = pretrained.identify(prefix, stored, candidates, variable_names)
        suffix = _AVERAGE if all(key + _AVERAGE in shapes for key in stored.values()) else ""
        arrays = {ours: reader.get_tensor(stored[theirs] + suffix).astype(np.float32) for ours, theirs in names.items()}
    except (tf.errors.OpError, ValueError, IndexError) as error:
        raise UserError(f"Cannot read the checkpoint {prefix}: {str(error).splitlines()[0]}") from None
    arrays |= {ours: arrays[ours].ravel() for ours, theirs in names.items() if theirs.startswith("evonorm")}
    if len(arrays.get("logits/bias", ())) == 1001:  # Early checkpoints keep class 0 for the background.
        arrays |= {name: arrays[name][..., 1:] for name in ("logits/kernel", "logits/bias")}
    pretrained.check_shapes(prefix, architecture, arrays)
    source, classes = prefix + (" (moving averages)" if suffix else ""), pretrained.default_class_names(arrays)
    return PretrainedWeights(
        source, architecture, _PREPROCESSING, arrays, classes, guessed=("resnetd_shortcut",), is_average=bool(suffix)
    )
