"""The phases into which a run falls: layers thaw, and training images change their size."""

import dataclasses
import math

from resnet.catalog.sizes import Size
from resnet.settings.params import Params


@dataclasses.dataclass(frozen=True)
class Phase:
    """A stretch of training in which the trained layers and the images' size stay the same."""

    first_step: int
    frozen: bool
    augmented: bool
    image_size: Size


def _step_at(params: Params, schedule_steps: float) -> int:
    """Returns the first step at which the schedule has come this far."""
    return max(math.ceil(schedule_steps - params.schedule_offset - 1e-9), 0)


def _unfreeze_step(params: Params) -> int | None:
    """Returns the step from which every layer trains, or None if some stay frozen."""
    if params.freeze == "none":
        return 0
    if params.unfreeze_epoch is None or math.isinf(params.unfreeze_epoch):
        return None
    return _step_at(params, params.unfreeze_epoch * params.steps_per_epoch)


def _sizes_by_first_step(params: Params) -> dict[int, Size]:
    """Returns where each training size begins. They take equal parts of the schedule."""
    sizes = params.training_sizes
    schedule_length = params.train_steps + params.schedule_offset
    by_first_step = {0: sizes[0]}  # The offset is below 0 after resuming with a larger batch.
    for index, size in enumerate(sizes):
        by_first_step[_step_at(params, index * schedule_length / len(sizes))] = size
    return by_first_step


def of(params: Params) -> list[Phase]:
    """Returns the run's phases in order. The first begins at step 0."""
    unfreeze_step = _unfreeze_step(params)
    sizes_by_first_step = _sizes_by_first_step(params)
    boundaries = set(sizes_by_first_step)
    if unfreeze_step is not None:
        boundaries.add(unfreeze_step)

    phases: list[Phase] = []
    training_size = sizes_by_first_step[0]
    for step in sorted(boundaries):
        training_size = sizes_by_first_step.get(step, training_size)
        frozen = unfreeze_step is None or step < unfreeze_step
        augmented = params.augment_while_frozen or not frozen
        # Centre crops are always of `image_size`, so that their features can be cached.
        size = training_size if augmented else params.image_size
        if not phases or phases[-1].frozen != frozen or phases[-1].image_size != size:
            phases.append(Phase(first_step=step, frozen=frozen, augmented=augmented, image_size=size))
    return phases


def index_at(params: Params, step: int) -> int:
    """Returns the index of the phase that `step` falls in."""
    return max(index for index, phase in enumerate(of(params)) if phase.first_step <= step)
