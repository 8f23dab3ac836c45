"""The shape of each ResNet and the names of its layers, known without TensorFlow."""

import dataclasses
from collections.abc import Iterator

BLOCKS_PER_STAGE = {
    18: (2, 2, 2, 2),
    34: (3, 4, 6, 3),
    50: (3, 4, 6, 3),
    101: (3, 4, 23, 3),
    152: (3, 8, 36, 3),
    200: (3, 24, 36, 3),
}
STEM_FILTERS = 64
HEAD_VARIABLES = ("logits/kernel", "logits/bias")
BATCH_NORM_VARIABLES = ("gamma", "beta", "moving_mean", "moving_variance")


@dataclasses.dataclass(frozen=True)
class Conv:
    name: str
    size: int
    inputs: int
    filters: int
    stride: int = 1


@dataclasses.dataclass(frozen=True)
class Norm:
    name: str
    channels: int


@dataclasses.dataclass(frozen=True)
class Block:
    """A residual block. `norms[i]` comes after `convs[i]`, or before it with pre-activation."""

    name: str
    stage: int
    index: int
    convs: tuple[Conv, ...]
    norms: tuple[Norm, ...]
    shortcut: Conv | None
    shortcut_norm: Norm | None


@dataclasses.dataclass(frozen=True)
class Architecture:
    """Its fields are the settings of the same names."""

    resnet_depth: int
    pre_activation: bool = False
    resnet_variant: str = "tpu"

    stem = Conv("stem_conv", 7, 3, STEM_FILTERS, 2)

    @property
    def features(self) -> int:
        return 2048 if self.resnet_depth >= 50 else 512

    @property
    def outer_norm(self) -> Norm:
        """The batch norm outside the blocks: after the stem, or after the last block with pre-activation."""
        return Norm("final_bn", self.features) if self.pre_activation else Norm("stem_bn", STEM_FILTERS)

    def blocks(self) -> Iterator[Block]:
        channels = STEM_FILTERS
        for stage, count in enumerate(BLOCKS_PER_STAGE[self.resnet_depth], 1):
            for index in range(1, count + 1):
                block = self._block(stage, index, channels)
                channels = block.convs[-1].filters
                yield block

    def _block(self, stage: int, index: int, inputs: int) -> Block:
        name, width = f"stage{stage}_block{index}", STEM_FILTERS * 2 ** (stage - 1)
        stride = 2 if stage > 1 and index == 1 else 1
        if self.resnet_depth >= 50:
            shapes = [(1, inputs, width, 1), (3, width, width, stride), (1, width, 4 * width, 1)]
        else:
            shapes = [(3, inputs, width, stride), (3, width, width, 1)]
        convs = tuple(Conv(f"{name}_conv{number}", *shape) for number, shape in enumerate(shapes, 1))
        norms = tuple(
            Norm(f"{name}_bn{number}", conv.inputs if self.pre_activation else conv.filters)
            for number, conv in enumerate(convs, 1)
        )
        outputs = convs[-1].filters
        projects = index == 1 and (self.resnet_variant == "tpu" or inputs != outputs)
        shortcut = Conv(f"{name}_shortcut_conv", 1, inputs, outputs, stride) if projects else None
        shortcut_norm = Norm(f"{name}_shortcut_bn", outputs) if projects and not self.pre_activation else None
        return Block(name, stage, index, convs, norms, shortcut, shortcut_norm)

    def convs(self) -> list[Conv]:
        """In the order in which tensorflow/tpu numbers them."""
        return [self.stem, *(conv for block in self.blocks() for conv in (block.shortcut, *block.convs) if conv)]

    def norms(self) -> list[Norm]:
        """In the order in which tensorflow/tpu numbers them."""
        inner = [norm for block in self.blocks() for norm in (block.shortcut_norm, *block.norms) if norm]
        return [*inner, self.outer_norm] if self.pre_activation else [self.outer_norm, *inner]

    def variable_shapes(self, num_classes: int) -> dict[str, tuple[int, ...]]:
        shapes: dict[str, tuple[int, ...]] = {}
        shapes |= {f"{conv.name}/kernel": (conv.size, conv.size, conv.inputs, conv.filters) for conv in self.convs()}
        shapes |= {f"{norm.name}/{kind}": (norm.channels,) for norm in self.norms() for kind in BATCH_NORM_VARIABLES}
        return shapes | {"logits/kernel": (self.features, num_classes), "logits/bias": (num_classes,)}

    def activations(self, image_size: int) -> int:
        """The number of values that the convolutions put out for one image."""
        total = (image_size / 2) ** 2 * STEM_FILTERS
        for block in self.blocks():
            area = (image_size / 2 ** (block.stage + 1)) ** 2
            total += area * sum(conv.filters for conv in (block.shortcut, *block.convs) if conv)
        return int(total)
