"""`pipeline.preprocessing.fitted` with Pillow and NumPy, for exports that take pixels."""

from collections.abc import Mapping
from typing import Any

import numpy as np
from PIL import Image

from resnet.catalog import sizes

PADDING = 128
_FILTERS = {"antialiased_bicubic": Image.Resampling.BICUBIC, "antialiased_bilinear": Image.Resampling.BILINEAR}


def keys_kernel(distances: np.ndarray) -> np.ndarray:
    """Returns the bicubic weights with a = -0.75."""
    x = np.abs(distances)
    near = (1.25 * x - 2.25) * x**2 + 1
    far = -0.75 * (((x - 5) * x + 8) * x - 4)
    return np.where(x <= 1, near, far)


def _tpu_bicubic_rows(pixels: np.ndarray, size: int) -> np.ndarray:
    """TensorFlow 1's resize along the first axis, with no half-pixel centres."""
    positions = np.arange(size) * len(pixels) / size
    taps = np.floor(positions)[:, None] + np.arange(-1, 3)
    weights = keys_kernel(positions[:, None] - taps)
    rows = pixels[taps.clip(0, len(pixels) - 1).astype(int)]
    return np.asarray(np.einsum("rt,rt...->r...", weights.astype(np.float32), rows))


def _resized(image: Image.Image, height: int, width: int, method: str) -> np.ndarray:
    if method in _FILTERS:
        return np.asarray(image.resize((width, height), _FILTERS[method]))
    pixels = _tpu_bicubic_rows(np.asarray(image), height)
    pixels = _tpu_bicubic_rows(pixels.swapaxes(0, 1), width).swapaxes(0, 1)
    return np.asarray(pixels.round().clip(0, 255), np.uint8)


def _crop_then_resize(image: Image.Image, height: int, width: int, method: str, fraction: float) -> np.ndarray:
    """tensorflow/tpu's centre crop, in float32 as there."""
    image_size = np.array(image.size, np.float32)
    aspects = np.array([width / height, height / width], np.float32)
    largest_crop = np.minimum(image_size, image_size[::-1] * aspects)
    crop_width, crop_height = np.maximum((np.float32(fraction) * largest_crop).astype(int), 1).tolist()
    left = (image.width - crop_width + 1) // 2
    top = (image.height - crop_height + 1) // 2
    crop = image.crop((left, top, left + crop_width, top + crop_height))
    return _resized(crop, height, width, method)


def _resize_then_crop(image: Image.Image, height: int, width: int, method: str, fraction: float) -> np.ndarray:
    """timm's centre crop. Only the part that is kept is computed."""

    def edges(length: int, kept: int) -> tuple[float, float]:
        """Returns where the crop begins and ends along one side of the image."""
        resized = max(length * int(height / fraction) // image.height, length * int(width / fraction) // image.width)
        first = round((resized - kept) / 2)
        return first * length / resized, min((first + kept) * length / resized, length)

    left, right = edges(image.width, width)
    top, bottom = edges(image.height, height)
    return np.asarray(image.resize((width, height), _FILTERS[method], box=(left, top, right, bottom)))


def _padded(image: Image.Image, height: int, width: int, method: str) -> np.ndarray:
    rows = max(min(height, image.height * width // image.width), 1)
    columns = max(min(width, image.width * height // image.height), 1)
    margins = [(spare // 2, (spare + 1) // 2) for spare in (height - rows, width - columns, 0)]
    return np.pad(_resized(image, rows, columns, method), margins, constant_values=PADDING)


def fitted(image: Image.Image, preprocessing: Mapping[str, Any]) -> np.ndarray:
    """Returns the network's uint8 input for an RGB image. `preprocessing` is as an export describes it."""
    height, width = sizes.sides(preprocessing["image_size"])
    method = preprocessing["eval_resize"]
    mode = preprocessing.get("resize_mode", "crop")
    if mode == "crop":
        centre_crop = _resize_then_crop if method in _FILTERS else _crop_then_resize
        return centre_crop(image, height, width, method, preprocessing["eval_crop_fraction"])
    if mode == "pad":
        return _padded(image, height, width, method)
    return np.array(_resized(image, height, width, method))  # Pillow's own array is read-only.
