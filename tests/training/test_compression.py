import shutil

import numpy as np
import pytest
import tensorflow as tf
import tf_keras

from resnet import api
from resnet.catalog import backbones
from resnet.common.base.errors import UserError
from resnet.models import noise, quantization
from resnet.predictor import Predictor
from tests import helpers


def kernels(arrays):
    return {
        name: array for name, array in arrays.items() if name.endswith("/kernel") and not name.startswith("optimizer")
    }


def compress(photos, trained, folder, **values):
    helpers.run(
        data_dir=photos, model_dir=folder, resnet_checkpoint=trained, train_batch_size=8, bn_refresh_batches=2, **values
    )
    return helpers.weights(folder)


def resumed_from(folder, step, tmp_path):
    other = shutil.copytree(folder, tmp_path / "resumed")
    for path in other.glob("model.ckpt-*"):
        if f"-{step}." not in path.name:
            path.unlink()
    helpers.run(model_dir=other)
    return helpers.weights(other)


def test_twenty_steps_to_half_sparsity_resume_exactly_and_leave_no_wrapper(photos, small_trained, tmp_path):
    values = {
        "target_sparsity": 0.5,
        "train_steps": 20,
        "pruning_frequency": 2,
        "steps_per_eval": 7,
        "quantization_aware": True,
    }
    folder, export = tmp_path / "run", tmp_path / "export"
    arrays = compress(photos, small_trained, folder, export_dir=export, export_formats="keras,litert_int8", **values)
    for kernel in kernels(helpers.weights(folder, 7)).values():  # The cubic schedule, at step 6 of 12.
        assert np.mean(kernel == 0) == pytest.approx(0.5 * (1 - 0.5**3), abs=0.003)
    model = tf_keras.models.load_model(export / "1" / "model.h5")
    assert [np.mean(layer.kernel == 0) for layer in model.layers if hasattr(layer, "kernel")] == [0.5] * 3
    assert helpers.read_json(folder / "best_checkpoint.json")["step"] >= 12
    assert helpers.read_json(folder / "eval_results.json")["top_1_accuracy"] > 0.8
    assert Predictor(export, "litert_int8").predict(photos / "test/red/0.jpg").class_name == "red"
    assert not helpers.changed(arrays, resumed_from(folder, 7, tmp_path))


def centred_logits(predictions):
    logits = np.log([prediction.probabilities for prediction in predictions])
    return logits - logits.mean(1, keepdims=True)


@pytest.mark.usefixtures("without_report_batch")
def test_predict_and_the_int8_export_agree_after_quantisation_aware_training(photos, trained, tmp_path):
    values = {"quantization_aware": True, "mode": "train", "train_steps": 60, "moving_average_decay": 0.9}
    values |= {"export_dir": tmp_path / "export", "export_formats": "litert_int8", "export_moving_average": True}
    compress(photos, trained, tmp_path, **values)
    images = sorted((photos / "train").glob("*/*.jpg"))
    predicted = centred_logits(api.Estimator(tmp_path).predict(images))
    exported = centred_logits(Predictor(tmp_path / "export", "litert_int8").predict_many(images))
    np.testing.assert_allclose(predicted, exported, atol=0.05 * np.abs(exported).max())


def test_two_of_four_and_then_clusters_that_keep_its_zeros(photos, small_trained, tmp_path):
    sparse = kernels(
        compress(photos, small_trained, tmp_path / "sparse", prune_2_of_4=True, train_steps=3, mode="train")
    )
    assert np.all(sparse.pop("early_conv/kernel") != 0)
    for kernel in sparse.values():
        assert np.all((kernel == 0).reshape(-1, 4, kernel.shape[-1]).sum(1) == 2)
    values = {"weight_clusters": 8, "train_steps": 6, "save_checkpoints_steps": 3, "export_formats": "keras"}
    arrays = compress(photos, tmp_path / "sparse", tmp_path / "run", export_dir=tmp_path / "export", **values)
    assert all(np.array_equal(arrays[name] == 0, kernel == 0) for name, kernel in sparse.items())
    assert helpers.changed(helpers.weights(tmp_path / "run", 3), arrays) >= kernels(arrays).keys()
    model = tf_keras.models.load_model(tmp_path / "export/1/model.h5")
    assert all(4 < len(np.unique(layer.kernel)) <= 8 for layer in model.layers if hasattr(layer, "kernel"))
    assert not helpers.changed(arrays, resumed_from(tmp_path / "run", 3, tmp_path))


