"""--list_backbones."""

import math

from resnet import backbones
from resnet.architecture import BLOCKS_PER_STAGE, Architecture
from resnet.head import is_head_variable


def _row(flag: str, parameters: int, image_size: int, activations: int) -> str:
    weights = f"{parameters / 1e6:>10.1f} M{parameters * 4 / 1e6:>8,.0f} MB"
    return f"{flag:<34}{weights}{image_size:>6} px{activations / 1e6:>11.1f} M"


def text() -> str:
    lines = [f"{'':<34}{'weights':>12}{'on disk':>11}{'input':>9}{'activations':>13}"]
    for depth in BLOCKS_PER_STAGE:
        architecture = Architecture(depth)
        shapes = (shape for name, shape in architecture.variable_shapes(0).items() if not is_head_variable(name))
        lines.append(_row(f"--resnet_depth={depth}", sum(map(math.prod, shapes)), 224, architecture.activations(224)))
    for entry in backbones.applications():
        lines.append(_row(f"--backbone={entry.name}", entry.parameters, entry.image_size, entry.activations))
    lines += [f"--backbone={name} (registered by this script)" for name in backbones.REGISTERED]
    return "\n".join(
        [*lines, "", "Weights leave out the head. Activations are for one image, and decide what batch fits."]
    )
