"""What follows the backbone: pooling, hidden layers and the logits. Known without TensorFlow."""

import dataclasses
import re

from resnet.common.base.errors import UserError

LOGITS_VARIABLES = ("logits/kernel", "logits/bias")
ACTIVATIONS = ("relu", "gelu", "swish", "hard_swish", "tanh", "linear")
_LAYER = re.compile(
    rf"dense:(?P<units>[1-9][0-9]{{0,4}})(?::(?P<activation>{'|'.join(ACTIVATIONS)}))?"
    r"|rbf:(?P<centres>[1-9][0-9]{0,4})"
    r"|dropout:(?P<rate>0|0?\.[0-9]+)|batch_norm|layer_norm"
)


@dataclasses.dataclass(frozen=True)
class HeadLayer:
    kind: str
    units: int = 0
    activation: str = "relu"
    rate: float = 0.0


def parse_layer(text: str) -> HeadLayer:
    """Returns the layer that one entry of head_layers describes. Raises UserError if it describes none."""
    match = _LAYER.fullmatch(text.strip().lower())
    if match is None:
        raise UserError(
            f"head_layers has {text[:60]!r}. Each must be dense:UNITS, dense:UNITS:ACTIVATION, dropout:RATE with a "
            f"rate below 1, rbf:CENTRES, batch_norm or layer_norm. The activations are {', '.join(ACTIVATIONS)}."
        )
    return HeadLayer(
        kind=match.group().partition(":")[0],
        units=int(match["units"] or match["centres"] or 0),
        activation=match["activation"] or "relu",
        rate=float(match["rate"] or 0),
    )


@dataclasses.dataclass(frozen=True)
class Head:
    """The fields are the settings of the same names."""

    head_stages: tuple[int, ...] = (4,)
    head_pooling: str = "avg"
    head_layers: tuple[str, ...] = ()

    @property
    def layers(self) -> dict[str, HeadLayer]:
        """The hidden layers, by the names that they have in the network."""
        return {f"head{number}": parse_layer(text) for number, text in enumerate(self.head_layers, 1)}

    @property
    def has_kernel(self) -> bool:
        return any(parse_layer(text).kind == "rbf" for text in self.head_layers)

    def describe(self) -> str:
        pooling = f"{self.head_pooling} pooling"
        if self.head_stages != (4,):
            pooling += f" of stages {', '.join(map(str, self.head_stages))}"
        return ", ".join([pooling, *self.head_layers, "logits"])


def is_head_variable(name: str) -> bool:
    """Returns whether the variable is of the logits or of one of the head's hidden layers."""
    return bool(re.fullmatch(r"(logits|head[0-9]+)/\w+", name))
