"""Pretrained weights, with the network, preprocessing and class names that belong to them."""

import dataclasses
from collections.abc import Callable, Collection, Iterable, Mapping

from resnet.catalog import class_names, families
from resnet.catalog.architecture import Architecture
from resnet.catalog.backbone_spec import BackboneShape
from resnet.catalog.head import LOGITS_VARIABLES, Head
from resnet.common.base.errors import UserError, short_list
from resnet.common.config.schema import Values
from resnet.common.storage.checkpoints import Arrays
from resnet.tasks.single_label import SingleLabel
from resnet.tasks.task import Task


@dataclasses.dataclass(frozen=True)
class PretrainedWeights:
    """`arrays` are named as our variables. `class_names` is empty where they are not known.

    `offers_head` makes `head` the default of a run. `guessed` names the fields of `architecture` that the file could
    not show, and that the user may therefore set.
    """

    source: str
    architecture: BackboneShape | None
    preprocessing: Values
    arrays: Arrays
    class_names: tuple[str, ...] = ()
    backbone: str = families.RESNET
    head: Head = dataclasses.field(default_factory=Head)
    offers_head: bool = True
    guessed: tuple[str, ...] = ()
    is_average: bool = False
    task: Task = dataclasses.field(default_factory=SingleLabel)
    folder: str = ""  # The model folder of ours that they come from, if they do.

    @property
    def num_classes(self) -> int:
        return class_count(self.arrays)


def class_count(arrays: Arrays) -> int:
    """Returns the number of logits, or 0 for weights without a head."""
    return len(arrays.get("logits/bias", ()))


def default_class_names(arrays: Arrays) -> tuple[str, ...]:
    """Returns ImageNet's names for a head of 1,000 classes, and otherwise none."""
    return class_names.imagenet() if class_count(arrays) == class_names.IMAGENET_CLASSES else ()


def identify(
    source: str,
    stored_names: Collection[str],
    candidates: Iterable[Architecture],
    names_for: Callable[[Architecture], Mapping[str, str]],
) -> tuple[Architecture, Mapping[str, str]]:
    """Returns the candidate whose variables are exactly those stored, and the map from our names to theirs.

    The logits may be missing. Raises UserError if no candidate fits.
    """
    mismatches = []
    for architecture in candidates:
        names = {
            ours: theirs
            for ours, theirs in names_for(architecture).items()
            if theirs in stored_names or ours not in LOGITS_VARIABLES
        }
        mismatch = set(names.values()).symmetric_difference(stored_names)
        if not mismatch:
            return architecture, names
        mismatches.append(sorted(mismatch))
    nearest = min(mismatches, key=len)
    raise UserError(
        f"{source} is not a ResNet that this release can read. "
        f"Beside the nearest one, these variables are missing or extra: {short_list(nearest)}."
    )


def check_shapes(source: str, architecture: BackboneShape, arrays: Arrays) -> None:
    """Raises UserError unless each array has the shape that the architecture gives its variable."""
    expected = architecture.variable_shapes(class_count(arrays))
    for name, array in arrays.items():
        if array.shape != expected[name]:
            raise UserError(
                f"{source} is not a {architecture.describe()}: "
                f"{name} has the shape {array.shape}, not {expected[name]}."
            )
