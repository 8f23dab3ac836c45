"""Weights to start from, with the architecture, preprocessing and class names that belong to them."""

import dataclasses
import itertools
from collections.abc import Callable, Collection, Mapping

from resnet import class_names
from resnet.architecture import BLOCKS_PER_STAGE, Architecture
from resnet.common.checkpoints import Arrays
from resnet.common.errors import UserError, some
from resnet.common.settings import Values


@dataclasses.dataclass(frozen=True)
class StartWeights:
    """`arrays` are named as our variables. `class_names` is empty where they are not known."""

    source: str
    architecture: Architecture
    preprocessing: Values
    arrays: Arrays
    class_names: tuple[str, ...] = ()

    @property
    def num_classes(self) -> int:
        return len(self.arrays["logits/bias"]) if "logits/bias" in self.arrays else 0


def default_class_names(arrays: Arrays) -> tuple[str, ...]:
    """A head of 1,000 classes that comes with no names is taken for ImageNet's."""
    return class_names.imagenet() if len(arrays.get("logits/bias", ())) == 1000 else ()


def identify(
    source: str, found: Collection[str], variant: str, names_for: Callable[[Architecture], Mapping[str, str]]
) -> tuple[Architecture, Mapping[str, str]]:
    """Returns the architecture whose variables are exactly those `found`, and the map from our names to theirs."""
    mismatches = []
    for depth, pre_activation in itertools.product(BLOCKS_PER_STAGE, (False, True) if variant == "tpu" else (False,)):
        architecture = Architecture(depth, pre_activation, variant)
        names = {
            ours: theirs for ours, theirs in names_for(architecture).items() if theirs in found or "logits" not in ours
        }
        if not (mismatch := set(names.values()).symmetric_difference(found)):
            return architecture, names
        mismatches.append(sorted(mismatch))
    nearest = min(mismatches, key=len)
    raise UserError(
        f"{source} is not a ResNet-18, 34, 50, 101, 152 or 200 that this release can read. "
        f"Beside the nearest one, these variables are missing or extra: {some(nearest)}."
    )


def check_shapes(weights: StartWeights) -> StartWeights:
    expected = weights.architecture.variable_shapes(weights.num_classes)
    for name, array in weights.arrays.items():
        if array.shape != expected[name]:
            raise UserError(
                f"{weights.source} is not a plain ResNet-{weights.architecture.resnet_depth}: "
                f"{name} has the shape {array.shape}, not {expected[name]}."
            )
    return weights
