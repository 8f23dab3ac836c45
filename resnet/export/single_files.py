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

from resnet.common.base import runtime
from resnet.common.base.errors import UserError, short_list
from resnet.export.source import ExportSource
from resnet.inference import exports, runners
from resnet.models import ensemble
from resnet.models.folding import Int8
from resnet.tasks.ood import OodDetector
from resnet.tasks.task import Task

_ONNX_OPSET = 17


@contextlib.contextmanager
def _quietly() -> Iterator[None]:
    """The converters print their progress and their own deprecations."""
    with runtime.hidden_stderr(), warnings.catch_warnings(), contextlib.redirect_stdout(io.StringIO()):
        warnings.simplefilter("ignore")
        yield


def _serving_function(source: ExportSource) -> Any:
    """Returns the tf.function from centre crops to the named outputs of a LiteRT or ONNX file."""
    network = source.frozen

    def serving_default(pixels: tf.Tensor) -> dict[str, tf.Tensor]:
        logits, embeddings = network(pixels)
        outputs = {source.task.output_name: source.task.activation(logits), "logits": logits, "embeddings": embeddings}
        return outputs | source.ood_outputs(embeddings)

    return tf.function(serving_default, autograph=False)


def _input_spec(source: ExportSource) -> tf.TensorSpec:
    return tf.TensorSpec([None, *source.params.image_shape], tf.float32, name="pixels")


def litert(path: str, source: ExportSource, weights: str = "float32") -> None:
    """Writes a LiteRT file whose `weights` are float32, float16 or int8."""

    def calibration_batches() -> Iterator[list[np.ndarray]]:
        for crop in source.crops:
            yield [crop[None].astype(np.float32)]

    root = tf.Module()
    root.function = _serving_function(source)
    traced = root.function.get_concrete_function(_input_spec(source))
    converter = tf.lite.TFLiteConverter.from_concrete_functions([traced], root)
    if weights != "float32":
        converter.optimizations = [tf.lite.Optimize.DEFAULT]
    if weights == "float16":
        converter.target_spec.supported_types = [tf.float16]
    if source.rounding is Int8.FIXED_RANGES:
        converter.representative_dataset = calibration_batches
    with _quietly(), open(path, "wb") as file:
        file.write(converter.convert())
    _attach(path, source.description)


def _attach(path: str, description: str) -> None:
    with zipfile.ZipFile(path, "a") as archive:  # How LiteRT's own tools attach files to a model.
        archive.writestr(zipfile.ZipInfo(exports.DESCRIPTION), description)


def describe_litert(path: str, description: str) -> None:
    """Replaces the description of a file that `litert` wrote."""
    with zipfile.ZipFile(path) as archive:
        end_of_model = archive.getinfo(exports.DESCRIPTION).header_offset
    os.truncate(path, end_of_model)
    _attach(path, description)


def onnx(path: str, source: ExportSource) -> None:
    function = _serving_function(source)
    with _quietly():
        import tf2onnx

        logging.getLogger("tf2onnx").setLevel(logging.ERROR)
        model, _ = tf2onnx.convert.from_function(function, [_input_spec(source)], opset=_ONNX_OPSET)
    for value in (*model.graph.input, *model.graph.output):
        value.type.tensor_type.shape.dim[0].dim_param = "batch"
    model.metadata_props.add(key=exports.DESCRIPTION, value=source.description)
    with open(path, "wb") as file:
        file.write(model.SerializeToString())


def _portable(config: Any) -> Any:
    """Returns a config that Keras 3 reads too: without tf-keras's modules, and with batch norm's axis as a number."""
    if isinstance(config, list):
        return list(map(_portable, config))
    if not isinstance(config, dict):
        return config
    config = {key: _portable(value) for key, value in config.items() if key not in ("module", "build_config")}
    if config.get("class_name") == "BatchNormalization":
        [axis] = config["config"]["axis"]
        config["config"]["axis"] = axis
    return config


def _with_probabilities(model: tf_keras.Model, task: Task) -> tf_keras.Model:
    """Returns the model with one output, its activation. An ensemble's is the mean of its members'."""
    member_logits = ensemble.members_of(model.outputs[0])
    if len(member_logits) == 1:
        output = task.activation_layer(task.output_name)(member_logits[0])
    else:
        member_probabilities = [
            task.activation_layer(f"{task.output_name}{number}")(logits)
            for number, logits in enumerate(member_logits, 1)
        ]
        output = tf_keras.layers.Average(name=task.output_name)(member_probabilities)
    return tf_keras.Model(model.input, output, name="classifier")


def _with_ood_outputs(model: tf_keras.Model, detector: OodDetector) -> tf_keras.Model:
    """Returns the model with the outputs `familiarity` and `known` too, all from stock layers."""
    layers = tf_keras.layers
    num_prototypes = len(detector.prototypes)
    embeddings = model.get_layer("embeddings").output
    masked = layers.Rescaling(detector.mask.tolist(), name="counted_features")(embeddings)
    normalized = layers.UnitNormalization(name="unit_features")(masked)
    cosine_layer = layers.Dense(num_prototypes, use_bias=False, name="cosines")
    cosines = cosine_layer(normalized)
    cosine_layer.set_weights([detector.prototypes.T])
    cosines = layers.Reshape((num_prototypes, 1), name="each_cosine")(cosines)
    familiarity = layers.GlobalMaxPooling1D(name="familiarity")(cosines)

    # No stock layer compares, so `known` is a very steep ramp, clipped to 0.0 or 1.0.
    margin = layers.Rescaling(scale=1.0, offset=-detector.threshold, name="above_threshold")(familiarity)
    ramp = layers.Rescaling(scale=1e30, offset=1.0, name="step")(margin)
    known = layers.ReLU(max_value=1.0, name="known")(ramp)
    return tf_keras.Model(model.input, [model.output, familiarity, known], name=model.name)


def require_stock_layers(source: ExportSource) -> None:
    """Raises UserError if a Keras file of this network would be refused, by the rule that opening it applies."""
    try:
        model = _with_probabilities(source.model, source.task)
        foreign = runners.foreign_layers(json.loads(model.to_json()))
    except (NotImplementedError, TypeError):
        foreign = ["a layer that cannot describe itself"]
    if foreign:
        raise UserError(
            f"A Keras file of this network would not open without code for {short_list(foreign)}. "
            "Leave keras out of --export_formats."
        )


def keras(path: str, source: ExportSource) -> None:
    """Writes the whole model to `path`, and weights.h5 and architecture.json beside it."""
    model = _with_probabilities(source.model, source.task)
    if source.ood_detector:
        model = _with_ood_outputs(model, source.ood_detector)
    folder = os.path.dirname(path)
    weights_path = os.path.join(folder, "weights.h5")
    with _quietly():
        model.save(path, include_optimizer=False)
        model.save_weights(weights_path)
    with h5py.File(path, "a") as file:
        architecture = _portable(json.loads(file.attrs["model_config"]))
        file.attrs["model_config"] = json.dumps(architecture)
        file.attrs[exports.DESCRIPTION] = source.description
    with h5py.File(weights_path, "a") as file:
        file.attrs[exports.DESCRIPTION] = source.description
    with open(os.path.join(folder, "architecture.json"), "w") as file:
        # Keras 3 finds a model's class by these two names, and tf-keras accepts them.
        json.dump(architecture | {"module": "keras", "class_name": "Model"}, file)