def test_a_nested_backbone_is_pruned_and_quantised(photos, tmp_path, monkeypatch):
    def nested(images):
        stock = tf_keras.layers
        inner = [stock.Conv2D(8, 3, 2), stock.BatchNormalization(), stock.ReLU(), stock.DepthwiseConv2D(3, 2)]
        return stock.Conv2D(8, 1, activation="relu", name="last")(tf_keras.Sequential(inner, name="inner")(images))

    monkeypatch.setattr(backbones, "REGISTERED", {})
    api.register_backbone("nested", nested, image_size=16)
    values = {
        "target_sparsity": 0.5,
        "quantization_aware": True,
        "train_steps": 40,
        "optimizer": "adamw",
        "steps_per_eval": 40,
    }
    values |= {"base_learning_rate": 0.5, "export_dir": tmp_path / "export", "export_formats": "litert_int8,keras"}
    helpers.run(backbone="nested", data_dir=photos, model_dir=tmp_path, train_batch_size=8, **values)
    arrays = helpers.weights(tmp_path)
    assert np.mean(arrays["inner/conv2d/kernel"] == 0) == 0.5
    ranges = {name.rpartition("/")[0] for name in arrays if quantization.is_range(name)}
    assert ranges == {"inner/re_lu", "inner/depthwise_conv2d", "last", "logits"}
    assert 0 == arrays["last/quantized_output_min"] < arrays["last/quantized_output_max"] != 6
    assert Predictor(tmp_path / "export", "litert_int8").predict(photos / "test/red/0.jpg").class_name == "red"


def aware_identity():
    model = tf_keras.Sequential([tf_keras.Input([1]), tf_keras.layers.Dense(1, kernel_initializer="ones")])
    quantization.make_aware(model)
    return model


def test_an_aware_network_computes_with_8_bit_values():
    model = aware_identity()
    inputs = np.linspace(-2, 3, 5000, dtype=np.float32)[:, None]
    with noise.drawing_at(tf.constant(0), tf.constant(0.0)):
        in_training = model(inputs).numpy()
    assert len(np.unique(in_training)) == 256
    np.testing.assert_allclose(model(inputs), in_training, atol=1e-6)
    kernel = np.random.default_rng(0).normal(size=(3, 3, 200, 2)).astype(np.float32) * np.float32([1, 100])
    steps = quantization._rounded_kernel(kernel, False) / np.abs(kernel).max((0, 1, 2)) * 127
    np.testing.assert_allclose(steps, np.round(steps), atol=1e-3)


def test_inference_does_not_clip_to_the_stored_range():
    inputs = np.linspace(-20, 20, 5000, dtype=np.float32)[:, None]
    step = 12 / 255  # Of the range that an untrained layer has.
    np.testing.assert_allclose(aware_identity()(inputs), inputs, atol=0.51 * step)


def test_an_output_of_all_zeros_stays_finite_under_xla():
    model = aware_identity()

    @tf.function(jit_compile=True)
    def training_pass(inputs):
        with tf.GradientTape() as tape, noise.drawing_at(tf.constant(0), tf.constant(0.0)):
            tape.watch(inputs)
            outputs = model(inputs)
        return outputs, tape.gradient(outputs, inputs)

    outputs, gradients = training_pass(tf.zeros([2, 1]))
    np.testing.assert_array_equal(outputs, 0)
    np.testing.assert_allclose(gradients, 1)
    np.testing.assert_allclose(tf.function(model, jit_compile=True)(tf.ones([2, 1])), 1)  # With the range [0, 0].


@pytest.mark.parametrize("compiler", [{"jit_compile": True}, {"engine": "jax"}], ids=["xla", "jax"])
def test_a_residual_branch_that_starts_at_zero_trains_when_compiled(compiler, photos, tmp_path, monkeypatch):
    def residual(images):
        stock = tf_keras.layers
        shortcut = stock.Conv2D(4, 3, 2)(images)
        branch = stock.BatchNormalization(gamma_initializer="zeros", name="branch")(stock.Conv2D(4, 1)(shortcut))
        return stock.Add()([shortcut, branch])

    monkeypatch.setattr(backbones, "REGISTERED", {})
    api.register_backbone("residual", residual, image_size=16)
    values = {"quantization_aware": True, "mode": "train", "train_steps": 3, "bn_refresh_batches": 0} | compiler
    helpers.run(backbone="residual", data_dir=photos, model_dir=tmp_path, train_batch_size=8, **values)
    assert np.all(helpers.weights(tmp_path)["branch/gamma"] != 0)


@pytest.mark.parametrize(
    ("values", "message"),
    [
        ({"target_sparsity": 0.5, "prune_2_of_4": True}, "has its own sparsity"),
        ({"target_sparsity": 0.5, "weight_clusters": 8}, "Prune first"),
        ({"target_sparsity": 0.5, "pruning_start": 0.7}, "below pruning_end"),
        ({"target_sparsity": 0.5, "early_stopping_patience": 2}, "short of target_sparsity"),
        ({"weight_clusters": 8, "moving_average_decay": 0.9}, "neither sparse nor clustered"),
        ({"quantization_aware": True, "freeze": "stage3"}, "none can be frozen"),
    ],
)
def test_impossible_combinations_are_refused(values, message, photos, tmp_path):
    with pytest.raises(UserError, match=message):
        helpers.train(photos, tmp_path, **values)
