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


def warn_of_what_is_dropped(settings: Settings, split: Split) -> None:
    """The usual margin around the crop counts only where the user chose it."""
    if settings.params.resize_mode != "crop" or not split.shards:
        return
    (height, width), found = sizes.sides(settings.params.image_size), []
    with contextlib.suppress(tf.errors.OpError):  # Training meets the same fault, and names the shard.
        for example in split.examples_from(lambda: split.shards[0].read().take(_IMAGES_LOOKED_AT)):
            with contextlib.suppress(reading.BadImageError):
                found.append(example.size())
    margin = settings.given.get("eval_crop_fraction", 1.0) ** 2
    shares = [
        (margin * min(ratio := across * height / (down * width), 1 / ratio), across, down) for across, down in found
    ]
    kept, across, down = statistics.median_low(shares or [(1.0, 0, 0)])
    if kept < 0.5:
        shaped = sizes.sides(sizes.with_long_side((down, across), max(height, width)))
        console.warning(
            f"The crop drops {1 - kept:.0%} of the typical image, which is {across} px wide and {down} high. To see "
            f"all of it, pass --resize_mode=squash or pad, perhaps with --image_size={max(shaped[0], 8)},"
            f"{max(shaped[1], 8)}."
        )
