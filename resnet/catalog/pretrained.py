"""Weights to start from, with the network, preprocessing and class names that belong to them."""

import dataclasses
from collections.abc import Callable, Collection, Iterable, Mapping

from resnet.catalog import backbones, class_names
from resnet.catalog.architecture import Architecture
from resnet.catalog.backbone_spec import BackboneShape
from resnet.catalog.head import Head
from resnet.common.base.errors import UserError, some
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
    backbone: str = backbones.RESNET
    head: Head = dataclasses.field(default_factory=Head)
    offers_head: bool = True
    guessed: tuple[str, ...] = ()
    is_average: bool = False
    task: Task = dataclasses.field(default_factory=SingleLabel)
    folder: str = ""  # Where they are one of our model folders'.

    @property
    def num_classes(self) -> int:
        return len(self.arrays["logits/bias"]) if "logits/bias" in self.arrays else 0


def default_class_names(arrays: Arrays) -> tuple[str, ...]:
    """A head of 1,000 classes that comes with no names is taken for ImageNet's."""
    return class_names.imagenet() if len(arrays.get("logits/bias", ())) == 1000 else ()


def identify(
    source: str,
    found: Collection[str],
    candidates: Iterable[Architecture],
    names_for: Callable[[Architecture], Mapping[str, str]],
) -> tuple[Architecture, Mapping[str, str]]:
    """Returns the candidate whose variables are exactly those `found`, and the map from our names to theirs."""
    mismatches = []
    for architecture in candidates:
        names = {
            ours: theirs for ours, theirs in names_for(architecture).items() if theirs in found or "logits" not in ours
        }
        if not (mismatch := set(names.values()).symmetric_difference(found)):
            return architecture, names
        mismatches.append(sorted(mismatch))
    nearest = min(mismatches, key=len)
    raise UserError(
        f"{source} is not a ResNet that this release can read. "
        f"Beside the nearest one, these variables are missing or extra: {some(nearest)}."
    )


def check_shapes(source: str, architecture: BackboneShape, arrays: Arrays) -> None:
    expected = architecture.variable_shapes(len(arrays.get("logits/bias", ())))
    for name, array in arrays.items():
        if array.shape != expected[name]:
            raise UserError(
                f"{source} is not a {architecture.describe()}: "
                f"{name} has the shape {array.shape}, not {expected[name]}."
            )
