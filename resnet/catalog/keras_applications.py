"""The models of Keras Applications, from a table of the figures that would otherwise need TensorFlow."""

import csv
import functools
from collections.abc import Mapping
from pathlib import Path

from resnet.catalog.backbone_spec import IMAGENET_MEAN, IMAGENET_STDDEV, BackboneSpec
from resnet.catalog.head import Head

_ONE_LEVEL = (1 / 255, 1 / 255, 1 / 255)
# The mean and deviation, for pixels in 0..1, that equal each kind of `preprocess_input`.
_SCALINGS = {
    "torch": (IMAGENET_MEAN, IMAGENET_STDDEV),
    "tf": ((0.5, 0.5, 0.5), (0.5, 0.5, 0.5)),
    "caffe": ((123.68 / 255, 116.779 / 255, 103.939 / 255), _ONE_LEVEL),
    "built in": ((0.0, 0.0, 0.0), _ONE_LEVEL),
}
_WITHOUT_BATCH_NORM = ("VGG", "ConvNeXt")


def _spec(row: Mapping[str, str]) -> BackboneSpec:
    mean, deviation = _SCALINGS[row["preprocessing"]]
    return BackboneSpec(
        name=row["name"],
        image_size=int(row["image_size"]),
        mean_rgb=mean,
        stddev_rgb=deviation,
        takes_bgr=row["preprocessing"] == "caffe",
        least_size=int(row["least_size"]),
        parameters=int(row["parameters"]),
        activations=int(row["activations"]),
        has_batch_norm=not row["name"].startswith(_WITHOUT_BATCH_NORM),
        stock_head=Head(head_pooling=row["head_pooling"], head_layers=tuple(row["head_layers"].split())),
    )


@functools.cache
def specs() -> tuple[BackboneSpec, ...]:
    """Returns every model, in the order of their names."""
    with open(Path(__file__).with_name("keras_applications.csv"), newline="") as file:
        return tuple(_spec(row) for row in csv.DictReader(file))
