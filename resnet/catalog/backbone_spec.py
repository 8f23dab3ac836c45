"""What is known of one backbone without building it."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any, ClassVar, Protocol

from resnet.catalog.head import Head
from resnet.common.config.schema import Values

IMAGENET_MEAN = (0.485, 0.456, 0.406)
IMAGENET_STDDEV = (0.229, 0.224, 0.225)


@dataclasses.dataclass(frozen=True)
class BackboneSpec:
    """One value of `--backbone`. Where its family has a BackboneShape, that has the sizes and the batch norms."""

    name: str
    image_size: int = 224
    mean_rgb: tuple[float, ...] = IMAGENET_MEAN
    stddev_rgb: tuple[float, ...] = IMAGENET_STDDEV
    takes_bgr: bool = False
    least_size: int = 8  # The shortest side that it takes, in pixels.
    parameters: int = 0
    activations: int = 0  # What the convolutions put out for one image of `image_size`.
    has_batch_norm: bool = True
    stock_head: Head = dataclasses.field(default_factory=Head)
    build: Callable[[Any], Any] | None = None  # Of one that a script registers.

    @property
    def default_head(self) -> Head:
        """The head for new classes. A stock head's dense layers were made for ImageNet, and are left out."""
        return self.stock_head if self.stock_head.head_layers == ("layer_norm",) else Head()

    @property
    def preprocessing(self) -> Values:
        """The settings that prepare images as this backbone expects."""
        return {
            "image_size": self.image_size,
            "eval_resize": "antialiased_bicubic",
            "mean_rgb": self.mean_rgb,
            "stddev_rgb": self.stddev_rgb,
        }


class BackboneShape(Protocol):
    """The depth, width and so on of a backbone that settings shape: a dataclass whose fields are named as they are."""

    __dataclass_fields__: ClassVar[dict[str, Any]]

    @property
    def has_batch_norm(self) -> bool: ...

    def check(self, image_sides: Sequence[int]) -> None:
        """Raises UserError if it cannot be built, or cannot take images with these heights and widths."""

    def describe(self) -> str:
        """Returns its name for users, with whatever is not the usual."""

    def activations(self, image_size: int) -> int:
        """Returns the number of values that it puts out for one square image, which decides what batch fits."""

    def variable_shapes(self, num_classes: int) -> dict[str, tuple[int, ...]]:
        """Returns the shape of each variable by its name, with the plain head."""
