"""The shape of each ResNet and the names of its layers, known without TensorFlow."""

import dataclasses
import math
from collections.abc import Iterator

BLOCKS_PER_STAGE = {
    10: (1, 1, 1, 1),
    14: (1, 1, 1, 1),
    18: (2, 2, 2, 2),
    26: (2, 2, 2, 2),
    34: (3, 4, 6, 3),
    50: (3, 4, 6, 3),
    101: (3, 4, 23, 3),
    152: (3, 8, 36, 3),
    200: (3, 24, 36, 3),
    269: (3, 30, 48, 8),
    270: (4, 29, 53, 4),
    350: (4, 36, 72, 4),
    420: (4, 44, 87, 4),
}
WITHOUT_BOTTLENECKS = (10, 18, 34)
# Every network is cut into these, in this order. `backbone` is stage 4 with the pooling.
PARTS = ("stem", "stage1", "stage2", "stage3", "backbone", "head")
NORM_VARIABLES = {
    "bn_relu": ("gamma", "beta", "moving_mean", "moving_variance"),
    "evonorm_b0": ("gamma", "beta", "v", "moving_variance"),
    "evonorm_s0": ("gamma", "beta", "v"),
}
Shapes = dict[str, tuple[int, ...]]


@dataclasses.dataclass(frozen=True)
class Conv:
    name: str
    size: int
    inputs: int
    filters: int
    stride: int = 1
    has_bias: bool = False
    groups: int = 1
    is_along_channels: bool = False  # ECA's: it slides over the pooled channels.

    @property
    def shape(self) -> tuple[int, ...]:
        return self.size, 1 if self.is_along_channels else self.size, self.inputs // self.groups, self.filters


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
    pools_shortcut: bool
    excitation: tuple[Conv, ...]


