"""The centre crop of `pipeline.preprocessing` with Pillow and NumPy, for exports that take pixels."""

import math
from collections.abc import Mapping
from typing import Any

import numpy as np
from PIL import Image

_FILTERS = {"antialiased_bicubic": Image.Resampling.BICUBIC, "antialiased_bilinear": Image.Resampling.BILINEAR}


def _tpu_bicubic_rows(pixels: np.ndarray, size: int) -> np.ndarray:
    """TensorFlow 1's resize along the first axis: Keys's kernel with a = -0.75, and no half-pixel centres."""
    at = np.arange(size) * len(pixels) / size
    taps = np.floor(at)[:, None] + np.arange(-1, 3)
    far = np.abs(at[:, None] - taps)
    weights = np.where(far <= 1, (1.25 * far - 2.25) * far**2 + 1, -0.75 * (((far - 5) * far + 8) * far - 4))
    rows = pixels[taps.clip(0, len(pixels) - 1).astype(int)]
    return np.asarray(np.einsum("rt,rt...->r...", weights.astype(np.float32), rows))


def center_crop(image: Image.Image, preprocessing: Mapping[str, Any]) -> np.ndarray:
    size, fraction, (width, height) = preprocessing["image_size"], preprocessing["eval_crop_fraction"], image.size
    if preprocessing["eval_resize"] not in _FILTERS:
        side = max(int(np.float32(fraction) * np.float32(min(image.size))), 1)
        left, top = (width - side + 1) // 2, (height - side + 1) // 2
        pixels = _tpu_bicubic_rows(np.asarray(image)[top : top + side, left : left + side], size)
        pixels = _tpu_bicubic_rows(pixels.swapaxes(0, 1), size).swapaxes(0, 1)
        return np.asarray(pixels.round().clip(0, 255), np.uint8)
    edges = []
    for length in image.size:  # The short side is resized, then the middle is kept. Only that part is computed.
        scaled = math.floor(length * int(size / fraction) / min(image.size))
        first = round((scaled - size) / 2)
        edges.append((first * length / scaled, min((first + size) * length / scaled, length)))
    (left_edge, right_edge), (top_edge, bottom_edge) = edges
    box = (left_edge, top_edge, right_edge, bottom_edge)
    return np.asarray(image.resize((size, size), _FILTERS[preprocessing["eval_resize"]], box))
