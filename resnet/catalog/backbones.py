"""The backbones that are not our own ResNets: Keras Applications, DINOv2, and those that a user's script registers."""

import csv
import dataclasses
import functools
import math
import re
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from resnet.catalog import transformer
from resnet.catalog.architecture import BLOCKS_PER_STAGE, Architecture
from resnet.catalog.head import Head, is_head_variable
from resnet.common.base.errors import UserError, did_you_mean
from resnet.common.config.schema import Values

RESNET = "resnet"
IMAGENET_MEAN, IMAGENET_STDDEV = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)
# The mean and deviation, for pixels in 0..1, that equal each kind of `preprocess_input`.
_SCALINGS = {
    "torch": (IMAGENET_MEAN, IMAGENET_STDDEV),
    "tf": ((0.5,) * 3, (0.5,) * 3),
    "caffe": ((123.68 / 255, 116.779 / 255, 103.939 / 255), (1 / 255,) * 3),
    "built in": ((0.0,) * 3, (1 / 255,) * 3),
}


@dataclasses.dataclass(frozen=True)
class Entry:
    """`activations` is what the convolutions put out for one image of `image_size`."""

    name: str
    image_size: int
    mean_rgb: tuple[float, ...]
    stddev_rgb: tuple[float, ...]
    takes_bgr: bool = False
    least_size: int = 8
    parameters: int = 0
    activations: int = 0
    stock_head: Head = dataclasses.field(default_factory=Head)
    build: Callable[[Any], Any] | None = None  # Of one that a script registers.

    @property
    def default_head(self) -> Head:
        """The head for new classes. A stock head's dense layers were made for ImageNet, and are left out."""
        return self.stock_head if self.stock_head.head_layers == ("layer_norm",) else Head()

    @property
    def preprocessing(self) -> Values:
        scaling = {"mean_rgb": self.mean_rgb, "stddev_rgb": self.stddev_rgb}
        return {"image_size": self.image_size, "eval_resize": "antialiased_bicubic", **scaling}

    @property
    def lacks_batch_norm(self) -> bool:
        return self.name not in REGISTERED and self.name.startswith(("VGG", "ConvNeXt", transformer.NAME))


REGISTERED: dict[str, Entry] = {}
_DINOV2 = Entry(transformer.NAME, 224, IMAGENET_MEAN, IMAGENET_STDDEV, least_size=transformer.PATCH)


@functools.cache
def _applications() -> dict[str, Entry]:
    with open(Path(__file__).with_name("keras_applications.csv"), newline="") as file:
        return {
            row["name"]: Entry(
                row["name"],
                int(row["image_size"]),
                *_SCALINGS[row["preprocessing"]],
                row["preprocessing"] == "caffe",
                int(row["least_size"]),
                int(row["parameters"]),
                int(row["activations"]),
                Head(head_pooling=row["head_pooling"], head_layers=tuple(row["head_layers"].split())),
            )
            for row in csv.DictReader(file)
        }


def _spellings() -> dict[str, str]:
    return {_plain(name): name for name in (RESNET, _DINOV2.name, *_applications(), *REGISTERED)}


def _plain(name: str) -> str:
    return re.sub(r"[-_ ]", "", name).lower()


def canonical(name: str) -> str:
    """`mobilenet_v2` is MobileNetV2."""
    known = _spellings()
    if _plain(name) not in known:
        raise UserError(
            f"There is no backbone {name[:80]}.{did_you_mean(name[:80], known.values())} --list_backbones shows them. "
            "One of your own needs the script that registers it."
        )
    return known[_plain(name)]


def find(name: str) -> Entry:
    name = canonical(name)
    return REGISTERED.get(name) or _applications().get(name, _DINOV2)


def register_backbone(
    name: str,
    build: Callable[[Any], Any],
    image_size: int = 224,
    mean_rgb: Sequence[float] = IMAGENET_MEAN,
    stddev_rgb: Sequence[float] = IMAGENET_STDDEV,
) -> None:
    """Makes `--backbone=name` work in this process.

    `build` applies tf-keras layers to a batch of normalised NHWC images, and returns the last feature map.
    """
    if not _plain(name) or (_plain(name) in _spellings() and name not in REGISTERED):
        raise ValueError(f"A backbone needs a name that is not taken, not {name!r}.")
    REGISTERED[name] = Entry(name, image_size, tuple(mean_rgb), tuple(stddev_rgb), build=build)


def is_registered(name: str) -> bool:
    return name in REGISTERED


def applications() -> list[Entry]:
    return list(_applications().values())


def _row(flag: str, parameters: int, image_size: int, activations: int) -> str:
    weights = f"{parameters / 1e6:>10.1f} M{parameters * 4 / 1e6:>8,.0f} MB"
    return f"{flag:<34}{weights}{image_size:>6} px{activations / 1e6:>11.1f} M"


def listing() -> str:
    """What --list_backbones prints."""
    lines = [f"{'':<34}{'weights':>12}{'on disk':>11}{'input':>9}{'activations':>13}"]
    own: dict[str, Architecture | transformer.Transformer] = {
        f"--resnet_depth={n}": Architecture(n) for n in BLOCKS_PER_STAGE
    }
    for flag, architecture in (own | {f"--backbone={_DINOV2.name}": transformer.Transformer()}).items():
        shapes = (shape for name, shape in architecture.variable_shapes(0).items() if not is_head_variable(name))
        lines.append(_row(flag, sum(map(math.prod, shapes)), 224, architecture.activations(224)))
    for entry in applications():
        lines.append(_row(f"--backbone={entry.name}", entry.parameters, entry.image_size, entry.activations))
    lines += [f"--backbone={name} (registered by this script)" for name in REGISTERED]
    return "\n".join(
        [*lines, "", "Weights leave out the head. Activations are for one image, and decide what batch fits."]
    )
