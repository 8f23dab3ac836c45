"""Reads the weights of a Keras Applications model, from Keras's download or from a file.

Whatever imports TensorFlow is imported where it is used, so that this module loads without it.
"""

import contextlib
import os
import re
import tempfile
import zipfile
from typing import Any

import h5py
import numpy as np

from resnet.catalog import backbones, pretrained
from resnet.catalog.backbone_spec import IMAGENET_STDDEV, BackboneSpec
from resnet.catalog.head import Head
from resnet.catalog.pretrained import PretrainedWeights
from resnet.catalog.sizes import Size
from resnet.common.base import console, runtime
from resnet.common.base.errors import UserError
from resnet.common.storage import files
from resnet.common.storage.checkpoints import Arrays

DOWNLOAD = "imagenet"
EXTENSIONS = (".h5", ".hdf5", ".keras")
_TOP_BIAS = re.compile(r"(predictions|logits|conv_preds|head_dense)/[^/]*bias|/dense(_\d+)?/vars/1$", re.IGNORECASE)
_LAST_BIAS_OF_MOBILENET = re.compile(r"/conv2d(_\d+)?/vars/1$")
_INPUT_VARIANCE = "normalization/variance"


def _numbers_in(key: str) -> list[int]:
    return [int(number) for number in re.findall(r"\d+", key)]


def _class_count(path: str, backbone: str) -> int:
    """Returns the size of the classifier's bias, or 0 if the file seems to have none."""
    bias_sizes: dict[str, int] = {}

    def note_if_top_bias(key: str, item: Any) -> None:
        is_top = _TOP_BIAS.search(key) or (backbone.startswith("MobileNet") and _LAST_BIAS_OF_MOBILENET.search(key))
        is_vector = isinstance(item, h5py.Dataset) and item.ndim == 1
        if is_top and is_vector and "optimizer" not in key:
            bias_sizes[key] = len(item)

    with h5py.File(path, "r") as file:
        file.visititems(note_if_top_bias)
    if not bias_sizes:
        return 0
    last_layer = max(bias_sizes, key=_numbers_in)
    return bias_sizes[last_layer]


def _local_hdf5(path: str, folder: str) -> str:
    """Returns a copy of the weights in `folder`, under a name by which Keras tells their format.

    A model's configuration is never read.
    """
    copy = os.path.join(folder, "copy.h5")
    files.copy(path, copy)
    if zipfile.is_zipfile(copy):
        with zipfile.ZipFile(copy) as archive:
            return archive.extract("model.weights.h5", folder)
    with h5py.File(copy, "r") as file:
        is_older_format = "layer_names" in file.attrs or "model_weights" in file
    if is_older_format:
        return copy
    renamed = os.path.join(folder, "copy.weights.h5")
    os.rename(copy, renamed)
    return renamed


def _from_file(path: str, spec: BackboneSpec, image_size: Size) -> tuple[Any, bool]:
    """Returns the stock model with the file's weights, and whether it has its top."""
    from resnet.models.keras_backbone import stock_model

    with tempfile.TemporaryDirectory() as folder:
        local = _local_hdf5(path, folder)
        classes = _class_count(local, spec.name)
        if classes:
            for size in dict.fromkeys((image_size, spec.image_size)):
                with contextlib.suppress(ValueError):  # What looked like a classifier may be a layer of the backbone.
                    model = stock_model(spec.name, size, include_top=True, classes=classes)
                    model.load_weights(local)
                    return model, True
        model = stock_model(spec.name, image_size)
        model.load_weights(local)
        return model, False


def _downloaded(spec: BackboneSpec, with_top: bool) -> Any:
    """Returns the stock model with Keras's ImageNet weights. Raises UserError if they cannot be fetched."""
    from resnet.models.keras_backbone import stock_model

    console.info(f"Fetching Keras's ImageNet weights for {spec.name}, unless they are in its cache.")
    try:
        return stock_model(spec.name, spec.image_size, weights="imagenet", include_top=with_top)
    except Exception as error:  # Keras raises a bare Exception when a download fails.
        raise UserError(
            f"Keras could not fetch the weights of {spec.name}: {str(error).splitlines()[0]}\n"
            "Download that file elsewhere, and give its path as --resnet_checkpoint."
        ) from None


def _arrays(model: Any, head: Head, with_top: bool) -> Arrays:
    """Returns the model's weights under our names. Its last layers with weights are those of `head`."""
    from resnet.models import layer_graph

    head_names = list(head.layers)
    if with_top:
        head_names.append("logits")
    layers = [layer for layer in model.layers if layer.weights]
    head_start = len(layers) - len(head_names)

    arrays = {name: variable.numpy() for name, variable in layer_graph.named_variables(layers[:head_start]).items()}
    for head_name, layer in zip(head_names, layers[head_start:], strict=True):
        for name, variable in layer_graph.named_variables([layer]).items():
            array = variable.numpy()
            if array.ndim == 4:  # A 1x1 convolution after the pooling is a dense layer of ours.
                array = array[0, 0]
            arrays[f"{head_name}/{layer_graph.kind_of(name)}"] = array
    return arrays


def read(source: str, backbone: str, image_size: Size | None, for_training: bool) -> PretrainedWeights:
    """Returns the weights of `source`, which is DOWNLOAD or a file. Raises UserError if they are not the backbone's.

    `image_size` matters only to a top that flattens, as VGG's does.
    """
    spec = backbones.find(backbone)
    with runtime.on_this_cpu():
        if source == DOWNLOAD:
            with_top = not for_training
            model = _downloaded(spec, with_top)
        else:
            try:
                model, with_top = _from_file(files.absolute(source), spec, image_size or spec.image_size)
            except (OSError, KeyError, ValueError, zipfile.BadZipFile) as error:
                reason = " ".join(str(error).split())[:300]
                raise UserError(f"{source} does not hold Keras weights for {backbone}: {reason}") from None
    head = spec.stock_head if with_top else spec.default_head
    arrays = _arrays(model, head, with_top)
    # EfficientNet's published files hold the deviation in place of the variance. Keras makes up for it in the graph.
    if _INPUT_VARIANCE in arrays and np.allclose(arrays[_INPUT_VARIANCE], IMAGENET_STDDEV, atol=1e-3):
        arrays[_INPUT_VARIANCE] = np.square(arrays[_INPUT_VARIANCE])
    return PretrainedWeights(
        source=f"Keras's ImageNet weights for {backbone}" if source == DOWNLOAD else source,
        architecture=None,
        preprocessing=spec.preprocessing,
        arrays=arrays,
        class_names=pretrained.default_class_names(arrays),
        backbone=backbone,
        head=head,
        offers_head=not for_training,
    )