@dataclasses.dataclass(frozen=True)
class Architecture:
    """A ResNet without its head. The fields are the settings of the same names."""

    resnet_depth: int
    pre_activation: bool = False
    resnet_variant: str = "tpu"
    norm_act_layer: str = "bn_relu"
    use_resnetd_stem: bool = False
    resnetd_shortcut: bool = False
    replace_stem_max_pool: bool = False
    se_ratio: float | None = None
    small_image_stem: bool = False
    width_multiplier: float = 1.0
    stem_channels: tuple[int, ...] = (32, 32, 64)
    cardinality: int = 1
    base_width: int = 64
    use_eca: bool = False

    @property
    def has_bottlenecks(self) -> bool:
        return self.resnet_depth not in WITHOUT_BOTTLENECKS

    @property
    def _stem_output(self) -> int:
        return self._width(self.stem_channels[2] if self.use_resnetd_stem else 64)

    def _width(self, filters: int) -> int:
        return max(round(filters * self.width_multiplier / 8), 1) * 8

    def stage_channels(self, stage: int) -> int:
        return self._width(32 * 2**stage) * (4 if self.has_bottlenecks else 1)

    @property
    def final_norm(self) -> Norm | None:
        return Norm("final_bn", self.stage_channels(4)) if self.pre_activation else None

    def stem(self) -> list[tuple[Conv, Norm | None]]:
        first, second = map(self._width, self.stem_channels[:2])
        full, stride = self._stem_output, 1 if self.small_image_stem else 2
        stem: list[tuple[Conv, Norm | None]] = []
        if self.use_resnetd_stem:
            stem.append((Conv("stem_conv1", 3, 3, first, stride), Norm("stem_bn1", first)))
            stem.append((Conv("stem_conv2", 3, first, second), Norm("stem_bn2", second)))
            last = Conv("stem_conv", 3, second, full)
        else:
            last = Conv("stem_conv", 3 if self.small_image_stem else 7, 3, full, stride)
        stem.append((last, None if self.pre_activation else Norm("stem_bn", full)))
        if self.replace_stem_max_pool:
            stem.append((Conv("stem_pool_conv", 3, full, full, 2), Norm("stem_pool_bn", full)))
        return stem

    @property
    def has_max_pool(self) -> bool:
        return not (self.replace_stem_max_pool or self.small_image_stem)

    def blocks(self) -> Iterator[Block]:
        channels = self._stem_output
        for stage, count in enumerate(BLOCKS_PER_STAGE[self.resnet_depth], 1):
            for index in range(1, count + 1):
                yield self._block(stage, index, channels)
                channels = self.stage_channels(stage)

    def _block(self, stage: int, index: int, inputs: int) -> Block:
        name, width, outputs = f"stage{stage}_block{index}", self._width(32 * 2**stage), self.stage_channels(stage)
        stride = 2 if stage > 1 and index == 1 else 1
        groups = self.cardinality if self.has_bottlenecks else 1
        if self.has_bottlenecks:
            width = max(width * self.base_width // 64, 1) * groups
            shapes = [(1, inputs, width, 1), (3, width, width, stride), (1, width, outputs, 1)]
        else:
            shapes = [(3, inputs, width, stride), (3, width, outputs, 1)]
        convs = tuple(Conv(f"{name}_conv{number}", *shape) for number, shape in enumerate(shapes, 1))
        convs = (convs[0], dataclasses.replace(convs[1], groups=groups), *convs[2:])
        norms = tuple(
            Norm(f"{name}_bn{number}", conv.inputs if self.pre_activation else conv.filters)
            for number, conv in enumerate(convs, 1)
        )
        projects = index == 1 and (self.resnet_variant == "tpu" or inputs != outputs or stride > 1)
        pools = self.resnetd_shortcut and stride > 1
        shortcut = Conv(f"{name}_shortcut_conv", 1, inputs, outputs, 1 if pools else stride) if projects else None
        shortcut_norm = Norm(f"{name}_shortcut_bn", outputs) if projects and not self.pre_activation else None
        return Block(name, stage, index, convs, norms, shortcut, shortcut_norm, pools, self._excitation(name, outputs))

    def _excitation(self, name: str, channels: int) -> tuple[Conv, ...]:
        if self.use_eca:
            size = max(int((math.log2(channels) + 1) / 2) | 1, 3)
            return (Conv(f"{name}_eca", size, 1, 1, is_along_channels=True),)
        if not self.se_ratio:
            return ()
        squeezed = max(int(channels * self.se_ratio), 1)
        if self.resnet_variant == "timm":
            squeezed = max(int(channels * self.se_ratio + 4) // 8, 1) * 8
        return (
            Conv(f"{name}_se_reduce", 1, channels, squeezed, has_bias=True),
            Conv(f"{name}_se_expand", 1, squeezed, channels, has_bias=True),
        )

    def convs(self) -> list[Conv]:
        """In the order in which tensorflow/tpu numbers them."""
        inner = (conv for block in self.blocks() for conv in (block.shortcut, *block.convs, *block.excitation) if conv)
        return [*(conv for conv, _ in self.stem()), *inner]

    def norms(self) -> list[Norm]:
        """In the order in which tensorflow/tpu numbers them."""
        inner = (norm for block in self.blocks() for norm in (block.shortcut_norm, *block.norms))
        return [norm for norm in (*(norm for _, norm in self.stem()), *inner, self.final_norm) if norm]

    def variable_shapes(self, num_classes: int) -> Shapes:
        """With the plain head."""
        shapes: Shapes = {}
        for conv in self.convs():
            shapes[f"{conv.name}/kernel"] = conv.shape
            if conv.has_bias:
                shapes[f"{conv.name}/bias"] = (conv.filters,)
        kinds = NORM_VARIABLES[self.norm_act_layer]
        shapes |= {f"{norm.name}/{kind}": (norm.channels,) for norm in self.norms() for kind in kinds}
        return shapes | {"logits/kernel": (self.stage_channels(4), num_classes), "logits/bias": (num_classes,)}

    def activations(self, image_size: int) -> int:
        """The number of values that the convolutions put out for one image, and those that gating and EvoNorm add."""
        total, side = 0.0, float(image_size)
        for conv, _ in self.stem():
            side /= conv.stride
            total += side**2 * conv.filters
        side /= 2 if self.has_max_pool else 1
        for block in self.blocks():
            filters = sum(conv.filters for conv in (block.shortcut, *block.convs) if conv)
            filters += block.convs[-1].filters * bool(block.excitation)
            total += (side / 2 ** (block.stage - 1)) ** 2 * filters
        return int(total) * (1 if self.norm_act_layer == "bn_relu" else 2)

    def describe(self) -> str:
        resnet_d = (self.use_resnetd_stem, self.resnetd_shortcut, self.replace_stem_max_pool)
        is_rs = all(resnet_d) and bool(self.se_ratio)
        extras = {
            "ResNet-D stem": self.use_resnetd_stem and not is_rs,
            "ResNet-D shortcuts": self.resnetd_shortcut and not is_rs,
            "a convolution for the max-pool": self.replace_stem_max_pool and not is_rs,
            "squeeze-and-excitation": self.se_ratio and not is_rs,
            "efficient channel attention": self.use_eca,
            f"{self.cardinality}x{self.base_width}d": self.has_bottlenecks
            and (self.cardinality, self.base_width) != (1, 64),
            "stem for small images": self.small_image_stem,
            f"{self.width_multiplier:g} times as wide": self.width_multiplier != 1,
            self.norm_act_layer: self.norm_act_layer != "bn_relu",
        }
        name = f"{'pre-activation ' * self.pre_activation}ResNet{'-RS' * is_rs}-{self.resnet_depth}"
        listed = ", ".join(text for text, applies in extras.items() if applies)
        return f"{name} ({listed})" if listed else name
