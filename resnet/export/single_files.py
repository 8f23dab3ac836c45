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
from resnet.tasks.ood import OodDetector
from resnet.tasks.task import Task

_ONNX_OPSET = 17
_OUTPUTS = ("probabilities", "logits", "embeddings")


@contextlib.contextmanager
def _quietly() -> Iterator[None]:
    """The converters print their progress and their own deprecations."""
    with runtime.hidden_stderr(), warnings.catch_warnings(), contextlib.redirect_stdout(io.StringIO()):
        warnings.simplefilter("ignore")
        yield


def _with_outputs(source: ExportSource) -> Any:
    network = source.frozen

    def serving_default(pixels: tf.Tensor) -> dict[str, tf.Tensor]:
        logits, embeddings = network(pixels)
        return dict(
            zip(_OUTPUTS, (source.task.activation(logits), logits, embeddings), strict=True)
        ) | source.ood_outputs(embeddings)

    return tf.function(serving_default, autograph=False)


def _spec(source: ExportSource) -> tf.TensorSpec:
    return tf.TensorSpec([None, *source.params.image_shape], tf.float32, name="pixels")


def litert(path: str, source: ExportSource, weights: str = "float32") -> None:
    root, crops = tf.Module(), source.crops
    root.function = _with_outputs(source)
    converter = tf.lite.TFLiteConverter.from_concrete_functions(
        [root.function.get_concrete_function(_spec(source))], root
    )
    if weights != "float32":
        converter.optimizations = [tf.lite.Optimize.DEFAULT]
    if weights == "float16":
        converter.target_spec.supported_types = [tf.float16]
    if weights == "int8":
        converter.representative_dataset = lambda: ([crop[None].astype(np.float32)] for crop in crops)
    with _quietly(), open(path, "wb") as file:
        file.write(converter.convert())
    with zipfile.ZipFile(path, "a") as archive:  # How LiteRT's own tools attach files to a model.
        archive.writestr(zipfile.ZipInfo(exports.DESCRIPTION), source.description)


def onnx(path: str, source: ExportSource) -> None:
    function, spec = _with_outputs(source), _spec(source)
    with _quietly():
        import tf2onnx

        logging.getLogger("tf2onnx").setLevel(logging.ERROR)
        model, _ = tf2onnx.convert.from_function(function, [spec], opset=_ONNX_OPSET)
    for value in (*model.graph.input, *model.graph.output):
        value.type.tensor_type.shape.dim[0].dim_param = "batch"
    model.metadata_props.add(key=exports.DESCRIPTION, value=source.description)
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


def _with_probabilities(model: tf_keras.Model, task: Task) -> tf_keras.Model:
    stock, members = tf_keras.layers, ensemble.members_of(model.outputs[0])
    names = [f"probabilities{number + 1}" for number in range(len(members))] if members[1:] else ["probabilities"]
    layers = map(task.activation_layer, names)
    shares = [layer(logits) for layer, logits in zip(layers, members, strict=True)]
    output = stock.Average(name="probabilities")(shares) if shares[1:] else shares[0]
    return tf_keras.Model(model.input, output, name="classifier")


def _with_familiarity(model: tf_keras.Model, own: OodDetector) -> tf_keras.Model:
    """Adds the two outputs from stock layers, among which no comparison is: `known` is 0.0 or 1.0."""
    stock, count = tf_keras.layers, len(own.prototypes)
    x = stock.Rescaling(own.mask.tolist(), name="counted_features")(model.get_layer("embeddings").output)
    cosines = stock.Dense(count, use_bias=False, name="cosines")
    x = cosines(stock.UnitNormalization(name="unit_features")(x))
    cosines.set_weights([own.prototypes.T])
    scores = stock.GlobalMaxPooling1D(name="familiarity")(stock.Reshape((count, 1), name="each_cosine")(x))
    above = stock.Rescaling(1.0, -own.threshold, name="above_threshold")(scores)
    steps = stock.Rescaling(1e30, 1.0, name="step")(above)
    return tf_keras.Model(model.input, [model.output, scores, stock.ReLU(1.0, name="known")(steps)], name=model.name)


def require_stock_layers(source: ExportSource) -> None:
    """By the rule that opening the file applies."""
    try:
        foreign = runners.foreign_layers(json.loads(_with_probabilities(source.model, source.task).to_json()))
    except (NotImplementedError, TypeError):
        foreign = ["a layer that cannot describe itself"]
    if foreign:
        raise UserError(
            f"A Keras file of this network would not open without code for {short_list(foreign)}. "
            "Leave keras out of --export_formats."
        )


def keras(whole: str, source: ExportSource) -> None:
    folder, description = os.path.dirname(whole), source.description
    model = _with_probabilities(source.model, source.task)
    model = _with_familiarity(model, own) if (own := source.ood_detector) else model
    weights = os.path.join(folder, "weights.h5")
    with _quietly():
        model.save(whole, include_optimizer=False)
        model.save_weights(weights)
    with h5py.File(whole, "a") as file:
        architecture = json.dumps(_portable(json.loads(file.attrs["model_config"])))
        file.attrs["model_config"], file.attrs[exports.DESCRIPTION] = architecture, description
    with h5py.File(weights, "a") as file:
        file.attrs[exports.DESCRIPTION] = description
    with open(os.path.join(folder, "architecture.json"), "w") as file:
        # Keras 3 finds a model's class by these two names, and tf-keras accepts them.
        json.dump(json.loads(architecture) | {"module": "keras", "class_name": "Model"}, file)
