"""Reads the weights of a Keras Applications model, from Keras's download or from a file."""

import contextlib
import os
import re
import tempfile
import zipfile
from typing import Any

import h5py
import numpy as np

from resnet.catalog import backbones, pretrained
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


def _class_count(path: str, name: str) -> int:
    """The size of the classifier's bias, or 0 if the file seems to have none."""
    found: dict[str, int] = {}

    def note(key: str, item: Any) -> None:
        is_top = _TOP_BIAS.search(key) or (name.startswith("MobileNet") and _LAST_BIAS_OF_MOBILENET.search(key))
        if is_top and isinstance(item, h5py.Dataset) and item.ndim == 1 and "optimizer" not in key:
            found[key] = len(item)

    with h5py.File(path, "r") as file:
        file.visititems(note)
    return found[max(found, key=lambda key: [int(number) for number in re.findall(r"\d+", key)])] if found else 0


def _local_hdf5(path: str, folder: str) -> str:
    """Copies the weights to a name by which Keras tells their format. A model's configuration is never read."""
    copy = os.path.join(folder, "copy.h5")
    files.copy(path, copy)
    if zipfile.is_zipfile(copy):
        with zipfile.ZipFile(copy) as archive:
            return archive.extract("model.weights.h5", folder)
    with h5py.File(copy, "r") as file:
        is_older_format = "layer_names" in file.attrs or "model_weights" in file
    renamed = copy if is_older_format else os.path.join(folder, "copy.weights.h5")
    os.rename(copy, renamed)
    return renamed


def _from_file(path: str, entry: backbones.Entry, image_size: Size) -> tuple[Any, bool]:
    """Returns the stock model with the file's weights, and whether it has its top."""
    from resnet.models.keras_backbone import stock_model

    with tempfile.TemporaryDirectory() as folder:
        local = _local_hdf5(path, folder)
        classes = _class_count(local, entry.name)
        for size in dict.fromkeys((image_size, entry.image_size)) if classes else ():
            with contextlib.suppress(ValueError):  # What looked like a classifier may be a layer of the backbone.
                model = stock_model(entry.name, size, include_top=True, classes=classes)
                model.load_weights(local)
                return model, True
        model = stock_model(entry.name, image_size)
        model.load_weights(local)
        return model, False


def _downloaded(entry: backbones.Entry, with_top: bool) -> Any:
    from resnet.models.keras_backbone import stock_model

    console.info(f"Fetching Keras's ImageNet weights for {entry.name}, unless they are in its cache.")
    try:
        return stock_model(entry.name, entry.image_size, weights="imagenet", include_top=with_top)
    except Exception as error:  # Keras raises a bare Exception when a download fails.
        raise UserError(
            f"Keras could not fetch the weights of {entry.name}: {str(error).splitlines()[0]}\n"
            "Download that file elsewhere, and give its path as --resnet_checkpoint."
        ) from None


def _arrays(model: Any, head: Head, with_top: bool) -> Arrays:
    """The model's last layers with weights are those of `head`, and take its names."""
    from resnet.models import layer_graph

    layers = [layer for layer in model.layers if layer.weights]
    names = [*head.layers, *["logits"] * with_top]
    inner, top = layers[: len(layers) - len(names)], layers[len(layers) - len(names) :]
    arrays = {name: variable.numpy() for name, variable in layer_graph.named_variables(inner).items()}
    for name, layer in zip(names, top, strict=True):
        for key, variable in layer_graph.named_variables([layer]).items():
            array = variable.numpy()
            arrays[f"{name}/{key.rpartition('/')[2]}"] = array[0, 0] if array.ndim == 4 else array
    return arrays


def read(source: str, backbone: str, image_size: Size | None, for_training: bool) -> PretrainedWeights:
    """`source` is DOWNLOAD or a file. `image_size` matters only to a top that flattens, as VGG's does."""
    entry = backbones.find(backbone)
    with runtime.on_this_cpu():
        if source == DOWNLOAD:
            model, with_top = _downloaded(entry, not for_training), not for_training
        else:
            try:
                model, with_top = _from_file(files.absolute(source), entry, image_size or entry.image_size)
            except (OSError, KeyError, ValueError, zipfile.BadZipFile) as error:
                reason = " ".join(str(error).split())[:300]
                raise UserError(f"{source} does not hold Keras weights for {backbone}: {reason}") from None
    head = entry.stock_head if with_top else entry.default_head
    arrays = _arrays(model, head, with_top)
    # EfficientNet's published files hold the deviation in place of the variance. Keras makes up for it in the graph.
    if np.allclose(arrays.get("normalization/variance", 0.0), backbones.IMAGENET_STDDEV, atol=1e-3):
        arrays["normalization/variance"] = np.square(arrays["normalization/variance"])
    return PretrainedWeights(
        f"Keras's ImageNet weights for {backbone}" if source == DOWNLOAD else source,
        None,
        entry.preprocessing,
        arrays,
        pretrained.default_class_names(arrays),
        backbone,
        head,
        offers_head=not for_training,
    )
