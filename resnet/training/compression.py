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
from resnet.models import layer_graph
from resnet.settings.params import Params

_TFMOT = "tensorflow_model_optimization.python.core"
# Before a kernel's name, these name its mask and the cluster of each of its weights.
_MASK = "mask/"
_CLUSTERS = "clusters/"
_DEFAULT_PRUNINGS = 20
_LLOYD_ROUNDS = 10
_MIN_SPARSITY_KEPT = 0.05  # A kernel with fewer zeros was not pruned.
# Of convolutions and dense layers. Depthwise kernels are left alone: they are small, and each weight counts.
_COMPRESSED_KINDS = ("kernel", "pointwise_kernel")


def _tfmot(module: str) -> Any:
    return importlib.import_module(f"{_TFMOT}.{module}")


def _kernels(variables: Mapping[str, tf.Variable]) -> dict[str, tf.Variable]:
    """Returns the variables that are pruned and clustered."""
    return {name: variable for name, variable in variables.items() if layer_graph.kind_of(name) in _COMPRESSED_KINDS}


def _sparsity_of(weights: np.ndarray) -> float:
    return float(np.mean(weights == 0))


def _kept_by_magnitude(weights: np.ndarray, sparsity: float, two_of_four: bool) -> np.ndarray:
    """Returns whether each weight survives the pruning."""
    input_channels = weights.shape[-2]
    if two_of_four and input_channels % 4:
        return np.ones(weights.shape, bool)
    mask = tf.Variable(tf.ones(weights.shape))
    threshold = tf.Variable(0.0)
    pruning = _tfmot("sparsity.keras.pruning_impl").Pruning(
        training_step_fn=lambda: 1,
        pruning_vars=[(tf.constant(weights), mask, threshold)],
        pruning_schedule=lambda step: (tf.constant(True), tf.constant(sparsity)),
        block_size=(1, 1),
        block_pooling_type="AVG",
        sparsity_m_by_n=(2, 4) if two_of_four else None,
    )
    pruning.conditional_mask_update()
    return np.asarray(mask.numpy() > 0)


def _clustered(weights: np.ndarray, clusters: int) -> np.ndarray:
    """Returns each of the flat `weights` as its cluster's centroid.

    By k-means, from evenly spaced centroids, which keep the rare large weights (Han et al., 2016).
    """
    if len(np.unique(weights)) <= clusters:
        return weights
    initialisation = _tfmot("clustering.keras.clustering_centroids").LinearCentroidsInitialisation
    centroids = np.sort(initialisation(tf.constant(weights), clusters).get_cluster_centroids())
    for _ in range(_LLOYD_ROUNDS):
        midpoints = (centroids[1:] + centroids[:-1]) / 2
        nearest = np.searchsorted(midpoints, weights)
        counts = np.bincount(nearest, minlength=clusters)
        sums = np.bincount(nearest, weights, minlength=clusters)
        centroids = np.where(counts, sums / np.maximum(counts, 1), centroids)
    return np.asarray(centroids[nearest], np.float32)


def constrain(params: Params, variables: Mapping[str, tf.Variable]) -> tuple[dict[str, tf.Variable], dict[str, Any]]:
    """Returns the spec's `unsaved` and `constraints`, which are empty unless the run trains and compresses.

    The first are the masks and clusters, which the hook sets. The second hold each kernel to them.
    """
    if not (params.trains and params.compresses):
        return {}, {}
    kernels = _kernels(variables)
    state = {}
    for name, kernel in kernels.items():
        state[_MASK + name] = tf.Variable(tf.ones(kernel.shape, tf.bool), trainable=False)
    if params.weight_clusters:
        for name, kernel in kernels.items():
            state[_CLUSTERS + name] = tf.Variable(tf.ones(kernel.shape, tf.int64), trainable=False)

    def constrained(name: str, weights: tf.Tensor) -> tf.Tensor:
        if params.weight_clusters:  # Each centroid moves by the mean of its weights' updates.
            cluster_ids = state[_CLUSTERS + name].read_value()
            centroids = tf.math.unsorted_segment_mean(weights, cluster_ids, params.weight_clusters)
            weights = tf.gather(centroids, cluster_ids)
        return tf.where(state[_MASK + name], weights, 0.0)

    return state, {name: functools.partial(constrained, name) for name in kernels}


