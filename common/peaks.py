"""The most that the devices can compute, and the most memory that this process has used."""

import dataclasses
import functools
import math
import sys
import time

import psutil
import tensorflow as tf

from resnet.common import machine, runtime, tpu_chips
from resnet.common.distribution import Devices

_LARGEST_SIDE, _PRODUCTS = 16384, 4


@dataclasses.dataclass(frozen=True)
class Peak:
    """FLOP/s of all the devices together, and where the figure comes from."""

    flops: float
    source: str


def _product_rate(side: int, dtype: str) -> float:
    matrix, best = tf.fill([side, side], tf.constant(0.5, dtype)), math.inf
    for _ in range(_PRODUCTS):
        started = time.perf_counter()
        tf.matmul(matrix, matrix)[0, 0].numpy()  # Reading a value waits for a GPU.
        best = min(best, time.perf_counter() - started)
    return 2 * side**3 / best


@functools.cache
def matrix_product_rate(device: str, dtype: str = "float32", thorough: bool = True) -> float:
    """The best of a few square products, in about half a second; or in a tenth, and up to 10% lower."""
    least_seconds = 0.03 if thorough else 0.004
    side = 1024
    with tf.device(device):
        while 2 * side**3 / (rate := _product_rate(side, dtype)) < least_seconds and side < _LARGEST_SIDE:
            side *= 2
    return rate


def compute(devices: Devices, precision: str, thorough: bool) -> Peak | None:
    if devices.kind == "TPU":
        chip = tpu_chips.CHIPS.get(devices.generation)
        return Peak(chip.flops / chip.devices * devices.replicas, "the chips' published rate") if chip else None
    if devices.kind == "GPU":
        return Peak(
            matrix_product_rate("/device:GPU:0", precision, thorough) * devices.replicas, "a large matrix product"
        )
    hosts = 1 if devices.is_one_process else devices.replicas  # Logical devices share one CPU.
    return Peak(
        matrix_product_rate(runtime.local_cpu(), "float32", thorough) * hosts,
        f"a matrix product on {machine.cores() * hosts} cores",
    )


def host_memory() -> int:
    if sys.platform == "win32":
        return psutil.Process().memory_info().peak_wset
    import resource

    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)


def device_memory(devices: Devices) -> int | None:
    """Of the first accelerator, where TensorFlow tells it."""
    if devices.kind == "CPU":
        return None
    try:
        return int(tf.config.experimental.get_memory_info(f"{devices.kind}:0")["peak"])
    except (ValueError, tf.errors.OpError):
        return None
