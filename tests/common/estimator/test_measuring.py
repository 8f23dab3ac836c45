"""What the loop measures of itself."""

import time

import pytest
import tensorflow as tf

from resnet.common.base.stopwatch import Stopwatch
from resnet.common.devices import flops
from resnet.common.estimator.specs import EstimatorSpec, RunConfig, TrainingPass
from resnet.common.estimator.step import Step
from resnet.common.hooks.periodic import SpeedHook
from resnet.common.optim.rules import Nesterov
from resnet.pipeline.features import IMAGES, POSITION
from resnet.settings.params import Params
from resnet.training.model_fn import Classifier
from tests import helpers


def sleeping(tensor, seconds, slept):
    """Sleeps inside the graph, and notes for how long: a busy machine oversleeps."""

    def sleep(value):
        started = time.perf_counter()
        time.sleep(seconds)
        slept.append(time.perf_counter() - started)
        return value

    return tf.ensure_shape(tf.numpy_function(sleep, [tensor], tensor.dtype), tensor.shape)


@pytest.mark.parametrize(("delay", "prefetch", "parts"), [(0.06, False, 1), (0.01, False, 2), (0.01, True, 1)])
@pytest.mark.usefixtures("with_grappler")
def test_the_input_wait_equals_a_known_delay_inside_a_loop_of_many_steps(delay, prefetch, parts):
    waits, works, weight = [], [], tf.Variable([1.0])
    phase = TrainingPass(0, lambda features: weight * sleeping(features["x"], 0.04, works), ["weight"])
    per_example = lambda labels, outputs: outputs  # noqa: E731
    spec = EstimatorSpec(
        {"weight": weight}, None, [phase], per_example, per_example, {}, Nesterov(0, 0), (), lambda _: tf.constant(0.0)
    )

    def input_fn(context):
        options = tf.data.Options()
        options.experimental_optimization.apply_default_optimizations = False
        options.experimental_optimization.inject_prefetch = options.autotune.enabled = False
        batches = tf.data.Dataset.from_tensors([1.0]).repeat().map(lambda x: ({"x": sleeping(x, delay, waits)}, x))
        return (batches.prefetch(2) if prefetch else batches).with_options(options)

    hook = SpeedHook(Stopwatch())
    helpers.estimator_of(lambda: spec, parts, accumulation_steps=parts).train(input_fn, 16 // parts, [hook])
    expected = 0 if prefetch else sum(waits[parts:]) / sum(waits[parts:] + works[parts:])
    assert hook.speed.input_seconds / hook.speed.seconds == pytest.approx(expected, abs=0.1)
    assert hook.speed.images == 16 - parts


def test_resnet_50s_work_is_the_published_figure():
    params = Params(precision="float32", train_batch_size=2, resnet_variant="torchvision")
    spec = Classifier(params).model_fn()
    features = {IMAGES: tf.zeros([2, 224, 224, 3], tf.uint8), POSITION: tf.constant(0, tf.int64)}
    outputs = tf.function(spec.infer, autograph=False).get_concrete_function(features).outputs
    assert flops.needed_for(outputs, "") / 2 == pytest.approx(
        2 * 4.089e9, rel=1e-3
    )  # torchvision counts multiply-adds.
    step = Step(spec, 0, RunConfig(2, 2))
    tf.function(step.whole, autograph=False).get_concrete_function(features, tf.zeros([2], tf.int32), tf.constant(0.1))
    stem = 112 * 112 * 64 * 7 * 7 * 3  # It has no gradient for its input.
    assert step.flops / 2 == pytest.approx(2 * (3 * 4.089e9 - stem), rel=1e-3)
