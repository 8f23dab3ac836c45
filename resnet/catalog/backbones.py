"""Finds a backbone and its family by name, lists them all, and takes those that a user's script registers."""

import math
import re
from collections.abc import Callable, Sequence
from typing import Any

from resnet.catalog import families
from resnet.catalog.backbone_spec import IMAGENET_MEAN, IMAGENET_STDDEV, BackboneShape, BackboneSpec
from resnet.catalog.families import FAMILIES, Family
from resnet.catalog.head import is_head_variable
from resnet.common.base.errors import UserError, did_you_mean

REGISTERED: dict[str, BackboneSpec] = {}
_LISTED_IMAGE_SIZE = 224


def _specs() -> dict[str, BackboneSpec]:
    built_in = {spec.name: spec for family in FAMILIES.values() for spec in family.backbones}
    return built_in | REGISTERED


def _simplified(name: str) -> str:
    """Returns what all the spellings of a name have in common."""
    return re.sub(r"[-_ ]", "", name).lower()


def _canonical_or_none(name: str) -> str | None:
    names = _specs().keys()
    if name in names:
        return name
    return {_simplified(known): known for known in names}.get(_simplified(name))


def canonical(name: str) -> str:
    """Returns the backbone's own spelling, such as MobileNetV2 for `mobilenet_v2`. Raises UserError if unknown."""
    spelling = _canonical_or_none(name)
    if spelling is None:
        raise UserError(
            f"There is no backbone {name[:80]}.{did_you_mean(name[:80], _specs())} --list_backbones shows them. "
            "One of your own needs the script that registers it."
        )
    return spelling


def find(name: str) -> BackboneSpec:
    """Returns the backbone of this name, in any spelling. Raises UserError if there is none."""
    return _specs()[canonical(name)]


def family_of(name: str) -> Family:
    """Returns the backbone's family.

    An unknown name is taken for a registered one: a model folder or an export can be read without its script.
    """
    name = _canonical_or_none(name) or name
    for family in FAMILIES.values():
        if any(spec.name == name for spec in family.backbones):
            return family
    return FAMILIES[families.REGISTERED]


def register_backbone(
    name: str,
    build: Callable[[Any], Any],
    image_size: int = 224,
    mean_rgb: Sequence[float] = IMAGENET_MEAN,
    stddev_rgb: Sequence[float] = IMAGENET_STDDEV,
) -> None:
    """Makes `--backbone=name` work in this process. Raises ValueError if another backbone has the name.

    `build` applies tf-keras layers to a batch of normalised NHWC images, and returns the last feature map.
    """
    is_taken = _canonical_or_none(name) is not None and name not in REGISTERED
    if is_taken or not _simplified(name):
        raise ValueError(f"A backbone needs a name that is not taken, not {name!r}.")
    REGISTERED[name] = BackboneSpec(name, image_size, tuple(mean_rgb), tuple(stddev_rgb), build=build)


def is_registered(name: str) -> bool:
    return name in REGISTERED


def applications() -> list[BackboneSpec]:
    """Returns the models of Keras Applications."""
    return list(FAMILIES[families.KERAS_APPLICATIONS].backbones)


def _line(flag: str, parameters: int, image_size: int, activations: int) -> str:
    weights = f"{parameters / 1e6:>10.1f} M{parameters * 4 / 1e6:>8,.0f} MB"
    return f"{flag:<34}{weights}{image_size:>6} px{activations / 1e6:>11.1f} M"


def _parameters_without_head(shape: BackboneShape) -> int:
    variables = shape.variable_shapes(num_classes=0)
    return sum(math.prod(sizes) for name, sizes in variables.items() if not is_head_variable(name))


def _lines(family: Family) -> list[str]:
    if family.listed_shapes:
        return [
            _line(flag, _parameters_without_head(shape), _LISTED_IMAGE_SIZE, shape.activations(_LISTED_IMAGE_SIZE))
            for flag, shape in family.listed_shapes.items()
        ]
    return [
        _line(f"--backbone={spec.name}", spec.parameters, spec.image_size, spec.activations)
        for spec in family.backbones
    ]


def listing() -> str:
    """Returns what --list_backbones prints."""
    lines = [f"{'':<34}{'weights':>12}{'on disk':>11}{'input':>9}{'activations':>13}"]
    for family in FAMILIES.values():
        lines += _lines(family)
    lines += [f"--backbone={name} (registered by this script)" for name in REGISTERED]
    lines += ["", "Weights leave out the head. Activations are for one image, and decide what batch fits."]
    return "\n".join(lines)
