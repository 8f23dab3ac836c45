"""Whole commands under JAX, against the same commands under TensorFlow."""

import dataclasses
import json
import os
import shutil
import signal
import sys

import numpy as np
import pytest
import tensorflow as tf
import tf_keras

from resnet import resnet_main
from resnet.catalog import backbones
from resnet.common.base.errors import UserError
from resnet.common.storage.checkpoints import CheckpointFolder
from tests import helpers, small_network
from tests.common.engines.test_distribution import SYNCED, assert_matches, losses, workers
from tests.common.hooks.test_interruptions import assert_same_run
from tests.common.hooks.test_profiler import events, traces
from tests.helpers import SMALL, read_json, weights
from tests.processes import finish, free_ports, last_logged_step, started, trainer, wait_for

PLAIN = SYNCED | {"save_checkpoints_steps": 3}
PROFILED = {"profile_every_n_steps": 2, "tpu_profile_duration": 1}


@pytest.fixture(scope="module")
def reference(photos, built_once):
    return built_once("reference", lambda folder: helpers.run(data_dir=photos, model_dir=folder, **PLAIN))


def halfway(folder, target):
    return shutil.copytree(folder, target, ignore=shutil.ignore_patterns("*ckpt-6.*", "eval_results.json"))


def test_four_devices_match_tensorflow_which_can_finish_their_run(reference, photos, tmp_path, capsys):
    folder = tmp_path / "jax"
    helpers.run(data_dir=photos, model_dir=folder, engine="jax", logical_devices=4, **PLAIN, **PROFILED)
    assert "Device:    4 CPU replicas, float32\nEngine:    JAX, as --engine says\n" in capsys.readouterr().out
    assert_matches(folder, reference)
    verdict = read_json(folder / "verdict.json")
    assert (verdict["flops_utilization"] > 0, "convolution" in events(traces(folder)[-1])) == (True, True)
    helpers.run(model_dir=halfway(folder, tmp_path / "then_tensorflow"))
    assert "TensorFlow, the default on a CPU" in capsys.readouterr().out
    assert_matches(tmp_path / "then_tensorflow", reference)


def test_one_device_matches_and_finishes_tensorflows_run(reference, photos, tmp_path):
    helpers.run(data_dir=photos, model_dir=tmp_path / "jax", engine="jax", **PLAIN)
    assert_matches(tmp_path / "jax", reference)
    helpers.run(model_dir=halfway(reference, tmp_path / "resumed"), engine="jax")
    assert_matches(tmp_path / "resumed", reference)


def test_predictions_and_embeddings_equal_tensorflows(small_dir, photos):
    found = []
    for values in ({}, {"engine": "jax", "logical_devices": 4}):
        helpers.run(
            model_dir=small_dir, mode="predict", predict_input=photos / "val", predict_embeddings=True, **values
        )
        rows = helpers.read_csv(small_dir / "predictions.csv")
        found.append(([(row["file"], row["class_name"]) for row in rows], np.load(small_dir / "embeddings.npy")))
    assert (found[0][0], len(found[1][0])) == (found[1][0], 37)
    np.testing.assert_allclose(found[0][1], found[1][1], atol=1e-4)


def separable_network(images):
    x = tf_keras.layers.SeparableConv2D(8, 3, 2, name="separable")(images)
    x = tf_keras.layers.ReLU()(tf_keras.layers.BatchNormalization()(x))
    return tf_keras.layers.Dropout(0.1)(x)


@pytest.fixture
def separable(photos, monkeypatch):
    """The small network's place goes to one with other kinds of layer, and with a dropout of Keras's own."""
    monkeypatch.setattr(backbones, "REGISTERED", {})
    backbones.register_backbone(small_network.NAME, separable_network, image_size=16)
    return {"backbone": small_network.NAME, "data_dir": photos}


def test_every_method_matches_with_accumulation_and_growing_images(separable, tmp_path):
    """Two replicas see the parts that one replica accumulates, so batch norm and the noise are the same."""
    values = (
        helpers.GENERAL_METHODS | separable | {"train_steps": 4, "train_image_sizes": "12,16", "train_batch_size": 32}
    )
    values |= {"log_step_count_steps": 1, "bn_refresh_batches": 0, "mode": "train"}
    helpers.run(model_dir=tmp_path / "one", grad_accum_steps=4, **values)
    helpers.run(model_dir=tmp_path / "two", grad_accum_steps=2, logical_devices=2, engine="jax", **values)
    np.testing.assert_allclose(losses(tmp_path / "two"), losses(tmp_path / "one"), atol=1e-4, rtol=0)
    ours, theirs = weights(tmp_path / "two"), weights(tmp_path / "one")
    assert ours.keys() == theirs.keys()
    np.testing.assert_allclose(ours["average/logits/kernel"], theirs["average/logits/kernel"], atol=1e-4)


