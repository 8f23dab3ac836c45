"""Pruning and clustering during a run, on tensorflow-model-optimization's schedule, masks and first centroids.

No layer is wrapped. A pruned weight is a zero and a cluster is a set of equal weights, so a checkpoint needs no more
state, and opens as any other.
"""

import functools
import importlib
import math
from collections.abc import Mapping
from typing import Any

import numpy as np
import tensorflow as tf

from resnet.common.base import console, runtime
from resnet.common.estimator.engine import Model
from resnet.common.estimator.training import LoopHook, LoopResult, Training
from resnet.settings.params import Params

_TFMOT = "tensorflow_model_optimization.python.core"
_MASK, _CLUSTERS = "mask/", "clusters/"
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


def constrain(params: Params, variables: Mapping[str, tf.Variable]) -> tuple[dict[str, tf.Variable], dict[str, Any]]:
    """The spec's `unsaved` masks and clusters, which the hook sets, and the `constraints` that hold kernels to them."""
    kernels = _kernels(variables) if params.trains and params.compresses else {}
    kinds = {_MASK: tf.bool} | ({_CLUSTERS: tf.int64} if params.weight_clusters else {})
    state = {
        kind + name: tf.Variable(tf.ones(kernel.shape, dtype), trainable=False)
        for kind, dtype in kinds.items()
        for name, kernel in kernels.items()
    }

    def constrained(name: str, weights: tf.Tensor) -> tf.Tensor:
        if params.weight_clusters:  # Each centroid moves by the mean of its weights' updates.
            ids = state[_CLUSTERS + name].read_value()
            weights = tf.gather(tf.math.unsorted_segment_mean(weights, ids, params.weight_clusters), ids)
        return tf.where(state[_MASK + name], weights, 0.0)

    return state, {name: functools.partial(constrained, name) for name in kernels}


class CompressionHook(LoopHook):
    """Put it before the hooks that save and evaluate."""

    def __init__(self, params: Params) -> None:
        self._params, self._first = params, math.floor(params.pruning_start * params.train_steps)
        last = max(math.floor(params.pruning_end * params.train_steps), self._first + 1)
        self.last_pruning = last if params.target_sparsity else 0
        self._every = params.pruning_frequency or math.ceil(max(self.last_pruning - self._first, 1) / _PRUNINGS)

    def _prunings(self) -> list[int]:
        return [*range(self._first + self._every, self.last_pruning, self._every), self.last_pruning]

    def _sparsity_at(self, step: int) -> float:
        """That of the last pruning up to `step`."""
        step = max((pruning for pruning in self._prunings() if pruning <= step), default=0)
        if not (step and self._params.target_sparsity):
            return 0.0
        decay = _tfmot("sparsity.keras.pruning_schedule").PolynomialDecay
        return float(decay(0.0, self._params.target_sparsity, self._first, self.last_pruning)(tf.constant(step))[1])

    def _prune(self, model: Model, step: int, clusters: int | None = None) -> None:
        sparsity, two_of_four = self._sparsity_at(step), self._params.prune_2_of_4
        for name, stored in model.read(_kernels(model.spec.variables)).items():
            weights = stored.copy()
            with runtime.on_this_cpu():
                if two_of_four or np.mean(weights == 0) < sparsity:
                    weights[~_kept_by_magnitude(weights, sparsity, two_of_four)] = 0
                if clusters:
                    chosen = self._mask(weights)
                    weights[chosen] = _clustered(weights[chosen], clusters - (not chosen.all()))
            model.write({name: weights, _MASK + name: self._mask(weights)})
            if clusters:
                model.write({_CLUSTERS + name: np.unique(weights, return_inverse=True)[1].reshape(weights.shape)})

    def _mask(self, weights: np.ndarray) -> np.ndarray:
        """The zeros of pruned start weights stay too. A stray one in a dense kernel does not."""
        is_sparse = np.mean(weights == 0) >= (0 if self._params.prunes else _LEAST_ZEROS_KEPT)
        return np.asarray((weights != 0) | (not is_sparse))

    def begin(self, training: Training) -> None:
        """On resuming, this changes no weight, and finds the masks and clusters again."""
        self._prune(training.model, training.step, self._params.weight_clusters)

    def next_stop(self, step: int) -> int | None:
        return next((pruning for pruning in self._prunings() if pruning > step), None)

    def after_loop(self, training: Training, loop: LoopResult) -> None:
        if training.step in self._prunings():
            self._prune(training.model, training.step)
        if training.finished and self._params.prunes:
            kernels = training.model.read(_kernels(training.spec.variables)).values()
            zeros = sum(np.count_nonzero(kernel == 0) for kernel in kernels) / sum(kernel.size for kernel in kernels)
            console.info(f"{zeros:.1%} of the kernels' weights are zero.")
