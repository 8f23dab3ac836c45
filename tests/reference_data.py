"""The inputs behind the figures in tests/reference."""

import zlib
from pathlib import Path

import numpy as np
import tensorflow as tf

from tests.helpers import read_json

TPU = read_json(Path(__file__).parent / "reference" / "tensorflow_tpu.json")
TIMM = read_json(Path(__file__).parent / "reference" / "timm.json")
TIMM_METHODS = read_json(Path(__file__).parent / "reference" / "timm_methods.json")
IMAGES = np.random.RandomState(0).randint(0, 256, (8, 64, 64, 3)).astype(np.uint8)


def seeded_weight(name, shape):
    random, kind = np.random.RandomState(zlib.crc32(name.encode())), name.rpartition("/")[2]
    if kind == "kernel":
        values = random.standard_normal(shape) / np.sqrt(np.prod(shape[:-1]))
    elif kind in ("gamma", "moving_variance"):
        values = random.uniform(0.5, 1.5, shape)
    else:
        values = 0.1 * random.standard_normal(shape)
    return values.astype(np.float32)


def tf1_arrays(network, classes=10):
    shapes = TPU["networks"][network]["variables"]
    shapes = shapes | {"dense/kernel": [shapes["dense/kernel"][0], classes], "dense/bias": [classes]}
    return {name: seeded_weight(name, shape) for name, shape in shapes.items()}


def write_tf1_checkpoint(folder, arrays):
    """With the step, a slot and an average beside the weights, as real ones have."""
    extras = {f"dense/bias/{kind}": arrays["dense/bias"] + 9 for kind in ("Momentum", "ExponentialMovingAverage")}
    arrays = arrays | extras | {"global_step": np.int64(112603)}
    prefix = str(folder / "model.ckpt-112603")
    folder.mkdir(parents=True, exist_ok=True)
    tensors = [tf.constant(array) for array in arrays.values()]
    tf.raw_ops.SaveV2(prefix=prefix, tensor_names=list(arrays), shape_and_slices=[""] * len(arrays), tensors=tensors)
    return prefix
