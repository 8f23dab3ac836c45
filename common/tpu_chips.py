"""What each generation of TPU chip has."""

import dataclasses


@dataclasses.dataclass(frozen=True)
class Chip:
    """`devices` is the replicas that one chip gives. `flops` (in bfloat16) and `bandwidth` (bytes) are per second."""

    devices: int
    memory_gib: int
    flops: float
    bandwidth: float

    @property
    def memory_per_device(self) -> int:
        return self.memory_gib * 2**30 // self.devices


CHIPS = {
    "v2": Chip(2, 16, 45e12, 600e9),
    "v3": Chip(2, 32, 123e12, 900e9),
    "v4": Chip(1, 32, 275e12, 1200e9),
    "v5e": Chip(1, 16, 197e12, 819e9),
    "v5p": Chip(1, 95, 459e12, 2765e9),
    "v6e": Chip(1, 32, 918e12, 1640e9),
}
