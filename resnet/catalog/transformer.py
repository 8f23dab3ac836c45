"""The shape of a DINOv2 vision transformer, known without TensorFlow."""

import dataclasses

NAME, PATCH, EPSILON = "DINOv2", 14, 1e-6


@dataclasses.dataclass(frozen=True)
class Transformer:
    """The fields are the settings of the same names."""

    vit_layers: int = 12
    vit_width: int = 384
    vit_heads: int = 6
    vit_mlp_width: int = 1536
    vit_swiglu: bool = False
    vit_grid: int = 37

    def stage_of(self, block: int) -> int:
        """Blocks count from 1. A stage is a quarter of them."""
        return -(-4 * block // self.vit_layers)

    def dense_layers(self) -> dict[str, tuple[int, int]]:
        """The inputs and outputs of each in a block."""
        width, inner = self.vit_width, self.vit_mlp_width
        attention = dict.fromkeys(("query", "key", "value", "projection"), (width, width))
        return attention | {"fc1": (width, inner * (2 if self.vit_swiglu else 1)), "fc2": (inner, width)}

    def variable_shapes(self, num_classes: int) -> dict[str, tuple[int, ...]]:
        """With the plain head. Tokens and positions are flat, which spares them the weight decay."""
        width, vectors = self.vit_width, ["patches/bias", "tokens/class_token", "final_norm/gamma", "final_norm/beta"]
        shapes = {"patches/kernel": (PATCH, PATCH, 3, width), "tokens/positions": ((self.vit_grid**2 + 1) * width,)}
        for block in (f"block{number + 1}" for number in range(self.vit_layers)):
            vectors += [f"{block}_norm{n}/{kind}" for n in (1, 2) for kind in ("gamma", "beta")]
            vectors += [f"{block}_scale{n}/factors" for n in (1, 2)]
            for name, shape in self.dense_layers().items():
                shapes |= {f"{block}_{name}/kernel": shape, f"{block}_{name}/bias": shape[1:]}
        head = {"logits/kernel": (2 * width, num_classes), "logits/bias": (num_classes,)}
        return shapes | dict.fromkeys(vectors, (width,)) | head

    def activations(self, image_size: int) -> int:
        tokens = (image_size // PATCH) ** 2 + 1
        outputs = sum(count for _, count in self.dense_layers().values())
        return self.vit_layers * tokens * (outputs + self.vit_heads * tokens)

    def describe(self) -> str:
        return f"{NAME} ({self.vit_layers} blocks, {self.vit_width} wide)"
