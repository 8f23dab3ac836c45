"""Reads a functional Keras model: its calls in order, and its variables by name."""

import collections
from collections.abc import Iterator, Sequence
from typing import Any

import tensorflow as tf
import tf_keras


def calls(outputs: Sequence[Any]) -> list[Any]:
    """The Keras nodes behind `outputs`, each after those that it reads. Not recursive: ResNet-420 is too deep."""
    ordered, seen = [], set()
    stack = [(tensor.node, False) for tensor in outputs]
    while stack:
        node, is_ready = stack.pop()
        if is_ready:
            ordered.append(node)
        elif id(node) not in seen:
            seen.add(id(node))
            stack += [(node, True), *((tensor.node, False) for tensor in inputs_of(node))]
    return ordered


def inputs_of(node: Any) -> list[Any]:
    return [] if node.is_input else list(node.keras_inputs)


def leaves(layers: Sequence[tf_keras.layers.Layer], prefix: str = "") -> Iterator[tuple[str, tf_keras.layers.Layer]]:
    """Each layer with its name, which for one in a nested model is `model/layer`."""
    for layer in layers:
        if isinstance(layer, tf_keras.Model):
            yield from leaves(layer.layers, f"{prefix}{layer.name}/")
        else:
            yield prefix + layer.name, layer


def named_variables(layers: Sequence[tf_keras.layers.Layer]) -> dict[str, tf.Variable]:
    """Names each variable `layer/kind`, whatever scope or strategy it was made in."""
    variables = {}
    for name, layer in leaves(layers):
        uses = collections.Counter[str]()
        for variable in layer.weights:
            kind = variable.name.rpartition("/")[2].partition(":")[0]
            variables[f"{name}/{kind}_{uses[kind]}" if uses[kind] else f"{name}/{kind}"] = variable
            uses[kind] += 1
    return variables
