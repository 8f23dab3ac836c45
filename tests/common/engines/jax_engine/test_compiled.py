"""What the compilers are given."""

import re

import jax
import numpy as np
import pytest
import tensorflow as tf

from resnet.common.devices.facts import Devices
from resnet.common.engines.jax_engine import embedding, sharding
from resnet.models import noise
from resnet.settings import precedence
from resnet.settings.draft import DataFacts
from resnet.settings.params import Params
from resnet.training import lowering
from tests import helpers

pytestmark = pytest.mark.slow
_ONLY_SHARDING = re.compile(r"Sharding|SPMD\w+Shape|xla\.sdy\.\w+")


def sharded(program, devices):
    return sharding.Sharded(program, sharding.mesh_of(jax.devices()[:devices]))


def compiled(devices, **values):
    params = Params(**helpers.SMALL | {"image_size": 64, "train_batch_size": 64, "num_label_classes": 8} | values)
    step = sharded(lowering.Steps(params, devices).training(), devices)
    with embedding.wide_types():
        return step.function.lower(*step.abstract_arguments()).compile(), params


@pytest.mark.parametrize("synchronised", [False, True])
def test_each_of_four_devices_does_a_quarter_and_no_activation_travels(synchronised):
    (one, _), (four, params) = (compiled(devices, sync_batch_norm=synchronised) for devices in (1, 4))
    assert 0.9 / 4 < four.cost_analysis()["flops"] / one.cost_analysis()["flops"] <= 1.1 / 4
    text = four.as_text()
    assert not re.search(r"all-gather|all-to-all|collective-permute", text)
    results = " ".join(re.findall(r"= (.*?) all-reduce(?:-start)?\(", text))
    sent = sum(
        np.prod(list(map(int, filter(None, shape.split(","))))) for shape in re.findall(r"\[([\d,]*)\]", results)
    )
    assert sent == pytest.approx(lowering.Steps(params, 4).weight_bytes / 4, rel=0.1)


@pytest.mark.parametrize(
    ("recipe", "values"),
    [
        ("imagenet", {"resnet_depth": 14}),  # ResNet-50 with one block to a stage.
        ("resnet_rs/resnetrs50_i160", {"resnet_depth": 14}),
        ("", {"backbone": "MobileNet", "sync_batch_norm": True}),
    ],
)
def test_the_sharded_steps_lower_for_tpus_and_gpus(recipe, values):
    given = precedence.given_values([precedence.recipe_path(recipe)] if recipe else [], [], values)
    data = DataFacts({"train": 1281167, "validation": 50000}, num_classes=1000)
    params = helpers.resolved(given, Devices("TPU", 4, 2**37, "bfloat16", engine="jax"), data=data).params
    steps = lowering.Steps(params, 4)
    for program, sums in ((steps.training(), True), (steps.evaluation(), False)):
        step = sharded(program, 4)
        with embedding.wide_types():
            exported = jax.export.export(step.function, platforms=["tpu", "cuda"])(*step.abstract_arguments())
        text = exported.mlir_module()
        assert (exported.platforms, exported.nr_devices) == (("tpu", "cuda"), 4)
        assert ("xbf16>" in text, "use_global_device_ids" in text) == (True, sums)
        assert not re.search(
            r"tensor<[\dx]*\?|xf64>|= \"?mhlo\.|stablehlo\.(send|recv|infeed|outfeed|all_gather)", text
        )
        assert all(map(_ONLY_SHARDING.fullmatch, re.findall(r"custom_call @([\w.]+)", text)))


def test_dropblock_and_stochastic_depth_draw_under_xla_as_they_do_in_tensorflow():
    layers = noise.DropBlock(0.5, 3, "channels_last", 7), noise.Dropout(0.5, 7, (None, 1, 1, 1))

    def noisy(position):
        with noise.drawing_at(position, tf.constant(1.0)):
            return tf.stack([layer(tf.ones([8, 6, 6, 2]), training=True) for layer in layers])

    expected = noisy(position := tf.constant(2**33 + 5, tf.int64)).numpy()
    assert 0.2 < np.mean(expected == 0) < 0.8
    np.testing.assert_allclose(tf.function(noisy, jit_compile=True)(position), expected, rtol=1e-5)
