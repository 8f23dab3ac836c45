"""The network, the training step and the schedule against tensorflow/tpu's own figures."""

import dataclasses
import math

import numpy as np
import pytest
import tensorflow as tf

from resnet.catalog.architecture import Architecture
from resnet.common.base import runtime
from resnet.common.estimator.training import LoopHook
from resnet.pipeline.features import IMAGES, POSITION
from resnet.settings.params import SCHEMA, Params
from resnet.training.model_fn import Classifier
from resnet.weights import sources, tf1
from tests import reference_data
from tests.helpers import estimator_of
from tests.reference_data import TPU


def estimator_with_reference_weights(params, network="resnet18", **config):
    estimator = estimator_of(Classifier(params).model_fn, params.train_batch_size, **config)
    arrays = reference_data.tf1_arrays(network)
    names = tf1.variable_names(params.architecture)
    estimator.load_weights({ours: arrays[theirs] for ours, theirs in names.items()})
    return estimator


def small(**values):
    return Params(**{"num_label_classes": 10, "image_size": 64, "precision": "float32", **values})


def logits_error(estimator, network):
    expected = np.array(TPU["networks"][network]["logits"])
    logits = estimator.predict({IMAGES: reference_data.IMAGES[:2]})
    assert logits.dtype == np.float32
    return np.abs(logits - expected).max() / np.abs(expected).max()


class Losses(LoopHook):
    def __init__(self):
        self.values = []

    def after_loop(self, training, loop):
        self.values.append(loop.sums.loss)


@pytest.mark.parametrize("depth", [int(depth) for depth in TPU["trainable_parameters_1000_classes"]])
def test_parameter_counts(depth):
    shapes = Architecture(depth).variable_shapes(1000)
    count = sum(math.prod(shape) for name, shape in shapes.items() if "moving" not in name)
    assert count == TPU["trainable_parameters_1000_classes"][str(depth)]


def test_a_built_network_has_the_described_variables_and_its_blocks_start_as_shortcuts():
    params = small(resnet_depth=101, width_multiplier=0.25, se_ratio=0.25, use_resnetd_stem=True, num_label_classes=7)
    architecture, variables = params.architecture, Classifier(params).model_fn().variables
    assert {name: tuple(variable.shape) for name, variable in variables.items()} == architecture.variable_shapes(7)
    zero = {name for name, variable in variables.items() if name.endswith("gamma") and not variable.numpy().any()}
    assert zero == {f"{block.name}_bn3/gamma" for block in architecture.blocks()}


@pytest.mark.parametrize("network", TPU["networks"])
def test_logits_from_a_tf1_checkpoint(network, tmp_path):
    reference_data.write_tf1_checkpoint(tmp_path, reference_data.tf1_arrays(network))
    weights = sources.load(str(tmp_path))
    assert weights.architecture == Architecture(**TPU["networks"][network]["params"])
    params = small(**dataclasses.asdict(weights.architecture))
    estimator = estimator_of(Classifier(params).model_fn)
    estimator.load_weights(weights.arrays)
    assert logits_error(estimator, network) < 1e-4


@pytest.mark.parametrize(
    ("values", "tolerance"),
    [({"data_format": "channels_first"}, 1e-4), ({"precision": "bfloat16"}, 5e-2), ({"precision": "float16"}, 1e-2)],
)
@pytest.mark.usefixtures("with_grappler")
def test_logits_in_other_layouts_and_precisions(values, tolerance):
    if "data_format" in values and not runtime.uses_onednn():
        pytest.skip("channels_first needs oneDNN on a CPU")
    estimator = estimator_with_reference_weights(small(resnet_depth=18, **values))
    assert {variable.dtype for variable in estimator.spec.variables.values()} == {tf.float32}
    assert logits_error(estimator, "resnet18") < tolerance


def test_a_tf1_checkpoint_with_every_average_gives_the_averages(tmp_path):
    arrays = reference_data.tf1_arrays("resnet18")
    averages = {f"{name}/ExponentialMovingAverage": array + 9 for name, array in arrays.items()}
    weights = sources.load(reference_data.write_tf1_checkpoint(tmp_path, arrays | averages))
    np.testing.assert_array_equal(weights.arrays["stem_conv/kernel"], arrays["conv2d/kernel"] + 9)


@pytest.mark.usefixtures("with_grappler")
def test_four_training_steps():
    expected, losses = TPU["training"], Losses()
    params = small(**expected["params"])
    estimator = estimator_with_reference_weights(params, iterations_per_loop=1)
    batch = tf.data.Dataset.from_tensors(({IMAGES: reference_data.IMAGES, POSITION: 0}, tf.range(8))).repeat()
    estimator.train(lambda context: batch, 4, [losses])
    np.testing.assert_allclose(losses.values, expected["loss_at_steps_0_to_3"], rtol=1e-4)
    ours = {theirs: ours for ours, theirs in tf1.variable_names(params.architecture).items()}
    for name, values in expected["after_4_steps"].items():
        np.testing.assert_allclose(estimator.spec.variables[ours[name]].numpy().ravel()[:10], values, atol=1e-4)


def test_the_default_schedule():
    params = small(resnet_depth=18, **TPU["learning_rate"]["params"])
    schedule = Classifier(params).model_fn().learning_rate
    for step, rate in TPU["learning_rate"]["at_step"].items():
        assert float(schedule(int(step))) == pytest.approx(rate, rel=1e-5)


def test_every_default_and_recipe_of_tensorflow_tpu_is_a_setting():
    defaults = SCHEMA.parse(TPU["defaults"])
    assert {name: getattr(Params(), name) or None for name in defaults} == {n: v or None for n, v in defaults.items()}
    assert [SCHEMA.parse(recipe) for recipe in TPU["recipes"].values()] == list(TPU["recipes"].values())
