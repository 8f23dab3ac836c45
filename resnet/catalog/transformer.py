"""The shape of a DINOv2 vision transformer, known without TensorFlow."""

import dataclasses
import math
from collections.abc import Sequence

from resnet.catalog.architecture import LAST_STAGE, Shapes
from resnet.common.base.errors import UserError

NAME = "DINOv2"
PATCH = 14  # A patch's side, in pixels.
EPSILON = 1e-6  # Of its layer norms.


@dataclasses.dataclass(frozen=True)
class Transformer:
    """The fields are the settings of the same names."""

    vit_layers: int = 12
    vit_width: int = 384
    vit_heads: int = 6
    vit_mlp_width: int = 1536
    vit_swiglu: bool = False
    vit_grid: int = 37

    @property
    def has_batch_norm(self) -> bool:
        return False

    def check(self, image_sides: Sequence[int]) -> None:
        """Raises UserError unless patches tile the images, and the heads divide the width."""
        for side in image_sides:
            if side % PATCH:
                nearest = round(side / PATCH) * PATCH
                raise UserError(f"{NAME} needs sides that are multiples of {PATCH} px, as {nearest} is, not {side}.")
        if self.vit_width % self.vit_heads:
            raise UserError(f"vit_heads {self.vit_heads} does not divide vit_width {self.vit_width}.")

    def stage_of(self, block: int) -> int:
        """Returns the stage of a block. Both count from 1, and a stage is a quarter of the blocks."""
        return math.ceil(LAST_STAGE * block / self.vit_layers)

    def dense_layers(self) -> dict[str, tuple[int, int]]:
        """Returns the numbers of inputs and outputs of each dense layer in a block."""
        width = self.vit_width
        fc1_outputs = 2 * self.vit_mlp_width if self.vit_swiglu else self.vit_mlp_width
        return {
            "query": (width, width),
            "key": (width, width),
            "value": (width, width),
            "projection": (width, width),
            "fc1": (width, fc1_outputs),
            "fc2": (self.vit_mlp_width, width),
        }

    def variable_shapes(self, num_classes: int) -> Shapes:
        """Returns each variable's shape, with the plain head. Tokens and positions are flat, to spare them decay."""
        width = self.vit_width
        shapes: Shapes = {
            "patches/kernel": (PATCH, PATCH, 3, width),
            "tokens/positions": ((self.vit_grid**2 + 1) * width,),
        }
        vectors = ["patches/bias", "tokens/class_token", "final_norm/gamma", "final_norm/beta"]
        for number in range(1, self.vit_layers + 1):
            block = f"block{number}"
            for norm in ("norm1", "norm2"):
                vectors += [f"{block}_{norm}/gamma", f"{block}_{norm}/beta"]
            vectors += [f"{block}_scale1/factors", f"{block}_scale2/factors"]
            for name, (inputs, outputs) in self.dense_layers().items():
                shapes[f"{block}_{name}/kernel"] = (inputs, outputs)
                shapes[f"{block}_{name}/bias"] = (outputs,)
        for name in vectors:
            shapes[name] = (width,)
        shapes["logits/kernel"] = (2 * width, num_classes)
        shapes["logits/bias"] = (num_classes,)
        return shapes

    def activations(self, image_size: int) -> int:
        """Returns the number of values that the dense layers and the attention put out for one image."""
        tokens = (image_size // PATCH) ** 2 + 1
        dense_outputs = sum(outputs for _, outputs in self.dense_layers().values())
        return self.vit_layers * tokens * (dense_outputs + self.vit_heads * tokens)

    def describe(self) -> str:
        return f"{NAME} ({self.vit_layers} blocks, {self.vit_width} wide)"
