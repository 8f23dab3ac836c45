"""The shape of each ResNet and the names of its layers, known without TensorFlow."""

import dataclasses
import math
from collections.abc import Iterator, Sequence

from resnet.common.base.errors import UserError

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
BATCH_NORM_EPSILON = 1e-5
LAST_STAGE = PARTS.index("backbone")
NORM_VARIABLES = {
    "bn_relu": ("gamma", "beta", "moving_mean", "moving_variance"),
    "evonorm_b0": ("gamma", "beta", "v", "moving_variance"),
    "evonorm_s0": ("gamma", "beta", "v"),
}
Shapes = dict[str, tuple[int, ...]]
_USUAL_BASE_WIDTH = 64
_BOTTLENECK_EXPANSION = 4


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
        """Of its kernel: height, width, inputs and filters."""
        width = 1 if self.is_along_channels else self.size
        return self.size, width, self.inputs // self.groups, self.filters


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
    def has_batch_norm(self) -> bool:
        """Whether it keeps statistics of batches, as EvoNorm B0 does too."""
        return self.norm_act_layer != "evonorm_s0"

    @property
    def has_max_pool(self) -> bool:
        return not (self.replace_stem_max_pool or self.small_image_stem)

    @property
    def final_norm(self) -> Norm | None:
        """The norm after the last block, which only a pre-activation ResNet has."""
        return Norm("final_bn", self.stage_channels(LAST_STAGE)) if self.pre_activation else None

    def check(self, image_sides: Sequence[int]) -> None:
        """Raises UserError if its settings do not go together. It takes images of any size."""
        if self.use_eca and self.se_ratio:
            raise UserError("use_eca takes the place of squeeze-and-excitation. Drop it, or se_ratio.")
        if self.norm_act_layer != "bn_relu" and not self.pre_activation:
            raise UserError(f"norm_act_layer={self.norm_act_layer} needs --pre_activation.")

    def _scaled(self, filters: int) -> int:
        """Returns the filters times width_multiplier, as a multiple of 8."""
        return max(round(filters * self.width_multiplier / 8), 1) * 8

    @property
    def _stem_outputs(self) -> int:
        return self._scaled(self.stem_channels[2] if self.use_resnetd_stem else 64)

    def _stage_width(self, stage: int) -> int:
        return self._scaled(32 * 2**stage)

    def stage_channels(self, stage: int) -> int:
        """Returns the channels that each block of a stage puts out."""
        expansion = _BOTTLENECK_EXPANSION if self.has_bottlenecks else 1
        return self._stage_width(stage) * expansion

    def stem(self) -> list[tuple[Conv, Norm | None]]:
        """Returns the stem's convolutions, each with the norm after it, if it has one."""
        outputs = self._stem_outputs
        stride = 1 if self.small_image_stem else 2
        stem: list[tuple[Conv, Norm | None]] = []
        if self.use_resnetd_stem:
            first = self._scaled(self.stem_channels[0])
            second = self._scaled(self.stem_channels[1])
            stem.append((Conv("stem_conv1", size=3, inputs=3, filters=first, stride=stride), Norm("stem_bn1", first)))
            stem.append((Conv("stem_conv2", size=3, inputs=first, filters=second), Norm("stem_bn2", second)))
            last = Conv("stem_conv", size=3, inputs=second, filters=outputs)
        else:
            last = Conv("stem_conv", size=3 if self.small_image_stem else 7, inputs=3, filters=outputs, stride=stride)
        stem.append((last, None if self.pre_activation else Norm("stem_bn", outputs)))
        if self.replace_stem_max_pool:
            pooling = Conv("stem_pool_conv", size=3, inputs=outputs, filters=outputs, stride=2)
            stem.append((pooling, Norm("stem_pool_bn", outputs)))
        return stem

    def blocks(self) -> Iterator[Block]:
        """Yields the residual blocks in order."""
        channels = self._stem_outputs
        for stage, count in enumerate(BLOCKS_PER_STAGE[self.resnet_depth], 1):
            for index in range(1, count + 1):
                yield self._block(stage, index, channels)
                channels = self.stage_channels(stage)

    def _branch(self, name: str, stage: int, inputs: int, stride: int) -> tuple[Conv, ...]:
        """Returns the convolutions of a block's residual branch."""
        width = self._stage_width(stage)
        outputs = self.stage_channels(stage)
        if not self.has_bottlenecks:
            return (
                Conv(f"{name}_conv1", size=3, inputs=inputs, filters=width, stride=stride),
                Conv(f"{name}_conv2", size=3, inputs=width, filters=outputs),
            )
        width = max(width * self.base_width // _USUAL_BASE_WIDTH, 1) * self.cardinality
        return (
            Conv(f"{name}_conv1", size=1, inputs=inputs, filters=width),
            Conv(f"{name}_conv2", size=3, inputs=width, filters=width, stride=stride, groups=self.cardinality),
            Conv(f"{name}_conv3", size=1, inputs=width, filters=outputs),
        )

    def _block(self, stage: int, index: int, inputs: int) -> Block:
        name = f"stage{stage}_block{index}"
        outputs = self.stage_channels(stage)
        stride = 2 if stage > 1 and index == 1 else 1
        convs = self._branch(name, stage, inputs, stride)
        norms = tuple(
            Norm(f"{name}_bn{number}", conv.inputs if self.pre_activation else conv.filters)
            for number, conv in enumerate(convs, 1)
        )
        pools_shortcut = self.resnetd_shortcut and stride > 1
        shortcut = None
        shortcut_norm = None
        # tensorflow/tpu projects the shortcut of each stage's first block, even where its shape stays.
        if index == 1 and (self.resnet_variant == "tpu" or inputs != outputs or stride > 1):
            shortcut_stride = 1 if pools_shortcut else stride
            shortcut = Conv(f"{name}_shortcut_conv", size=1, inputs=inputs, filters=outputs, stride=shortcut_stride)
            if not self.pre_activation:
                shortcut_norm = Norm(f"{name}_shortcut_bn", outputs)
        excitation = self._excitation(name, outputs)
        return Block(name, stage, index, convs, norms, shortcut, shortcut_norm, pools_shortcut, excitation)

    def _excitation(self, name: str, channels: int) -> tuple[Conv, ...]:
        """Returns the convolutions that gate a block's channels: ECA's one, squeeze-and-excitation's two, or none."""
        if self.use_eca:
            odd_size = int((math.log2(channels) + 1) / 2) | 1
            return (Conv(f"{name}_eca", size=max(odd_size, 3), inputs=1, filters=1, is_along_channels=True),)
        if not self.se_ratio:
            return ()
        if self.resnet_variant == "timm":  # It rounds to a multiple of 8.
            squeezed = max(int(channels * self.se_ratio + 4) // 8, 1) * 8
        else:
            squeezed = max(int(channels * self.se_ratio), 1)
        return (
            Conv(f"{name}_se_reduce", size=1, inputs=channels, filters=squeezed, has_bias=True),
            Conv(f"{name}_se_expand", size=1, inputs=squeezed, filters=channels, has_bias=True),
        )

    def convs(self) -> list[Conv]:
        """Returns every convolution, in the order in which tensorflow/tpu numbers them."""
        convs = [conv for conv, _ in self.stem()]
        for block in self.blocks():
            if block.shortcut:
                convs.append(block.shortcut)
            convs += block.convs
            convs += block.excitation
        return convs

    def norms(self) -> list[Norm]:
        """Returns every norm, in the order in which tensorflow/tpu numbers them."""
        norms = [norm for _, norm in self.stem() if norm]
        for block in self.blocks():
            if block.shortcut_norm:
                norms.append(block.shortcut_norm)
            norms += block.norms
        if self.final_norm:
            norms.append(self.final_norm)
        return norms

    def variable_shapes(self, num_classes: int) -> Shapes:
        """Returns the shape of each variable by its name, with the plain head."""
        shapes: Shapes = {}
        for conv in self.convs():
            shapes[f"{conv.name}/kernel"] = conv.shape
            if conv.has_bias:
                shapes[f"{conv.name}/bias"] = (conv.filters,)
        for norm in self.norms():
            for kind in NORM_VARIABLES[self.norm_act_layer]:
                shapes[f"{norm.name}/{kind}"] = (norm.channels,)
        shapes["logits/kernel"] = (self.stage_channels(LAST_STAGE), num_classes)
        shapes["logits/bias"] = (num_classes,)
        return shapes

    def activations(self, image_size: int) -> int:
        """Returns how many values the convolutions put out for one image, with those that gating and EvoNorm add."""
        total = 0.0
        side = float(image_size)
        for conv, _ in self.stem():
            side /= conv.stride
            total += side**2 * conv.filters
        if self.has_max_pool:
            side /= 2
        for block in self.blocks():
            filters = sum(conv.filters for conv in block.convs)
            if block.shortcut:
                filters += block.shortcut.filters
            if block.excitation:
                filters += block.convs[-1].filters
            block_side = side / 2 ** (block.stage - 1)
            total += block_side**2 * filters
        return int(total) if self.norm_act_layer == "bn_relu" else 2 * int(total)

    def describe(self) -> str:
        """Returns its name for users, such as `ResNet-50 (squeeze-and-excitation)`."""
        parts_of_rs = {
            "ResNet-D stem": self.use_resnetd_stem,
            "ResNet-D shortcuts": self.resnetd_shortcut,
            "a convolution for the max-pool": self.replace_stem_max_pool,
            "squeeze-and-excitation": bool(self.se_ratio),
        }
        if all(parts_of_rs.values()):
            name = f"ResNet-RS-{self.resnet_depth}"
            extras = []
        else:
            name = f"ResNet-{self.resnet_depth}"
            extras = [text for text, is_present in parts_of_rs.items() if is_present]
        if self.pre_activation:
            name = f"pre-activation {name}"
        if self.use_eca:
            extras.append("efficient channel attention")
        if self.has_bottlenecks and (self.cardinality != 1 or self.base_width != _USUAL_BASE_WIDTH):
            extras.append(f"{self.cardinality}x{self.base_width}d")
        if self.small_image_stem:
            extras.append("stem for small images")
        if self.width_multiplier != 1:
            extras.append(f"{self.width_multiplier:g} times as wide")
        if self.norm_act_layer != "bn_relu":
            extras.append(self.norm_act_layer)
        return f"{name} ({', '.join(extras)})" if extras else name
