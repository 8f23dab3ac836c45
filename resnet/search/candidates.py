"""The tables of what a search may try. A new backbone, size, view or head is one row. It imports no TensorFlow."""

import dataclasses
import math
from collections.abc import Callable

from resnet.catalog import sizes
from resnet.catalog.sizes import Size
from resnet.common.config.schema import Values

ALL_STAGES = (1, 2, 3, 4)
ALL_POOLINGS = "avg_max_dev"
POOLING_COUNT = len(ALL_POOLINGS.split("_"))


@dataclasses.dataclass(frozen=True)
class Weights:
    """Pretrained weights, with what a plan must know before it downloads them.

    The costs are seconds on `machine_speed`'s reference machine.
    """

    name: str  # For resnet_checkpoint.
    stage_widths: tuple[int, ...]  # Of one pooling of each stage.
    seconds_per_image: float  # In float32, at 224 px.
    seconds_to_build: float
    seconds_to_export: float
    int8_speed_up: float = 1.0
    side_multiple: int = 1
    resnet_depth: int | None = None


RESNET18 = Weights("timm/resnet18.a1_in1k", (64, 128, 256, 512), 0.02, 3, 10, resnet_depth=18)
RESNET50 = Weights("timm/resnet50.a1_in1k", (256, 512, 1024, 2048), 0.065, 5, 16, resnet_depth=50)
DINOV2_SMALL = Weights("facebook/dinov2-small", (768,) * 4, 0.1, 1.5, 22, int8_speed_up=1.7, side_multiple=14)
DINOV2_BASE = Weights("facebook/dinov2-base", (1536,) * 4, 0.36, 4, 45, int8_speed_up=1.9, side_multiple=14)


@dataclasses.dataclass(frozen=True)
class Pass:
    """One pass over the images with a frozen backbone. The fields after `weights` are settings."""

    weights: str
    image_size: Size
    resize_mode: str = "squash"
    eval_flip: bool = False

    @property
    def views(self) -> int:
        return 2 if self.eval_flip else 1

    @property
    def relative_pixels(self) -> float:
        """Of one view, against 224 px."""
        return math.prod(sizes.sides(self.image_size)) / 224**2

    def as_settings(self) -> Values:
        view = {"image_size": self.image_size, "resize_mode": self.resize_mode, "eval_flip": self.eval_flip}
        return {"resnet_checkpoint": self.weights, **view}

    def describe(self) -> str:
        mirrored = ", mirrored too" if self.eval_flip else ""
        return f"{self.weights} at {sizes.text(self.image_size)} px ({self.resize_mode}{mirrored})"


# From the least accurate to the most, on most data.
LADDER: list[tuple[Weights, int]] = [
    (RESNET18, 64),
    (RESNET18, 96),
    (RESNET18, 128),
    (RESNET18, 160),
    (RESNET18, 224),
    (DINOV2_SMALL, 112),
    (DINOV2_SMALL, 140),
    (DINOV2_SMALL, 168),
    (DINOV2_SMALL, 196),
    (DINOV2_SMALL, 224),
    (DINOV2_BASE, 224),
]
# Tried only where resnet_depth asks for them.
ON_REQUEST: list[tuple[Weights, int]] = [
    (RESNET50, 96),
    (RESNET50, 160),
    (RESNET50, 224),
]
# What is tried on the leading pass, in this order.
VARIATIONS: list[Callable[[Pass], Pass]] = [
    lambda leader: dataclasses.replace(leader, eval_flip=True),
    lambda leader: dataclasses.replace(leader, resize_mode="crop"),
]


@dataclasses.dataclass(frozen=True)
class HeadChoice:
    """It reads every pooling of every stage, or only the last stage's average."""

    name: str
    reads_all_stages: bool
    has_kernel: bool


# In this order, for every pass, while the time allows.
HEADS = [
    HeadChoice("kernel on all stages", reads_all_stages=True, has_kernel=True),
    HeadChoice("linear on all stages", reads_all_stages=True, has_kernel=False),
    HeadChoice("kernel on the last stage", reads_all_stages=False, has_kernel=True),
    HeadChoice("linear on the last stage", reads_all_stages=False, has_kernel=False),
]


def weights_of(one_pass: Pass) -> Weights:
    return next(weights for weights, _ in [*LADDER, *ON_REQUEST] if weights.name == one_pass.weights)


def head_named(name: str) -> HeadChoice:
    return next(head for head in HEADS if head.name == name)


def within(one_pass: Pass, given: Values) -> Pass:
    """Returns the pass with whatever the user has set in place of its own."""
    fixed = {name: given[name] for name in ("image_size", "resize_mode", "eval_flip") if given.get(name) is not None}
    if given.get("random_flip") is False:  # Left and right matter.
        fixed.setdefault("eval_flip", False)
    return dataclasses.replace(one_pass, **fixed)


def ladder(given: Values) -> list[Pass]:
    """Returns the passes that the user's settings allow, from the least accurate to the most."""
    depth = given.get("resnet_depth")
    rows = [row for row in [*LADDER, *ON_REQUEST] if row[0].resnet_depth == depth] if depth else LADDER
    passes = []
    for weights, size in rows:
        one_pass = within(Pass(weights.name, size), given)
        is_tiled = all(side % weights.side_multiple == 0 for side in sizes.sides(one_pass.image_size))
        if is_tiled and one_pass not in passes:
            passes.append(one_pass)
    return passes
