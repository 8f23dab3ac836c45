"""The names by which TPUs are rented."""

import dataclasses
import re

from resnet.common.base.errors import UserError
from resnet.common.devices.facts import CHIPS, Chip

# For each generation: the units of its names in a chip, the compiler's name for one host, and the VM's software.
_GENERATIONS = {
    "v2": (2, "v2:2x2", "tpu-ubuntu2204-base"),
    "v3": (2, "v3:2x2", "tpu-ubuntu2204-base"),
    "v4": (2, "v4:2x2x1", "tpu-ubuntu2204-base"),
    "v5e": (1, "v5e:2x2", "v2-alpha-tpuv5-lite"),
    "v5p": (2, "v5:2x2x1", "v2-alpha-tpuv5"),
    "v6e": (1, "v6e:2x2", "v2-alpha-tpuv6e"),
}


@dataclasses.dataclass(frozen=True)
class TpuType:
    generation: str
    chips: int

    @property
    def name(self) -> str:
        """As gcloud spells it."""
        return f"{self.generation.replace('v5e', 'v5litepod')}-{self.chips * _GENERATIONS[self.generation][0]}"

    @property
    def chip(self) -> Chip:
        return CHIPS[self.generation]

    @property
    def replicas(self) -> int:
        return self.chips * self.chip.devices

    @property
    def hosts(self) -> int:
        return 1 if self.generation in ("v5e", "v6e") and self.chips <= 8 else self.chips // 4

    @property
    def topology(self) -> str:
        return _GENERATIONS[self.generation][1]

    @property
    def runtime_version(self) -> str:
        return _GENERATIONS[self.generation][2]


def parse(text: str) -> TpuType:
    match = re.fullmatch(r"(\w+)-([1-9]\d{0,4})", text.strip().lower().replace("v5litepod", "v5e"), re.ASCII)
    if match and match[1] in _GENERATIONS:
        units = _GENERATIONS[match[1]][0]
        chips, rest = divmod(int(match[2]), units)
        if not rest and (chips % 4 == 0 or chips == units == 1):
            return TpuType(match[1], chips)
    raise UserError(f"{text!r} is not a TPU type. Types look like v2-8, v3-32, v4-8, v5litepod-4, v5p-8 and v6e-8.")
