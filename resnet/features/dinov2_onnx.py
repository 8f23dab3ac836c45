"""DINOv2's pooled features through ONNX Runtime, whose int8 products are twice as fast on a CPU as TensorFlow's.

The graph is written straight from the weights, since converting the Keras model would take half a minute.
"""

from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import numpy as np

from resnet.catalog import sizes
from resnet.catalog.architecture import LAST_STAGE
from resnet.catalog.transformer import EPSILON, PATCH, Transformer
from resnet.common.base import machine, parallel
from resnet.common.storage.checkpoints import Arrays
from resnet.models.dinov2 import bicubic_matrix
from resnet.settings.params import Params

_OPSET = 17
_IR_VERSION = 8
_CONTRIB = "com.microsoft"
_LARGEST_WEIGHT = 63  # Without VNNI, the sum of two products of 8-bit numbers would overflow 16 bits.
_POOLINGS = {
    "avg": lambda patches: patches.mean(0),
    "max": lambda patches: patches.max(0),
    "dev": lambda patches: np.maximum(patches - patches.mean(0), 0).mean(0),
}


class _GraphWriter:
    """Collects the nodes and constants of the transformer's blocks. Each method returns its output's name."""

    def __init__(self, shape: Transformer, arrays: Arrays, int8: bool) -> None:
        self._shape = shape
        self._arrays = arrays
        self._int8 = int8
        self.nodes: list[Any] = []
        self.constants: list[Any] = []

    def _constant(self, array: np.ndarray) -> str:
        import onnx

        name = f"constant{len(self.constants)}"
        self.constants.append(onnx.numpy_helper.from_array(np.ascontiguousarray(array), name))
        return name

    def _node(self, kind: str, inputs: Sequence[str], **attributes: Any) -> str:
        import onnx

        name = f"output{len(self.nodes)}"
        self.nodes.append(onnx.helper.make_node(kind, inputs, [name], **attributes))
        return name

    def norm(self, tokens: str, layer: str) -> str:
        gamma = self._constant(self._arrays[f"{layer}/gamma"])
        beta = self._constant(self._arrays[f"{layer}/beta"])
        return self._node("LayerNormalization", [tokens, gamma, beta], epsilon=EPSILON)

    def _dense(self, tokens: str, layer: str, factors: np.ndarray | float = 1.0) -> str:
        kernel = self._arrays[f"{layer}/kernel"] * factors
        bias = self._constant(self._arrays[f"{layer}/bias"] * factors)
        if not self._int8:
            return self._node("Add", [self._node("MatMul", [tokens, self._constant(kernel)]), bias])
        scales = np.maximum(np.abs(kernel).max(0), 1e-12) / _LARGEST_WEIGHT
        rounded = np.round(kernel / scales).astype(np.int8)
        inputs = [tokens, self._constant(rounded), self._constant(scales), "", bias]
        return self._node("DynamicQuantizeMatMul", inputs, domain=_CONTRIB)

    def embedded(self, patches: str, added: np.ndarray) -> str:
        """It stays in float32: it is a small part of the work, and every later layer depends on it."""
        kernel = self._constant(self._arrays["patches/kernel"].reshape(-1, self._shape.vit_width))
        return self._node("Add", [self._node("MatMul", [patches, kernel]), self._constant(added)])

    def block(self, tokens: str, name: str) -> str:
        normed = self.norm(tokens, f"{name}_norm1")
        views = [self._dense(normed, f"{name}_{view}") for view in ("query", "key", "value")]
        attended = self._node("MultiHeadAttention", views, domain=_CONTRIB, num_heads=self._shape.vit_heads)
        projected = self._dense(attended, f"{name}_projection", self._arrays[f"{name}_scale1/factors"])
        tokens = self._node("Add", [tokens, projected])
        inner = self._dense(self.norm(tokens, f"{name}_norm2"), f"{name}_fc1")
        assert not self._shape.vit_swiglu, "the search's table has no such weights"
        inner = self._node("Gelu", [inner], domain=_CONTRIB)
        output = self._dense(inner, f"{name}_fc2", self._arrays[f"{name}_scale2/factors"])
        return self._node("Add", [tokens, output])


