"""Chooses the devices of a run."""

import dataclasses

import tensorflow as tf

from resnet.common import machine


@dataclasses.dataclass(frozen=True)
class Devices:
    """`kind` is CPU, GPU or TPU; `memory` is that of one replica, in bytes."""

    kind: str
    strategy: tf.distribute.Strategy
    memory: int
    is_chief: bool = True
    is_one_process: bool = True

    @property
    def replicas(self) -> int:
        return int(self.strategy.num_replicas_in_sync)

    def describe(self) -> str:
        return f"CPU, {machine.cores()} cores" if self.kind == "CPU" else f"{self.replicas} {self.kind}"


def choose() -> Devices:
    if tf.config.list_physical_devices("GPU"):
        return Devices("GPU", tf.distribute.get_strategy(), 8 * 2**30)
    return Devices("CPU", tf.distribute.get_strategy(), machine.total_memory())
