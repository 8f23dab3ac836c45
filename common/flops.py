"""Counts the floating-point operations of the convolutions and matrix products in a graph."""

import math
import re
from collections.abc import Iterable
from typing import Any

import tensorflow as tf

_CONVOLUTIONS = ("Conv2D", "DepthwiseConv2dNative")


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
