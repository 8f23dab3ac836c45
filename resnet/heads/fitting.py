"""Fits a linear or a Gaussian-kernel head to frozen features, as the variables of ordinary head layers."""

import dataclasses

import numpy as np

from resnet.catalog.architecture import BATCH_NORM_EPSILON
from resnet.catalog.head import LOGITS_VARIABLES
from resnet.common.storage.checkpoints import Arrays
from resnet.heads.ridge import Ridge, RowsOf, blocks_of_whole_groups
from resnet.tasks import calibration
from resnet.tasks.task import Task

MOST_CENTRES = 2048  # Of a kernel head. With more images it is Nyström's approximation.
_PENALTIES = 10.0 ** np.arange(-3.5, 2.1, 0.5)
_LEAST_DEVIATION = 0.05  # As a share of the median one: a feature that hardly varies must not be blown up.
_JITTER = 1e-4
_MOST_ROWS_FOR_STATISTICS = 8192


@dataclasses.dataclass(frozen=True)
class Examples:
    """`features` is [images, views, width]. The logits of an image's views are averaged, as eval_flip does.

    Images of one of `groups` are left out together. Groups are numbered in a random order. `emphasis` multiplies each
    standardised feature, and its mean square is 1.
    """

    features: np.ndarray
    labels: np.ndarray
    groups: np.ndarray
    task: Task
    num_classes: int
    emphasis: np.ndarray | float = 1.0

    def only(self, rows: np.ndarray) -> "Examples":
        return dataclasses.replace(
            self, features=self.features[rows], labels=self.labels[rows], groups=self.groups[rows]
        )


@dataclasses.dataclass(frozen=True)
class FittedHead:
    """`arrays` are the variables of `layers` and of the logits. Those and the out-of-fold logits are calibrated."""

    layers: tuple[str, ...]
    arrays: Arrays
    out_of_fold_logits: np.ndarray
    temperature: float

    def answering(self, uncalibrated_logits: np.ndarray, examples: Examples) -> "FittedHead":
        """Returns the head with other out-of-fold answers in place of its own, and calibrated on those."""
        temperature = calibration.temperature(examples.task, examples.labels, uncalibrated_logits)
        last_layer = {name: self.arrays[name] * (self.temperature / temperature) for name in LOGITS_VARIABLES}
        return FittedHead(self.layers, self.arrays | last_layer, uncalibrated_logits / temperature, temperature)


def _standardised(arrays: Arrays, features: np.ndarray) -> np.ndarray:
    scale = arrays["head1/gamma"] / np.sqrt(arrays["head1/moving_variance"] + np.float32(BATCH_NORM_EPSILON))
    return np.asarray((features - arrays["head1/moving_mean"]) * scale)


def _hidden(arrays: Arrays, features: np.ndarray) -> np.ndarray:
    """Returns the input of the logits, averaged over each image's views."""
    count, views, width = features.shape
    rows = _standardised(arrays, features).reshape(-1, width)
    if "head2/kernel" in arrays:
        own_norms = np.einsum("ij,ij->i", rows, rows)[:, None] / (2 * width)
        rows = np.exp(rows @ arrays["head2/kernel"] + arrays["head2/bias"] - own_norms)
    return np.asarray(rows.reshape(count, views, -1).mean(1))


def logits_of(arrays: Arrays, features: np.ndarray) -> np.ndarray:
    """Returns what the network with this head gives for features of [images, views, width]."""
    return np.asarray(_hidden(arrays, features) @ arrays["logits/kernel"] + arrays["logits/bias"])


def evenly_spaced(count: int, most: int) -> np.ndarray:
    """Returns up to `most` of `count` row numbers, from the first to the last."""
    return np.linspace(0, count - 1, min(count, most)).astype(int)


