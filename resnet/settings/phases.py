"""The phases into which a run falls: layers thaw, and training images change their size."""

import dataclasses
import math

from resnet.catalog.sizes import Size
from resnet.settings.params import Params


@dataclasses.dataclass(frozen=True)
class Phase:
    first_step: int
    frozen: bool
    augmented: bool
    image_size: Size


def of(params: Params) -> list[Phase]:
    """Centre crops are always of `image_size`, so that their features can be cached."""
    offset = params.schedule_offset

    def step_at(steps: float) -> float:
        return steps if math.isinf(steps) else max(math.ceil(steps - offset - 1e-9), 0)

    thaw = math.inf if params.unfreeze_epoch is None else params.unfreeze_epoch * params.steps_per_epoch
    thaw = 0 if params.freeze == "none" else step_at(thaw)
    sizes = params.training_sizes
    size_from = {step_at(index * (params.train_steps + offset) / len(sizes)): size for index, size in enumerate(sizes)}
    size_from.setdefault(0, sizes[0])  # The offset is below 0 after resuming with a larger batch.
    phases: list[Phase] = []
    for step in sorted({thaw, *size_from} - {math.inf}):
        frozen = step < thaw
        augmented = params.augment_while_frozen or not frozen
        size = size_from[max(first for first in size_from if first <= step)] if augmented else params.image_size
        if not phases or (phases[-1].frozen, phases[-1].image_size) != (frozen, size):
            phases.append(Phase(int(step), frozen, augmented, size))
    return phases
