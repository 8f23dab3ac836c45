"""Writes the exports that are single files: LiteRT, ONNX and Keras. Each takes centre crops."""

import contextlib
import io
import json
import logging
import os
import warnings
import zipfile
from collections.abc import Iterator
from typing import Any

import h5py
import numpy as np
import tensorflow as tf
import tf_keras

from resnet import export_runners, exports
from resnet.common import runtime
from resnet.common.errors import UserError, some
from resnet.export_saved_model import Frozen

_ONNX_OPSET = 17
_OUTPUTS = ("probabilities", "logits", "embeddings")


@contextlib.contextmanager
def _quietly() -> Iterator[None]:
    """The converters print their progress and their own deprecations."""
    with runtime.hidden_stderr(), warnings.catch_warnings(), contextlib.redirect_stdout(io.StringIO()):
        warnings.simplefilter("ignore")
        yield


def _with_outputs(network: Frozen) -> Any:
    def serving_default(pixels: tf.Tensor) -> dict[str, tf.Tensor]:
        logits, embeddings = network(pixels)
        return dict(zip(_OUTPUTS, (tf.nn.softmax(logits), logits, embeddings), strict=True))

    return tf.function(serving_default, autograph=False)


def _spec(size: int) -> tf.TensorSpec:
    return tf.TensorSpec([None, size, size, 3], tf.float32, name="pixels")


def litert(path: str, name: str, network: Frozen, crops: np.ndarray, description: str) -> None:
    """`crops` calibrate the ranges of int8."""
    root = tf.Module()
    root.function = _with_outputs(network)
    converter = tf.lite.TFLiteConverter.from_concrete_functions(
        [root.function.get_concrete_function(_spec(crops.shape[1]))], root
    )
    if name != "litert":
        converter.optimizations = [tf.lite.Optimize.DEFAULT]
    if name == "litert_float16":
        converter.target_spec.supported_types = [tf.float16]
    if name == "litert_int8":
        converter.representative_dataset = lambda: ([crop[None].astype(np.float32)] for crop in crops)
    with _quietly(), open(path, "wb") as file:
        file.write(converter.convert())
    with zipfile.ZipFile(path, "a") as archive:  # How LiteRT's own tools attach files to a model.
        archive.writestr(zipfile.ZipInfo(exports.DESCRIPTION), description)


def onnx(path: str, network: Frozen, size: int, description: str) -> None:
    with _quietly():
        import tf2onnx

        logging.getLogger("tf2onnx").setLevel(logging.ERROR)
        model, _ = tf2onnx.convert.from_function(_with_outputs(network), [_spec(size)], opset=_ONNX_OPSET)
    for value in (*model.graph.input, *model.graph.output):
        value.type.tensor_type.shape.dim[0].dim_param = "batch"
    model.metadata_props.add(key=exports.DESCRIPTION, value=description)
    with open(path, "wb") as file:
        file.write(model.SerializeToString())


def _portable(config: Any) -> Any:
    """Without the names of tf-keras's modules, and with batch norm's axis as a number, Keras 3 reads it too."""
    if isinstance(config, list):
        return list(map(_portable, config))
    if not isinstance(config, dict):
        return config
    config = {key: _portable(value) for key, value in config.items() if key not in ("module", "build_config")}
    if config.get("class_name") == "BatchNormalization":
        [config["config"]["axis"]] = config["config"]["axis"]
    return config


def require_stock_layers(model: tf_keras.Model) -> None:
    """By the rule that opening the file applies."""
    try:
        foreign = export_runners.foreign_layers(json.loads(model.to_json()))
    except (NotImplementedError, TypeError):
        foreign = ["a layer that cannot describe itself"]
    if foreign:
        raise UserError(
            f"A Keras file of this network would not open without code for {some(foreign)}. "
            "Leave keras out of --export_formats."
        )


def keras(folder: str, inference_model: tf_keras.Model, description: str) -> None:
    probabilities = tf_keras.layers.Softmax(name="probabilities")(inference_model.outputs[0])
    model = tf_keras.Model(inference_model.input, probabilities, name="classifier")
    whole, weights = (os.path.join(folder, name) for name in (exports.FILES["keras"], exports.KERAS_WEIGHTS))
    with _quietly():
        model.save(whole, include_optimizer=False)
        model.save_weights(weights)
    with h5py.File(whole, "a") as file:
        architecture = json.dumps(_portable(json.loads(file.attrs["model_config"])))
        file.attrs["model_config"], file.attrs[exports.DESCRIPTION] = architecture, description
    with h5py.File(weights, "a") as file:
        file.attrs[exports.DESCRIPTION] = description
    with open(os.path.join(folder, exports.KERAS_ARCHITECTURE), "w") as file:
        # Keras 3 finds a model's class by these two names, and tf-keras accepts them.
        json.dump(json.loads(architecture) | {"module": "keras", "class_name": "Model"}, file)
