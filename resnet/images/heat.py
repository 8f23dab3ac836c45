"""Lays a grid of evidence over the image that the network's input was cut from."""

from collections.abc import Mapping
from typing import Any

import numpy as np
from PIL import Image

from resnet.catalog import sizes
from resnet.images import reading

SIDE = 512
_COLD_BRIGHTNESS, _TINT = 0.4, 0.6
Box = tuple[int, int, int, int]  # Left, top, right and bottom.


def canvas(image: bytes | Image.Image) -> Image.Image:
    """Upright, and small enough to draw on. Raises BadImageError."""
    shown = reading.upright_rgb(reading.open_header(image) if isinstance(image, bytes) else image, SIDE).copy()
    shown.thumbnail((2 * SIDE, 2 * SIDE))
    return shown


def seen_box(image: Image.Image, preprocessing: Mapping[str, Any]) -> Box:
    """What the input shows. With padding, that reaches beyond the image."""
    own, wanted = np.array(image.size), np.array(sizes.sides(preprocessing["image_size"])[::-1])
    mode, ratios = preprocessing.get("resize_mode", "crop"), own / wanted
    scale = {"crop": ratios.min() * preprocessing["eval_crop_fraction"], "pad": ratios.max(), "squash": ratios}[mode]
    sides = np.maximum(np.round(wanted * scale), 1).astype(int)
    left, top = ((own - sides) // 2).tolist()
    return left, top, left + int(sides[0]), top + int(sides[1])


def spread(grid: np.ndarray, image: Image.Image, box: Box) -> np.ndarray:
    """For each pixel, from 0 up to the median place's evidence, to 1 for the most."""
    grid = np.nan_to_num(grid).astype(np.float32)
    smooth = Image.fromarray(grid - np.median(grid)).resize(
        (box[2] - box[0], box[3] - box[1]), Image.Resampling.BICUBIC
    )
    (whole := Image.new("F", image.size)).paste(smooth, box[:2])
    return np.asarray(np.maximum(heat := np.asarray(whole), 0) / max(float(heat.max()), 1e-12))


def overlaid(image: Image.Image, heat: np.ndarray) -> Image.Image:
    """Dim and grey where it is cold, and through red to yellow where it is hot, whatever the image's own colours."""
    heat, grey = heat[..., None], np.asarray(image.convert("L"))[..., None]
    tint = 255 * np.concatenate([np.ones_like(heat), heat**2, np.zeros_like(heat)], 2)
    share = _TINT * np.minimum(2 * heat, 1)
    return Image.fromarray(
        ((1 - share) * grey * (_COLD_BRIGHTNESS + (1 - _COLD_BRIGHTNESS) * heat) + share * tint).astype(np.uint8)
    )
