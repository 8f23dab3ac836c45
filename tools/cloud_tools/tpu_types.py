"""The names by which TPUs are rented."""

import dataclasses
import re

from resnet.common.base.errors import UserError
from resnet.common.devices.facts import CHIPS, Chip

_CHIPS_PER_HOST = 4


@dataclasses.dataclass(frozen=True)
class _Generation:
    units_per_chip: int  # The number in a type's name counts these: a v2-8 has four chips.
    host_topology: str  # The compiler's name for one host.
    runtime_version: str  # The VM's software.


_GENERATIONS = {
    "v2": _Generation(2, "v2:2x2", "tpu-ubuntu2204-base"),
    "v3": _Generation(2, "v3:2x2", "tpu-ubuntu2204-base"),
    "v4": _Generation(2, "v4:2x2x1", "tpu-ubuntu2204-base"),
    "v5e": _Generation(1, "v5e:2x2", "v2-alpha-tpuv5-lite"),
    "v5p": _Generation(2, "v5:2x2x1", "v2-alpha-tpuv5"),
    "v6e": _Generation(1, "v6e:2x2", "v2-alpha-tpuv6e"),
}


@dataclasses.dataclass(frozen=True)
class TpuType:
    generation: str
    chips: int

    @property
    def name(self) -> str:
        """As gcloud spells it."""
        prefix = "v5litepod" if self.generation == "v5e" else self.generation
        units = self.chips * _GENERATIONS[self.generation].units_per_chip
        return f"{prefix}-{units}"

    @property
    def chip(self) -> Chip:
        return CHIPS[self.generation]

    @property
    def replicas(self) -> int:
        return self.chips * self.chip.devices

    @property
    def hosts(self) -> int:
        if self.generation in ("v5e", "v6e") and self.chips <= 8:
            return 1
        return self.chips // _CHIPS_PER_HOST

    @property
    def one_host(self) -> "TpuType":
        """The type that `topology` describes."""
        return TpuType(self.generation, _CHIPS_PER_HOST)

    @property
    def topology(self) -> str:
        return _GENERATIONS[self.generation].host_topology

    @property
    def runtime_version(self) -> str:
        return _GENERATIONS[self.generation].runtime_version


def parse(text: str) -> TpuType:
    """Returns the type that a name such as v2-8 stands for. Raises UserError if there is none."""
    name = text.strip().lower().replace("v5litepod", "v5e")
    match = re.fullmatch(r"(?P<generation>\w+)-(?P<units>[1-9]\d{0,4})", name, re.ASCII)
    if match and match["generation"] in _GENERATIONS:
        units = int(match["units"])
        units_per_chip = _GENERATIONS[match["generation"]].units_per_chip
        is_whole_hosts = units % (units_per_chip * _CHIPS_PER_HOST) == 0
        is_single_chip = units == units_per_chip == 1
        if is_whole_hosts or is_single_chip:
            return TpuType(match["generation"], chips=units // units_per_chip)
    raise UserError(f"{text!r} is not a TPU type. Types look like v2-8, v3-32, v4-8, v5litepod-4, v5p-8 and v6e-8.")
