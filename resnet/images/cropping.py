"""`pipeline.preprocessing.fitted` with Pillow and NumPy, for exports that take pixels."""

from collections.abc import Mapping
from typing import Any

import numpy as np
from PIL import Image

from resnet.catalog import sizes

PADDING = 128
_FILTERS = {"antialiased_bicubic": Image.Resampling.BICUBIC, "antialiased_bilinear": Image.Resampling.BILINEAR}


def keys_kernel(distances: np.ndarray) -> np.ndarray:
    """Bicubic weights with a = -0.75."""
    far = np.abs(distances)
    return np.where(far <= 1, (1.25 * far - 2.25) * far**2 + 1, -0.75 * (((far - 5) * far + 8) * far - 4))


def _tpu_bicubic_rows(pixels: np.ndarray, size: int) -> np.ndarray:
    """TensorFlow 1's resize along the first axis, with no half-pixel centres."""
    at = np.arange(size) * len(pixels) / size
    taps = np.floor(at)[:, None] + np.arange(-1, 3)
    weights = keys_kernel(at[:, None] - taps)
    rows = pixels[taps.clip(0, len(pixels) - 1).astype(int)]
    return np.asarray(np.einsum("rt,rt...->r...", weights.astype(np.float32), rows))


def _resized(image: Image.Image, height: int, width: int, method: str) -> np.ndarray:
    if method in _FILTERS:
        return np.asarray(image.resize((width, height), _FILTERS[method]))
    pixels = _tpu_bicubic_rows(_tpu_bicubic_rows(np.asarray(image), height).swapaxes(0, 1), width).swapaxes(0, 1)
    return np.asarray(pixels.round().clip(0, 255), np.uint8)


def _middle(image: Image.Image, height: int, width: int, method: str, fraction: float) -> np.ndarray:
    if method not in _FILTERS:
        own = np.array(image.size, np.float32)
        largest = np.minimum(own, own[::-1] * np.array([width / height, height / width], np.float32))
        across, down = np.maximum((np.float32(fraction) * largest).astype(int), 1).tolist()
        left, top = (image.width - across + 1) // 2, (image.height - down + 1) // 2
        return _resized(image.crop((left, top, left + across, top + down)), height, width, method)
    edges = []
    for length, kept in zip(image.size, (width, height), strict=True):  # Only the part that is kept is computed.
        whole = max(length * int(height / fraction) // image.height, length * int(width / fraction) // image.width)
        first = round((whole - kept) / 2)
        edges.append((first * length / whole, min((first + kept) * length / whole, length)))
    (left_edge, right_edge), (top_edge, bottom_edge) = edges
    return np.asarray(image.resize((width, height), _FILTERS[method], (left_edge, top_edge, right_edge, bottom_edge)))


def fitted(image: Image.Image, preprocessing: Mapping[str, Any]) -> np.ndarray:
    (height, width), method = sizes.sides(preprocessing["image_size"]), preprocessing["eval_resize"]
    if (mode := preprocessing.get("resize_mode", "crop")) == "crop":
        return _middle(image, height, width, method, preprocessing["eval_crop_fraction"])
    rows, columns = height, width
    if mode == "pad":
        rows = max(min(height, image.height * width // image.width), 1)
        columns = max(min(width, image.width * height // image.height), 1)
    margins = [(spare // 2, (spare + 1) // 2) for spare in (height - rows, width - columns, 0)]
    return np.pad(_resized(image, rows, columns, method), margins, constant_values=PADDING)
