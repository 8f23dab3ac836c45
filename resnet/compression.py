"""Pruning and clustering during a run, on tensorflow-model-optimization's schedule, masks and first centroids.

No layer is wrapped. A pruned weight is a zero and a cluster is a set of equal weights, so a checkpoint needs no more
state, and opens as any other.
"""

import contextlib
import importlib
import math
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import numpy as np
import tensorflow as tf

from resnet.common import console, runtime
from resnet.common.training import Hook, Stretch, Training
from resnet.resnet_params import Params

_TFMOT = "tensorflow_model_optimization.python.core"
_PRUNINGS, _LLOYD_ROUNDS, _LEAST_ZEROS_KEPT = 20, 10, 0.05


def _tfmot(module: str) -> Any:
    return importlib.import_module(f"{_TFMOT}.{module}")


def _kernels(variables: Mapping[str, tf.Variable]) -> dict[str, tf.Variable]:
    """Of convolutions and dense layers. Depthwise kernels are left alone: they are small, and each weight counts."""
    return {name: one for name, one in variables.items() if name.rpartition("/")[2] in ("kernel", "pointwise_kernel")}


def _kept_by_magnitude(weights: np.ndarray, sparsity: float, two_of_four: bool) -> np.ndarray:
    if two_of_four and weights.shape[-2] % 4:
        return np.ones(weights.shape, bool)
    mask, schedule = tf.Variable(tf.ones(weights.shape)), lambda step: (tf.constant(True), tf.constant(sparsity))
    pruned = [(tf.constant(weights), mask, tf.Variable(0.0))]
    arguments = (lambda: 1, pruned, schedule, (1, 1), "AVG", (2, 4) if two_of_four else None)
    _tfmot("sparsity.keras.pruning_impl").Pruning(*arguments).conditional_mask_update()
    return np.asarray(mask.numpy() > 0)


def _clustered(weights: np.ndarray, clusters: int) -> np.ndarray:
    """By k-means, from evenly spaced centroids, which keep the rare large weights (Han et al., 2016)."""
    if len(np.unique(weights)) <= clusters:
        return weights
    module = _tfmot("clustering.keras.clustering_centroids")
    centroids = np.sort(module.LinearCentroidsInitialisation(tf.constant(weights), clusters).get_cluster_centroids())
    for _ in range(_LLOYD_ROUNDS):
        nearest = np.searchsorted((centroids[1:] + centroids[:-1]) / 2, weights)
        counts = np.bincount(nearest, minlength=clusters)
        centroids = np.where(counts, np.bincount(nearest, weights, clusters) / np.maximum(counts, 1), centroids)
    return np.asarray(centroids[nearest], np.float32)


class Compression(Hook):
    """Create it in the strategy's scope. Put it before the hooks that save and evaluate."""

    def __init__(self, params: Params, variables: Mapping[str, tf.Variable]) -> None:
        self._params, self._kernels = params, _kernels(variables)

        def for_each_kernel(dtype: tf.DType) -> dict[str, tf.Variable]:
            return {
                name: tf.Variable(tf.ones(one.shape, dtype), trainable=False) for name, one in self._kernels.items()
            }

        self._masks = for_each_kernel(tf.bool)
        self._clusters = for_each_kernel(tf.int64) if params.weight_clusters else {}
        self._first = math.floor(params.pruning_start * params.train_steps)
        self.last_pruning = max(math.floor(params.pruning_end * params.train_steps), self._first + 1)
        self.last_pruning = self.last_pruning if params.target_sparsity else 0
        self._every = params.pruning_frequency or math.ceil(max(self.last_pruning - self._first, 1) / _PRUNINGS)

    def _constraint(self, name: str) -> Callable[[tf.Tensor], tf.Tensor]:
        def constrained(weights: tf.Tensor) -> tf.Tensor:
            if self._params.weight_clusters:  # Each centroid moves by the mean of its weights' updates.
                ids = self._clusters[name].read_value()
                weights = tf.gather(tf.math.unsorted_segment_mean(weights, ids, self._params.weight_clusters), ids)
            return tf.where(self._masks[name], weights, 0.0)

        return constrained

    @property
    def constraints(self) -> dict[str, Callable[[tf.Tensor], tf.Tensor]]:
        return {name: self._constraint(name) for name in self._kernels}

    def _prunings(self) -> list[int]:
        return [*range(self._first + self._every, self.last_pruning, self._every), self.last_pruning]

    def _sparsity_at(self, step: int) -> float:
        """That of the last pruning up to `step`."""
        step = max((pruning for pruning in self._prunings() if pruning <= step), default=0)
        if not (step and self._params.target_sparsity):
            return 0.0
        decay = _tfmot("sparsity.keras.pruning_schedule").PolynomialDecay
        return float(decay(0.0, self._params.target_sparsity, self._first, self.last_pruning)(tf.constant(step))[1])

    @contextlib.contextmanager
    def _changing(self, name: str) -> Iterator[np.ndarray]:
        weights = self._kernels[name].numpy().copy()
        with runtime.on_this_cpu():
            yield weights
        self._kernels[name].assign(weights)
        # The zeros of pruned start weights stay too. A stray one in a dense kernel does not.
        is_sparse = np.mean(weights == 0) >= (0 if self._params.prunes else _LEAST_ZEROS_KEPT)
        self._masks[name].assign((weights != 0) | (not is_sparse))

    def _prune(self, step: int) -> None:
        sparsity, two_of_four = self._sparsity_at(step), self._params.prune_2_of_4
        for name in self._kernels:
            with self._changing(name) as weights:
                if two_of_four or np.mean(weights == 0) < sparsity:
                    weights[~_kept_by_magnitude(weights, sparsity, two_of_four)] = 0

    def _cluster(self, clusters: int) -> None:
        for name in self._kernels:
            with self._changing(name) as weights:
                chosen = self._masks[name].numpy()
                weights[chosen] = _clustered(weights[chosen], clusters - (not chosen.all()))
            self._clusters[name].assign(np.unique(weights, return_inverse=True)[1].reshape(weights.shape))

    def begin(self, training: Training) -> None:
        """On resuming, this changes no weight, and finds the masks and clusters again."""
        self._prune(training.step)
        if self._params.weight_clusters:
            self._cluster(self._params.weight_clusters)

    def next_stop(self, step: int) -> int | None:
        return next((pruning for pruning in self._prunings() if pruning > step), None)

    def after_stretch(self, training: Training, stretch: Stretch) -> None:
        if training.step in self._prunings():
            self._prune(training.step)
        if training.finished and self._params.prunes:
            kernels = [kernel.numpy() for kernel in self._kernels.values()]
            zeros = sum(np.count_nonzero(kernel == 0) for kernel in kernels) / sum(kernel.size for kernel in kernels)
            console.info(f"{zeros:.1%} of the kernels' weights are zero.")
