"""Warns when the centre crop would show the network less than half of the typical image."""

import contextlib
import statistics

from resnet.catalog import sizes
from resnet.common.base import console
from resnet.common.base.runtime import tf
from resnet.datasets.tfrecords.records import Split
from resnet.images import reading
from resnet.settings.resolution import Settings

_IMAGES_LOOKED_AT = 32
_MIN_FRACTION_KEPT = 0.5
_MIN_SUGGESTED_SIDE = 8


def _first_image_sizes(split: Split) -> list[tuple[int, int]]:
    """Returns the width and height of the split's first images, without those that cannot be read."""
    image_sizes = []
    with contextlib.suppress(tf.errors.OpError):  # Training meets the same fault, and names the shard.
        for example in split.examples_from(lambda: split.shards[0].read().take(_IMAGES_LOOKED_AT)):
            with contextlib.suppress(reading.BadImageError):
                image_sizes.append(example.size())
    return image_sizes


def _fraction_kept(settings: Settings, width: int, height: int) -> float:
    """Returns how much of an image the crop shows. The usual margin counts only where the user chose it."""
    crop_height, crop_width = sizes.sides(settings.params.image_size)
    aspect_mismatch = width * crop_height / (height * crop_width)
    within_margin: float = settings.given.get("eval_crop_fraction", 1.0) ** 2
    return within_margin * min(aspect_mismatch, 1 / aspect_mismatch)


def warn_of_what_is_dropped(settings: Settings, split: Split) -> None:
    if settings.params.resize_mode != "crop" or not split.shards:
        return
    samples = [(_fraction_kept(settings, width, height), width, height) for width, height in _first_image_sizes(split)]
    if not samples:
        return
    kept, width, height = statistics.median_low(samples)
    if kept >= _MIN_FRACTION_KEPT:
        return
    long_side = max(sizes.sides(settings.params.image_size))
    better_sides = sizes.sides(sizes.with_long_side((height, width), long_side))
    better_size = ",".join(str(max(side, _MIN_SUGGESTED_SIDE)) for side in better_sides)
    console.warning(
        f"The crop drops {1 - kept:.0%} of the typical image, which is {width} px wide and {height} high. To see "
        f"all of it, pass --resize_mode=squash or pad, perhaps with --image_size={better_size}."
    )
