"""--mode=export: the next numbered version, with every format asked for."""

import dataclasses
import functools
import json
import os
from collections.abc import Iterator
from typing import Any

import numpy as np
import tensorflow as tf
import tf_keras
from tensorflow.python.framework.convert_to_constants import convert_variables_to_constants_v2

from resnet import (
    backbones,
    data_order,
    export_checks,
    export_files,
    export_saved_model,
    exports,
    folding,
    resnet_preprocessing,
)
from resnet.common import checkpoints, console, files, runtime, versions
from resnet.common.checkpoints import Arrays
from resnet.common.errors import UserError
from resnet.common.estimator import Estimator
from resnet.common.specs import RunConfig, until_the_end
from resnet.export_saved_model import Frozen
from resnet.job import Job
from resnet.model_fn import IMAGES, Classifier, with_mirror_image
from resnet.resnet_params import Params

_CHECKED_IMAGES = 4
_SPLIT_RULE = ("validation_split", "test_split", "split_seed", "label_offset")


def _description(job: Job, step: int) -> str:
    params = job.params
    content = {
        "format_version": exports.FORMAT_VERSION,
        "global_step": step,
        "backbone": params.backbone,
        "architecture": dataclasses.asdict(params.architecture) if params.backbone == backbones.RESNET else {},
        "head": dataclasses.asdict(params.head),
        "class_names": params.class_names,
        "preprocessing": {
            "image_size": params.image_size,
            "eval_crop_fraction": resnet_preprocessing.crop_fraction(params),
            "eval_resize": params.eval_resize,
            "mean_rgb": params.mean_rgb,
            "stddev_rgb": params.stddev_rgb,
            "channel_order": "bgr" if params.takes_bgr else "rgb",
            "eval_flip": params.eval_flip,
        },
        "data": {name: getattr(params, name) for name in _SPLIT_RULE if name in job.settings.given},
    }
    return json.dumps(content, indent=1) + "\n"


def _chosen_weights(params: Params, arrays: Arrays) -> Arrays:
    if checkpoints.has_averages(arrays) and not params.export_moving_average:
        console.notice("Eval and predict use the weights' moving average. To export it, pass --export_moving_average.")
    return checkpoints.model_weights(arrays, params.export_moving_average)


def _plain(params: Params) -> Params:
    """Float32 and channels_last with stock operations, so that it runs anywhere."""
    device = {
        "precision": "float32",
        "data_format": "channels_last",
        "sync_batch_norm": False,
        "tuned_cpu_kernels": False,
    }
    return dataclasses.replace(params, mode="export", freeze="none", quantization_aware=False, **device)  # type: ignore[arg-type]


def _frozen(model: tf_keras.Model, flips: bool) -> Frozen:
    """Weights become constants: only then does oneDNN keep them rearranged, and avoid its slow kernel at batch 1."""

    def forward(pixels: tf.Tensor) -> list[tf.Tensor]:
        return with_mirror_image(lambda images: model(images, training=False), pixels, flips)

    spec = tf.TensorSpec(model.input_shape, tf.float32)
    with runtime.hidden_stderr():  # TensorFlow 2.20 announces its graph optimizer.
        constant = convert_variables_to_constants_v2(tf.function(forward, autograph=False).get_concrete_function(spec))
    return lambda pixels: list(constant(pixels))


def _calibration_images(job: Job) -> Iterator[bytes]:
    """Shuffled as for training, in case the records are in the order of their classes."""
    data = job.require_data()
    split = data.splits.get("train") or next(iter(data.splits.values()))
    records = data_order.first_epoch(split, job.params.seed).take(job.params.calibration_images)
    for record in until_the_end(records):
        found = tf.train.Example.FromString(record.numpy()).features.feature
        yield found[split.layout.image].bytes_list.value[0]


def _crops(images: Any, params: Params) -> np.ndarray:
    prepare = tf.function(lambda image: resnet_preprocessing.for_serving(image, params), autograph=False)
    return np.stack([prepare(tf.constant(image)) for image in images])


def refuse_before_training(job: Job) -> None:
    if "keras" in job.params.export_formats:
        with runtime.on_this_cpu():
            params = _plain(job.params)
            export_files.require_stock_layers(folding.for_inference(Classifier(params).network, params))


def _write(folder: str, job: Job, classifier: Classifier, description: str) -> None:
    params, formats = _plain(job.params), dict.fromkeys(job.params.export_formats)
    model = functools.cache(lambda int8: folding.for_inference(classifier.network, params, int8))
    network = functools.cache(lambda int8: _frozen(model(int8), params.eval_flip))
    if "keras" in formats:
        export_files.require_stock_layers(model(False))
    calibration = list(_calibration_images(job)) if "litert_int8" in formats else []
    images = calibration[: 4 * _CHECKED_IMAGES] or export_checks.drawn_images(params.image_size, _CHECKED_IMAGES)
    crops = _crops(calibration or images, params)
    outputs = classifier.with_embeddings({IMAGES: crops[: len(images)]}).numpy()
    reference = export_checks.Reference(images, crops[: len(images)], *np.split(outputs, [len(params.class_names)], 1))
    files.write_text(os.path.join(folder, exports.DESCRIPTION), description)
    for name in formats:
        path, int8 = os.path.join(folder, exports.FILES[name]), name == "litert_int8"
        try:
            if name == "saved_model":
                export_saved_model.write(folder, params, network(int8))
                files.write_text(os.path.join(folder, "assets.extra", exports.DESCRIPTION), description)
            elif name == "keras":
                export_files.keras(folder, model(int8), description)
            elif name == "onnx":
                export_files.onnx(path, network(int8), params.image_size, description)
            else:
                export_files.litert(path, name, network(int8), crops, description)
        except (UserError, OSError):
            raise
        except Exception as error:  # The converters' errors have no common base.
            cause = " ".join(str(error).split())[:400]
            raise UserError(f"The network could not be written as {name}, so nothing was exported: {cause}") from None
        export_checks.check(name, exports.in_version(folder)[name], reference)


def export(job: Job, arrays: Arrays, step: int) -> None:
    """Builds the network anew on this CPU, outside any strategy."""
    params = _plain(job.params)
    classifier, export_dir = Classifier(params), params.export_dir
    if "saved_model" not in params.export_formats and any(
        "saved_model" in v for _, v in exports.newest_first(export_dir)
    ):
        console.warning(f"TF Serving takes the highest version in {export_dir}, and this one has no saved_model.")
    last = (exports.DESCRIPTION, exports.FILES["saved_model"])
    with runtime.on_this_cpu(), versions.NextVersion(export_dir, last) as version:
        Estimator(classifier.model_fn, "", RunConfig(1, 1), params).load_weights(_chosen_weights(params, arrays))
        _write(version.staging, job, classifier, _description(job, step))
    console.info(f"Exported step {step:,} to {version.path}, as {', '.join(dict.fromkeys(params.export_formats))}.")


def run(job: Job) -> None:
    source = job.checkpoint or job.start_weights
    assert source is not None, "a mode without training is refused when there are no weights"
    export(job, source.arrays, job.step)
