"""Floating-point operations: those of a graph's convolutions and matrix products, and the most that devices can do."""

import functools
import math
import re
import time
from collections.abc import Callable, Iterable
from typing import Any

import tensorflow as tf

from resnet.common.devices.facts import CHIPS, Devices

_CONVOLUTIONS = ("Conv2D", "DepthwiseConv2dNative")
_LARGEST_SIDE, _PRODUCTS = 16384, 4
Product = Callable[[int, str], Callable[[], object]]  # For a side and a type: makes one square product, and waits.


def counted_as(flops: int) -> Any:
    """A scope in which each matrix product, and each of its gradients, stands for so much work."""
    return tf.name_scope(f"counted_as_{flops}")


def _size(tensor: tf.Tensor) -> int:
    return tensor.shape.num_elements() or 0


def _of_one(op: tf.Operation) -> int:
    kind, _, gradient = op.type.partition("Backprop")
    if kind in _CONVOLUTIONS:
        kernel = op.outputs[0] if gradient == "Filter" else op.inputs[1]
        outputs = op.inputs[2] if gradient else op.outputs[0]
        if not (_size(outputs) and _size(kernel)):
            return 0
        channels = outputs.shape[1 if op.get_attr("data_format") == b"NCHW" else 3]
        return 2 * _size(outputs) // channels * _size(kernel)
    if op.type in ("MatMul", "BatchMatMulV2", "BatchMatMulV3") and _size(op.inputs[0]):
        if scope := re.search(r"counted_as_(\d+)", op.name):
            return int(scope[1])
        is_transposed = op.get_attr("transpose_a" if op.type == "MatMul" else "adj_x")
        return 2 * _size(op.outputs[0]) * op.inputs[0].shape[-2 if is_transposed else -1]
    return 0


def _needed_for(results: Iterable[tf.Tensor]) -> set[tf.Operation]:
    """A graph also holds gradients that nothing reads, such as that of the images."""
    needed, waiting = set(), [tensor.op for tensor in results]
    while waiting:
        if (op := waiting.pop()) not in needed:
            needed.add(op)
            waiting += [tensor.op for tensor in op.inputs]
    return needed


def behind(results: Iterable[tf.Tensor], device: str) -> float:
    """The work that `results` need on one device. A multiplication and an addition are two operations."""
    return math.fsum(_of_one(op) for op in _needed_for(results) if op.device == device)


def _rate(product: Callable[[], object], side: int) -> float:
    best = math.inf
    for _ in range(_PRODUCTS):
        started = time.perf_counter()
        product()
        best = min(best, time.perf_counter() - started)
    return 2 * side**3 / best


@functools.cache
def matrix_product_rate(product: Product, dtype: str, thorough: bool) -> float:
    """The best of a few square products, in about half a second; or in a tenth, and up to 10% lower."""
    side, least_seconds = 1024, 0.03 if thorough else 0.004
    while 2 * side**3 / (rate := _rate(product(side, dtype), side)) < least_seconds and side < _LARGEST_SIDE:
        side *= 2
    return rate


def peak(devices: Devices, product: Product, precision: str, thorough: bool) -> tuple[float | None, str]:
    """FLOP/s of all the devices together, and where the figure comes from."""
    if devices.kind == "TPU":
        chip = CHIPS.get(devices.generation)
        return (chip.flops / chip.devices * devices.replicas, "the chips' published rate") if chip else (None, "")
    if devices.kind == "GPU":
        return matrix_product_rate(product, precision, thorough) * devices.replicas, "a large matrix product"
    hosts = 1 if devices.is_one_process else devices.replicas  # Logical devices share one CPU.
    rate = matrix_product_rate(product, "float32", thorough)
    return rate * hosts, f"a matrix product on {devices.cores * hosts} cores"
