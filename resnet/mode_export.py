"""--mode=export: a SavedModel that takes encoded images and has its preprocessing inside."""

import dataclasses
import json
from typing import Any

import tensorflow as tf

from resnet import backbones, resnet_preprocessing
from resnet.common import checkpoints, console, runtime
from resnet.common.checkpoints import Arrays
from resnet.common.estimator import Estimator
from resnet.common.specs import Forward, RunConfig
from resnet.job import Job
from resnet.model_fn import IMAGES, Classifier, as_rows, in_inference
from resnet.resnet_params import Params

FORMAT_VERSION = 1


def _signatures(params: Params, classifier: Classifier, infer: Forward) -> dict[str, Any]:
    size = params.image_size
    backbone = classifier.network.up_to("backbone")
    encoded_spec = tf.TensorSpec([None], tf.string, name="input")

    def prepared(images: tf.Tensor, prepare: Any = resnet_preprocessing.for_serving) -> tf.Tensor:
        one = tf.TensorSpec([size, size, 3], tf.uint8)
        return tf.map_fn(lambda image: prepare(image, params), images, fn_output_signature=one)

    @tf.function(input_signature=[tf.TensorSpec([None, size, size, 3], tf.uint8)], autograph=False)
    def answers(images: tf.Tensor) -> dict[str, tf.Tensor]:
        logits = infer({IMAGES: images})
        classes = tf.argmax(logits, axis=1)
        names = tf.constant([name.encode(errors="backslashreplace") for name in params.class_names])
        return {"classes": classes, "probabilities": tf.nn.softmax(logits), "class_names": tf.gather(names, classes)}

    def classify(input: tf.Tensor) -> dict[str, tf.Tensor]:
        return dict(answers(prepared(input)))

    def classify_pixels(pixels: tf.Tensor) -> dict[str, tf.Tensor]:
        return dict(answers(prepared(pixels, resnet_preprocessing.center_crop)))

    def embed(input: tf.Tensor) -> dict[str, tf.Tensor]:
        images = classifier.normalized({IMAGES: prepared(input)})
        return {"embeddings": as_rows(in_inference(backbone, images))}

    def traced(function: Any, spec: tf.TensorSpec) -> Any:
        return tf.function(function, autograph=False).get_concrete_function(spec)

    default = traced(classify, encoded_spec)
    return {
        "serving_default": default,
        "classify": default,
        "classify_pixels": traced(classify_pixels, tf.TensorSpec([None, None, None, 3], tf.uint8, name="pixels")),
        "embed": traced(embed, encoded_spec),
    }


def _description(params: Params, step: int) -> str:
    content = {
        "format_version": FORMAT_VERSION,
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
    }
    return json.dumps(content, indent=1) + "\n"


def _chosen_weights(params: Params, arrays: Arrays) -> Arrays:
    if checkpoints.has_averages(arrays) and not params.export_moving_average:
        console.notice("Eval and predict use the weights' moving average. To export it, pass --export_moving_average.")
    return checkpoints.model_weights(arrays, params.export_moving_average)


def export(job: Job, arrays: Arrays, step: int) -> None:
    """Builds the network anew in float32 and channels_last, outside any strategy, so that it runs anywhere."""
    params = dataclasses.replace(
        job.params,
        precision="float32",
        data_format="channels_last",
        freeze="none",
        sync_batch_norm=False,
        winograd=False,
    )
    weights = _chosen_weights(params, arrays)
    classifier = Classifier(params)
    with runtime.on_this_cpu():
        estimator = Estimator(job.model_fn_of(classifier), params.model_dir, RunConfig(1, 1), params)
        estimator.load_weights(weights)
    path = estimator.export_saved_model(
        params.export_dir,
        lambda infer: _signatures(params, classifier, infer),
        {"model.json": _description(params, step)},
    )
    console.info(f"Exported step {step:,} to {path}.")


def run(job: Job) -> None:
    source = job.checkpoint or job.start_weights
    assert source is not None, "a mode without training is refused when there are no weights"
    export(job, source.arrays, job.step)
