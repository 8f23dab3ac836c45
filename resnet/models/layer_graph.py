"""Reads a functional Keras model: its calls in order, and its variables by name."""

import collections
from collections.abc import Iterator, Sequence
from typing import Any

import tensorflow as tf
import tf_keras


def calls(outputs: Sequence[Any]) -> list[Any]:
    """Returns the Keras nodes behind `outputs`, each after those that it reads.

    It is not recursive, because ResNet-420 is too deep for that.
    """
    ordered = []
    seen = set()
    stack = [(tensor.node, False) for tensor in outputs]
    while stack:
        node, inputs_are_done = stack.pop()
        if inputs_are_done:
            ordered.append(node)
        elif id(node) not in seen:
            seen.add(id(node))
            stack.append((node, True))
            stack.extend((tensor.node, False) for tensor in inputs_of(node))
    return ordered


def inputs_of(node: Any) -> list[Any]:
    """Returns the tensors that a node reads."""
    return [] if node.is_input else list(node.keras_inputs)


def is_nested_graph(layer: Any) -> bool:
    """Returns whether a layer is a model with a graph that can be read. A subclassed model has none."""
    return isinstance(layer, tf_keras.Model) and bool(getattr(layer, "inputs", None))


def leaves(layers: Sequence[tf_keras.layers.Layer], prefix: str = "") -> Iterator[tuple[str, tf_keras.layers.Layer]]:
    """Yields each layer with its name, which for one in a nested model is `model/layer`."""
    for layer in layers:
        if isinstance(layer, tf_keras.Model):
            yield from leaves(layer.layers, f"{prefix}{layer.name}/")
        else:
            yield prefix + layer.name, layer


def kind_of(variable_name: str) -> str:
    """Returns the last part of a variable's name, such as `kernel`."""
    return variable_name.rpartition("/")[2]


def named_variables(layers: Sequence[tf_keras.layers.Layer]) -> dict[str, tf.Variable]:
    """Returns the variables by `layer/kind`, whatever scope or strategy they were made in.

    A layer's second variable of one kind is `layer/kind_1`.
    """
    variables = {}
    for layer_name, layer in leaves(layers):
        uses = collections.Counter[str]()
        for variable in layer.weights:
            kind = kind_of(variable.name).partition(":")[0]
            suffix = f"_{uses[kind]}" if uses[kind] else ""
            variables[f"{layer_name}/{kind}{suffix}"] = variable
            uses[kind] += 1
    return variables
