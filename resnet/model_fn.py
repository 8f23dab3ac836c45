"""The classifier as an Estimator sees it: the network, the loss, the metrics and the optimizer."""

import functools
import math

import tensorflow as tf
import tf_keras

from resnet import resnet_model
from resnet.architecture import BATCH_NORM_VARIABLES
from resnet.common import optimizers
from resnet.common.schedules import Schedule
from resnet.common.specs import EstimatorSpec, Features, Forward, PerExample, Phase
from resnet.resnet_layers import Layers
from resnet.resnet_params import Params

# A batch of features has one of these keys.
IMAGES = "images"  # NHWC in 0..255.
TRANSPOSED_IMAGES = "transposed_images"  # HWCN, which a TPU receives faster.
KEPT = "kept"  # The output of the frozen layers.


def top_k_hits(k: int) -> PerExample:
    def hits(labels: tf.Tensor, logits: tf.Tensor) -> tf.Tensor:
        # Ties go to the lower class, as in predictions; tf.math.in_top_k would call an all-equal output right.
        best = tf.math.top_k(logits, min(k, logits.shape[-1])).indices
        return tf.reduce_sum(tf.cast(tf.equal(best, labels[:, None]), tf.float32), axis=1)

    return hits


def cross_entropy(smoothing: float) -> PerExample:
    def loss(labels: tf.Tensor, logits: tf.Tensor) -> tf.Tensor:
        classes = logits.shape[-1]
        targets = tf.one_hot(labels, classes) * (1.0 - smoothing) + smoothing / classes
        return tf.nn.softmax_cross_entropy_with_logits(targets, logits)

    return loss


def in_inference(model: tf_keras.Model, inputs: tf.Tensor) -> tf.Tensor:
    """Runs a lone image twice: at batch 1, oneDNN's convolutions are hundreds of times slower on AVX2 processors."""
    if (inputs.shape[0] or 0) > 1:
        return model(inputs, training=False)
    count = inputs.shape[0] or tf.shape(inputs)[0]
    return model(tf.concat([inputs, inputs[: tf.maximum(2 - count, 0)]], 0), training=False)[:count]


class Classifier:
    """The forward passes of one network. `schedule_offset` is the Schedule's `offset`."""

    def __init__(self, params: Params, schedule_offset: float = 0.0) -> None:
        self._params, self._offset = params, schedule_offset

    @functools.cached_property
    def network(self) -> resnet_model.Network:
        params = self._params
        layers = Layers(params.data_format, params.precision, params.bn_momentum, params.seed, params.sync_batch_norm)
        return resnet_model.build(params.architecture, params.num_label_classes, params.image_size, layers)

    @functools.cached_property
    def _halves(self) -> tuple[tf_keras.Model, tf_keras.Model]:
        return self.network.up_to(self._params.freeze), self.network.after(self._params.freeze)

    def normalized(self, features: Features) -> tf.Tensor:
        if TRANSPOSED_IMAGES in features:
            images = tf.transpose(features[TRANSPOSED_IMAGES], [3, 0, 1, 2])
        else:
            images = features[IMAGES]
        mean, deviation = tf.constant(self._params.mean_rgb) * 255.0, tf.constant(self._params.stddev_rgb) * 255.0
        return (tf.cast(images, tf.float32) - mean) / deviation

    def frozen_output(self, features: Features) -> tf.Tensor:
        if KEPT in features:
            return features[KEPT]
        return tf.cast(in_inference(self._halves[0], self.normalized(features)), tf.float32)

    def infer(self, features: Features) -> tf.Tensor:
        if KEPT in features:
            return in_inference(self._halves[1], features[KEPT])
        return in_inference(self.network.model, self.normalized(features))

    def _phase(self, first_step: int, trained: tf_keras.Model, forward: Forward) -> Phase:
        variables = resnet_model.named_variables(trained)
        moving = {name: self._params.bn_momentum for name, variable in variables.items() if not variable.trainable}
        return Phase(first_step, forward, [name for name in variables if name not in moving], moving)

    def _phases(self) -> list[Phase]:
        params, model = self._params, self.network.model
        thaw = math.inf if params.unfreeze_epoch is None else params.unfreeze_epoch * params.steps_per_epoch
        thaw = 0 if params.freeze == "none" else max(thaw - self._offset, 0)
        phases = []
        if thaw > 0:
            top = self._halves[1]
            phases.append(self._phase(0, top, lambda features: top(self.frozen_output(features), training=True)))
        if thaw < math.inf:
            first_step = math.ceil(thaw - 1e-9)
            phases.append(self._phase(first_step, model, lambda batch: model(self.normalized(batch), training=True)))
        return phases

    def model_fn(self, params: Params) -> EstimatorSpec:
        variables = resnet_model.named_variables(self.network.model)
        rule = optimizers.AdamW if params.optimizer == "adamw" else optimizers.Nesterov
        peak = params.base_learning_rate * params.train_batch_size / 256
        total_steps = params.train_steps + self._offset
        return EstimatorSpec(
            variables=variables,
            infer=self.infer,
            phases=self._phases(),
            loss=cross_entropy(params.label_smoothing),
            train_metric=top_k_hits(1),
            eval_metrics={"top_1_accuracy": top_k_hits(1), "top_5_accuracy": top_k_hits(5), "loss": cross_entropy(0.0)},
            rule=rule(params.momentum, params.weight_decay),
            decayed={name for name in variables if name.rpartition("/")[2] not in BATCH_NORM_VARIABLES},
            learning_rate=Schedule(
                params.lr_schedule, peak, total_steps, params.steps_per_epoch, params.warmup_epochs, self._offset
            ),
        )