def test_a_frozen_backbone_thaws_under_a_users_model_fn(small_trained, photos, tmp_path):
    def model_fn(spec):
        def top_2(labels, logits):
            return tf.reduce_sum(tf.cast(tf.math.top_k(logits, 2).indices == labels[:, None], tf.float32), 1)

        def doubled(labels, logits):
            return spec.loss(labels, logits) * factor * tf.reduce_mean(large)

        factor, large = tf.Variable(2.0), tf.ones([999])
        rate = lambda step: 0.01 / tf.cast(step + 1, tf.float32)  # noqa: E731
        return dataclasses.replace(spec, loss=doubled, train_metric=top_2, learning_rate=rate)

    values = {"data_dir": photos, "resnet_checkpoint": small_trained, "freeze": "backbone", "unfreeze_epoch": 0.6}
    values |= {"train_steps": 4, "train_batch_size": 16, "log_step_count_steps": 1, "steps_per_eval": 2}
    values |= {"optimizer": "momentum", "bn_refresh_batches": 0}
    for engine in ("tensorflow", "jax"):
        resnet_main.run(helpers.flags(model_dir=tmp_path / engine, engine=engine, **values), model_fn=model_fn)
    assert_matches(tmp_path / "jax", tmp_path / "tensorflow")
    ours, theirs = (
        [row.get("train_accuracy") for row in helpers.log_rows(tmp_path / n)] for n in ("jax", "tensorflow")
    )
    assert ours == theirs
    assert "early_conv/kernel" in helpers.changed(weights(small_trained), weights(tmp_path / "jax"))


def test_a_users_backbone_in_16_bits_is_pruned_quantised_and_exported(separable, tmp_path, capsys):
    values = separable | {"target_sparsity": 0.5, "quantization_aware": True, "precision": "float16"}
    values |= {"train_steps": 30, "train_batch_size": 8, "base_learning_rate": 2}
    helpers.run(model_dir=tmp_path, export_dir=tmp_path / "export", engine="jax", logical_devices=2, **values)
    assert "50.0% of the kernels' weights are zero" in capsys.readouterr().out
    assert read_json(tmp_path / "eval_results.json")["top_1_accuracy"] > 0.9
    assert 1 < weights(tmp_path)["optimizer/loss_scale"] <= 2**15
    assert (tmp_path / "export" / "1" / "saved_model.pb").exists()


def test_a_killed_run_ends_as_an_unbroken_one(photos, tmp_path):
    values = SMALL | {"data_dir": photos, "engine": "jax", "logical_devices": 2, "precision": "bfloat16"}
    values |= {"train_steps": 200, "log_step_count_steps": 10, "mode": "train"}
    values |= {"dropout_rate": 0.2, "moving_average_decay": 0.9}
    helpers.run(model_dir=tmp_path / "alone", **values)
    with trainer(model_dir=tmp_path / "killed", save_checkpoints_steps=30, **values) as process:
        wait_for(lambda: last_logged_step(tmp_path / "killed") >= 40, process)
    assert 0 < CheckpointFolder(str(tmp_path / "killed")).load_newest().step < 200
    helpers.run(model_dir=tmp_path / "killed", **values)
    assert_same_run(tmp_path / "killed", tmp_path / "alone")


def test_two_processes_of_the_oldest_jax_match_and_only_the_chief_writes(reference, photos, tmp_path):
    """RESNET_TEST_OLDEST_PYTHON has the oldest JAX and TensorFlow that are allowed. The next test has the newest."""
    python = os.environ.get("RESNET_TEST_OLDEST_PYTHON", sys.executable)
    addresses = {"worker": [f"127.0.0.1:{port}" for port in free_ports(2)]}
    configs = [json.dumps({"cluster": addresses, "task": {"type": "worker", "index": index}}) for index in (0, 1)]
    flags = helpers.flags(data_dir=photos, model_dir=tmp_path, engine="jax", logical_devices=2, **PLAIN, **PROFILED)
    with (
        started("-m", "tests.small_network", *flags, python=python, TF_CONFIG=configs[0]) as chief,
        started("-m", "tests.small_network", *flags, python=python, TF_CONFIG=configs[1]) as other,
    ):
        outputs = [finish(process) for process in (chief, other)]
    assert [("4 CPU replicas" in one, "Wrote a profiler trace" in one) for one in outputs] == [
        (True, True),
        (True, False),
    ]
    assert_matches(tmp_path, reference)


def test_two_processes_match_stop_together_and_notice_a_killed_one(reference, photos, tmp_path):
    values = PLAIN | {"data_dir": photos, "model_dir": tmp_path, "engine": "jax"}
    with workers(**values) as processes:
        assert all("2 CPU replicas" in finish(process) for process in processes)
    assert_matches(tmp_path, reference)
    values |= {"train_steps": 10**6, "mode": "train", "bn_refresh_batches": 0}
    with workers(**values) as (chief, other):
        wait_for(lambda: last_logged_step(tmp_path) > 6, chief)
        other.send_signal(signal.SIGTERM)
        assert all("with nothing lost" in finish(process, 143) for process in (chief, other))
    stopped = last_logged_step(tmp_path)
    with workers(**values) as (chief, other):
        wait_for(lambda: last_logged_step(tmp_path) > stopped, chief)
        other.kill()
        assert "Lost another worker" in finish(chief, 1)


@pytest.mark.parametrize(
    ("loss", "message"),
    [
        (
            lambda x: x + tf.ensure_shape(tf.numpy_function(np.sin, [x], x.dtype), x.shape),
            "op PyFunc, which cannot run",
        ),
        (lambda x: tf.boolean_mask(x, x > 1), "a shape that depends on its values"),
    ],
)
def test_what_jax_cannot_run_is_refused_by_name(loss, message, small_trained, photos, tmp_path):
    def model_fn(spec):
        return dataclasses.replace(spec, loss=lambda labels, logits: loss(spec.loss(labels, logits)))

    values = {
        "data_dir": photos,
        "resnet_checkpoint": small_trained,
        "freeze": "backbone",
        "augment_while_frozen": True,
    }
    with pytest.raises(UserError, match=f"{message}.*--engine=tensorflow"):
        resnet_main.run(helpers.flags(model_dir=tmp_path, engine="jax", **values), model_fn=model_fn)
    assert not CheckpointFolder(str(tmp_path)).steps()