def _batch_norm_arrays(features: np.ndarray, emphasis: np.ndarray | float) -> Arrays:
    sample = features[evenly_spaced(len(features), _MOST_ROWS_FOR_STATISTICS)].reshape(-1, features.shape[-1])
    variance = sample.var(0)
    deviation = np.sqrt(variance)
    varies = deviation > 1e-4 * deviation.max()
    least = _LEAST_DEVIATION * np.median(deviation[varies]) if varies.any() else 1.0
    gamma = emphasis * varies * np.sqrt(variance + BATCH_NORM_EPSILON) / np.maximum(deviation, least)
    return {
        "head1/moving_mean": sample.mean(0),
        "head1/moving_variance": variance,
        "head1/gamma": gamma.astype(np.float32),
        "head1/beta": np.zeros_like(variance),
    }


def _with_centres(arrays: Arrays, features: np.ndarray) -> tuple[Arrays, np.ndarray]:
    """Returns the arrays with a kernel layer, and the matrix after which a ridge penalty is the kernel's own norm."""
    centres = _standardised(arrays, features[evenly_spaced(len(features), MOST_CENTRES)].mean(1))
    width = centres.shape[1]
    bias = -np.einsum("ij,ij->i", centres, centres) / (2 * width)
    kernel = np.ascontiguousarray(centres.T / width)
    similarities = np.exp(centres @ kernel + bias + bias[:, None], dtype=np.float64)
    root = np.linalg.cholesky(similarities + _JITTER * np.eye(len(centres)))
    whitening = np.linalg.inv(root).T.astype(np.float32)
    return arrays | {"head2/kernel": kernel, "head2/bias": bias}, whitening


def _tuned_out_of_fold(ridge: Ridge, examples: Examples, targets: RowsOf) -> tuple[float, float, np.ndarray]:
    """Returns the penalty and the temperature, both chosen on the first block, and all rows' out-of-fold logits."""
    groups = examples.groups
    first, *others = blocks_of_whole_groups(groups)
    coordinates = ridge.coordinates(first)
    errors = [
        np.square(ridge.out_of_fold(first, coordinates, groups, penalty) - targets(first)).sum()
        for penalty in _PENALTIES
    ]
    penalty = float(_PENALTIES[np.argmin(errors)])
    logits = np.empty((len(groups), examples.num_classes), np.float32)
    logits[first] = ridge.out_of_fold(first, coordinates, groups, penalty)
    for rows in others:
        logits[rows] = ridge.out_of_fold(rows, ridge.coordinates(rows), groups, penalty)
    temperature = calibration.temperature(examples.task, examples.labels[first], logits[first])
    logits /= temperature
    return penalty, temperature, logits


def fit(examples: Examples, has_kernel: bool) -> FittedHead:
    """Returns the head that is fitted on all the examples, with the answers that it gives without each one's group."""
    features = examples.features
    arrays = _batch_norm_arrays(features, examples.emphasis)
    layers: tuple[str, ...] = ("batch_norm",)
    whitening = None
    if has_kernel:
        arrays, whitening = _with_centres(arrays, features)
        layers += (f"rbf:{len(whitening)}",)
    scale = features.shape[-1] ** -0.5  # So that one range of penalties suits any width.

    def design(rows: np.ndarray) -> np.ndarray:
        hidden = _hidden(arrays, features[rows])
        return hidden * scale if whitening is None else hidden @ whitening

    def targets(rows: np.ndarray) -> np.ndarray:
        return examples.task.target_logits(examples.labels[rows], examples.num_classes)

    ridge = Ridge(design, targets, len(features))
    penalty, temperature, logits = _tuned_out_of_fold(ridge, examples, targets)
    weights, intercept = ridge.solution(penalty)
    weights = weights * scale if whitening is None else whitening @ weights
    last_layer = {
        "logits/kernel": (weights / temperature).astype(np.float32),
        "logits/bias": (intercept / temperature).astype(np.float32),
    }
    return FittedHead(layers, arrays | last_layer, logits, temperature)
