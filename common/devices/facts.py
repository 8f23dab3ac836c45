"""What is known of the devices of a run, and of each generation of TPU chip. It needs no TensorFlow."""

import dataclasses

from resnet.common.base import machine, runtime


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
    "tpu7x": Chip(2, 192, 2307e12, 7380e9),
}


@dataclasses.dataclass(frozen=True)
class Devices:
    """`kind` is CPU, GPU or TPU; `memory` is that of one replica, in bytes. The last three describe this host."""

    kind: str
    replicas: int
    memory: int
    fastest_precision: str = "float32"
    is_chief: bool = True
    is_one_process: bool = True
    generation: str = ""  # Of a TPU, where it is known.
    remote_hosts: tuple[str, ...] = ()
    engine: str = "tensorflow"
    engine_reason: str = ""
    cores: int = dataclasses.field(default_factory=machine.cores)
    free_memory: int = dataclasses.field(default_factory=machine.available_memory)
    has_onednn: bool = dataclasses.field(default_factory=runtime.uses_onednn)

    @property
    def is_remote_tpu(self) -> bool:
        return bool(self.remote_hosts)

    def describe(self) -> str:
        one = f"CPU, {self.cores} cores" if self.kind == "CPU" else self.kind
        return one if self.replicas == 1 else f"{self.replicas} {self.kind} replicas"

    def describe_engine(self) -> str:
        return f"{'JAX' if self.engine == 'jax' else 'TensorFlow'}, {self.engine_reason}"