class CompressionHook(LoopHook):
    """Prunes on schedule, and clusters at the start. Put it before the hooks that save and evaluate.

    `last_pruning` is the step that reaches target_sparsity, and 0 without one.
    """

    def __init__(self, params: Params) -> None:
        self._params = params
        self._start = math.floor(params.pruning_start * params.train_steps)
        self.last_pruning = 0
        if params.target_sparsity:
            self.last_pruning = max(math.floor(params.pruning_end * params.train_steps), self._start + 1)
        span = max(self.last_pruning - self._start, 1)
        every = params.pruning_frequency or math.ceil(span / _DEFAULT_PRUNINGS)
        self._pruning_steps = [*range(self._start + every, self.last_pruning, every), self.last_pruning]

    def _sparsity_at(self, step: int) -> float:
        """Returns the sparsity of the last pruning up to `step`."""
        pruned_at = max((pruning for pruning in self._pruning_steps if pruning <= step), default=0)
        if not (pruned_at and self._params.target_sparsity):
            return 0.0
        schedule = _tfmot("sparsity.keras.pruning_schedule").PolynomialDecay(
            initial_sparsity=0.0,
            final_sparsity=self._params.target_sparsity,
            begin_step=self._start,
            end_step=self.last_pruning,
        )
        _, sparsity = schedule(tf.constant(pruned_at))
        return float(sparsity)

    def _mask(self, weights: np.ndarray) -> np.ndarray:
        """Returns whether each weight may train.

        The zeros of pruned pretrained weights stay zeros. A stray zero in a dense kernel does not.
        """
        if self._params.prunes or _sparsity_of(weights) >= _MIN_SPARSITY_KEPT:
            return np.asarray(weights != 0)
        return np.ones(weights.shape, bool)

    def _cluster_in_place(self, weights: np.ndarray, clusters: int) -> None:
        unpruned = self._mask(weights)
        if not unpruned.all():
            clusters -= 1  # The zeros are one cluster.
        weights[unpruned] = _clustered(weights[unpruned], clusters)

    def _compress(self, model: Model, step: int, clusters: int | None = None) -> None:
        """Brings each kernel to the sparsity of `step` and to so many clusters, and writes its mask and clusters."""
        sparsity = self._sparsity_at(step)
        two_of_four = self._params.prune_2_of_4
        for name, stored in model.read(_kernels(model.spec.variables)).items():
            weights = stored.copy()
            with runtime.on_this_cpu():
                if two_of_four or _sparsity_of(weights) < sparsity:
                    kept = _kept_by_magnitude(weights, sparsity, two_of_four)
                    weights[~kept] = 0
                if clusters:
                    self._cluster_in_place(weights, clusters)
            model.write({name: weights, _MASK + name: self._mask(weights)})
            if clusters:
                _, cluster_ids = np.unique(weights, return_inverse=True)
                model.write({_CLUSTERS + name: cluster_ids.reshape(weights.shape)})

    def begin(self, training: Training) -> None:
        """On resuming, this changes no weight, and finds the masks and clusters again."""
        self._compress(training.model, training.step, self._params.weight_clusters)

    def next_stop(self, step: int) -> int | None:
        return min((pruning for pruning in self._pruning_steps if pruning > step), default=None)

    def after_loop(self, training: Training, loop: LoopResult) -> None:
        if training.step in self._pruning_steps:
            self._compress(training.model, training.step)
        if training.finished and self._params.prunes:
            kernels = training.model.read(_kernels(training.spec.variables)).values()
            zeros = sum(np.count_nonzero(kernel == 0) for kernel in kernels)
            total = sum(kernel.size for kernel in kernels)
            console.info(f"{zeros / total:.1%} of the kernels' weights are zero.")
