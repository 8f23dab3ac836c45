"""Reads the TF1 checkpoints of tensorflow/tpu."""

import re

import numpy as np

from resnet import start_weights
from resnet.architecture import BATCH_NORM_VARIABLES, Architecture
from resnet.common import files, runtime
from resnet.common.errors import UserError
from resnet.start_weights import StartWeights

_FILE_ENDING = re.compile(r"\.(index|meta|data-\d+-of-\d+)$")
_VARIABLE = re.compile(r"(?:.*/)?([^/]+/(?:kernel|bias|gamma|beta|moving_mean|moving_variance))")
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

    names = {f"{conv.name}/kernel": f"{numbered('conv2d', i)}/kernel" for i, conv in enumerate(architecture.convs())}
    for index, norm in enumerate(architecture.norms()):
        layer = numbered("batch_normalization", index)
        names |= {f"{norm.name}/{kind}": f"{layer}/{kind}" for kind in BATCH_NORM_VARIABLES}
    return names | {"logits/kernel": "dense/kernel", "logits/bias": "dense/bias"}


def read(prefix: str) -> StartWeights:
    tf = runtime.tensorflow()
    try:
        reader = tf.train.load_checkpoint(prefix)
        matches = map(_VARIABLE.fullmatch, reader.get_variable_to_shape_map())  # Leaves out slots and averages.
        stored = {match.group(1): match.group() for match in matches if match}
        architecture, names = start_weights.identify(prefix, stored, "tpu", variable_names)
        arrays = {ours: reader.get_tensor(stored[theirs]).astype(np.float32) for ours, theirs in names.items()}
    except (tf.errors.OpError, ValueError, IndexError) as error:
        raise UserError(f"Cannot read the checkpoint {prefix}: {str(error).splitlines()[0]}") from None
    if len(arrays.get("logits/bias", ())) == 1001:  # Early checkpoints keep class 0 for the background.
        arrays |= {name: arrays[name][..., 1:] for name in ("logits/kernel", "logits/bias")}
    weights = StartWeights(prefix, architecture, _PREPROCESSING, arrays, start_weights.default_class_names(arrays))
    return start_weights.check_shapes(weights)