def _serialized_graph(
    shape: Transformer, arrays: Arrays, added: np.ndarray, stages: Sequence[int], int8: bool
) -> bytes:
    """Returns a graph from one image's patches to the tokens at the end of each of `stages`."""
    import onnx

    writer = _GraphWriter(shape, arrays, int8)
    tokens = writer.embedded("patches", added)
    ends = {}
    for number in range(1, shape.vit_layers + 1):
        tokens = writer.block(tokens, f"block{number}")
        ends[shape.stage_of(number)] = tokens
    ends[LAST_STAGE] = writer.norm(tokens, "final_norm")

    def described(name: str, width: int) -> Any:
        return onnx.helper.make_tensor_value_info(name, onnx.TensorProto.FLOAT, [1, len(added), width])

    outputs = [described(ends[stage], shape.vit_width) for stage in stages]
    graph = onnx.helper.make_graph(
        writer.nodes, "dinov2", [described("patches", PATCH * PATCH * 3)], outputs, writer.constants
    )
    opsets = [onnx.helper.make_opsetid("", _OPSET), onnx.helper.make_opsetid(_CONTRIB, 1)]
    return bytes(onnx.helper.make_model(graph, opset_imports=opsets, ir_version=_IR_VERSION).SerializeToString())


def _added_to_tokens(shape: Transformer, arrays: Arrays, rows: int, columns: int) -> np.ndarray:
    """Returns the class token and the patches' bias, each with its position."""
    width = shape.vit_width
    positions = arrays["tokens/positions"].reshape(-1, width)
    grid = positions[1:].reshape(shape.vit_grid, -1)
    grid = (bicubic_matrix(shape.vit_grid, rows) @ grid).reshape(rows, shape.vit_grid, width)
    grid = (bicubic_matrix(shape.vit_grid, columns) @ grid).reshape(-1, width)
    return np.concatenate([[arrays["tokens/class_token"] + positions[0]], grid + arrays["patches/bias"]])


class Dinov2Extractor:
    """Each core takes one image at a time, so that int8's ranges, and so the features, depend on no other image."""

    def __init__(self, params: Params, arrays: Arrays, int8: bool) -> None:
        import onnxruntime

        shape = params.as_a(Transformer)
        height, width = sizes.sides(params.image_size)
        self._grid = (height // PATCH, width // PATCH)
        self._poolings = params.head_pooling.split("_")
        self._mean = np.array(params.mean_rgb, np.float32) * 255
        self._deviation = np.array(params.stddev_rgb, np.float32) * 255
        added = _added_to_tokens(shape, arrays, *self._grid)
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = 1
        graph = _serialized_graph(shape, arrays, added, params.head_stages, int8)
        self._session = onnxruntime.InferenceSession(graph, options, ["CPUExecutionProvider"])

    def _patches(self, crop: np.ndarray) -> np.ndarray:
        """Returns the pixels of each patch, after a row of zeros in the class token's place."""
        rows, columns = self._grid
        normalized = (crop - self._mean) / self._deviation
        patches = normalized.reshape(rows, PATCH, columns, PATCH * 3).transpose(0, 2, 1, 3).reshape(rows * columns, -1)
        return np.pad(patches, [(1, 0), (0, 0)])[None]

    def _features(self, crop: np.ndarray) -> np.ndarray:
        """As in the Keras model, where the class token stands beside every patch and is pooled with it."""
        pooled = []
        for [tokens] in self._session.run(None, {"patches": self._patches(crop)}):
            for pooling in self._poolings:
                pooled.append(_POOLINGS[pooling](tokens[:1]))
                pooled.append(_POOLINGS[pooling](tokens[1:]))
        return np.concatenate(pooled)

    def __call__(self, crops: Iterable[np.ndarray]) -> Iterator[np.ndarray]:
        return parallel.ordered_map(self._features, crops, machine.cores())
