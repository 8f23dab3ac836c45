"""Writes the SavedModel: encoded images in, with the preprocessing inside."""

import functools
import io
import os
import tempfile
from typing import Any

import numpy as np
import tensorflow as tf
from PIL import Image
from tensorflow.core.protobuf import saved_model_pb2

from resnet.common.base import runtime
from resnet.common.storage import files
from resnet.export.source import ExportSource, Frozen
from resnet.inference import exports
from resnet.pipeline import preprocessing
from resnet.settings.params import Params

_WARMUP_FILE = "tf_serving_warmup_requests"


def _signatures(source: ExportSource, network: Frozen) -> dict[str, Any]:
    params = source.params
    encoded_spec = tf.TensorSpec([None], tf.string, name="input")

    def prepared(images: tf.Tensor, prepare: Any = preprocessing.for_serving) -> tf.Tensor:
        one = tf.TensorSpec(params.image_shape, tf.uint8)
        return tf.cast(tf.map_fn(lambda image: prepare(image, params), images, fn_output_signature=one), tf.float32)

    def answers(logits: tf.Tensor, embeddings: tf.Tensor) -> dict[str, tf.Tensor]:
        classes, shares = tf.argmax(logits, axis=1), source.task.activation(logits)
        names = tf.constant([name.encode(errors="backslashreplace") for name in params.class_names])
        usual = {"classes": classes, "probabilities": shares, "class_names": tf.gather(names, classes)}
        return usual | source.task.decisions(shares) | source.ood_outputs(embeddings)

    # Traced once for all the signatures that take encoded images.
    encoded = tf.function(lambda input: network(prepared(input)), [encoded_spec], autograph=False)

    def classify(input: tf.Tensor) -> dict[str, tf.Tensor]:
        return answers(*encoded(input))

    def classify_pixels(pixels: tf.Tensor) -> dict[str, tf.Tensor]:
        return answers(*network(prepared(pixels, preprocessing.fitted)))

    def embed(input: tf.Tensor) -> dict[str, tf.Tensor]:
        return {"embeddings": encoded(input)[1]}

    def classify_and_embed(input: tf.Tensor) -> dict[str, tf.Tensor]:
        logits, embeddings = encoded(input)
        return answers(logits, embeddings) | {"embeddings": embeddings}

    def traced(function: Any, spec: tf.TensorSpec) -> Any:
        return tf.function(function, autograph=False).get_concrete_function(spec)

    default = traced(classify, encoded_spec)
    return {
        "serving_default": default,
        "classify": default,
        "classify_pixels": traced(classify_pixels, tf.TensorSpec([None, None, None, 3], tf.uint8, name="pixels")),
        "embed": traced(embed, encoded_spec),
        "classify_and_embed": traced(classify_and_embed, encoded_spec),
    }


def _save(folder: str, source: ExportSource, network: Frozen) -> None:
    options = tf.saved_model.SaveOptions(experimental_io_device=runtime.local_cpu())
    tf.saved_model.save(tf.Module(), folder, signatures=_signatures(source, network), options=options)


def _on_tpu(network: Frozen, shape: tuple[int, ...]) -> Frozen:
    """Images are decoded on the host; the server gives each call a core, and compiles once for each batch size."""

    def replicated(crops: tf.Tensor) -> list[tf.Tensor]:
        return list(tf.compat.v1.tpu.rewrite(network, [crops]))

    spec = tf.TensorSpec([None, *shape], tf.float32)
    function = tf.function(replicated, autograph=False).get_concrete_function(spec)

    def call(crops: tf.Tensor) -> list[tf.Tensor]:
        shapes, core = function.output_shapes, tf.raw_ops.TPUOrdinalSelector()
        outputs = tf.raw_ops.TPUPartitionedCall(args=[crops], device_ordinal=core, Tout=[tf.float32] * 2, f=function)
        return [tf.ensure_shape(output, shape) for output, shape in zip(outputs, shapes, strict=True)]

    return call


def _add_tpu_graph(folder: str, source: ExportSource, network: Frozen) -> None:
    def read(parent: str) -> Any:
        with open(os.path.join(parent, "saved_model.pb"), "rb") as file:
            return saved_model_pb2.SavedModel.FromString(file.read())

    with tempfile.TemporaryDirectory() as other:
        _save(other, source, _on_tpu(network, source.params.image_shape))
        whole, [graph] = read(folder), read(other).meta_graphs
    graph.meta_info_def.tags.append("tpu")
    whole.meta_graphs.append(graph)
    with open(os.path.join(folder, "saved_model.pb"), "wb") as file:
        file.write(whole.SerializeToString())
    os.remove(os.path.join(folder, "fingerprint.pb"))  # It was of the first graph alone.


def _field(number: int, content: bytes) -> bytes:
    """A protocol buffer's field of bytes, text or a message."""
    size, length = len(content), bytearray()
    while size > 127:
        size, low = divmod(size, 128)
        length.append(low | 128)
    return bytes([number << 3 | 2, *length, size]) + content


def _write_warmup(path: str, params: Params) -> None:
    """PredictionLogs, encoded here: the package with their classes would install a TensorFlow of its own choice."""
    picture = io.BytesIO()
    Image.fromarray(np.random.default_rng(0).integers(0, 256, params.image_shape, np.uint8)).save(picture, "JPEG")
    model_spec = _field(1, params.model_name.encode()) + _field(3, b"serving_default")
    with tf.io.TFRecordWriter(path) as writer:
        for batch in params.inference_batch_sizes:
            images = tf.make_tensor_proto([picture.getvalue()] * batch).SerializeToString()
            request = _field(1, model_spec) + _field(2, _field(1, b"input") + _field(2, images))
            writer.write(functools.reduce(lambda inner, number: _field(number, inner), (1, 6), request))


def write(path: str, source: ExportSource) -> None:
    folder, params, network = os.path.dirname(path), source.params, source.frozen
    _save(folder, source, network)
    os.makedirs(os.path.join(folder, "assets.extra"), exist_ok=True)
    files.write_text(os.path.join(folder, "assets.extra", exports.DESCRIPTION), source.description)
    if params.export_to_tpu:
        _add_tpu_graph(folder, source, network)
    if params.add_warmup_requests:
        _write_warmup(os.path.join(folder, "assets.extra", _WARMUP_FILE), params)
