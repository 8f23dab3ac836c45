"""Draws the demo data set: four shapes, in any colour, place and size, on a noisy background."""

import os
import tempfile

import numpy as np
from PIL import Image, ImageDraw

from resnet.common import files

CLASSES = ("cross", "disc", "ring", "stripes")
IMAGES_PER_CLASS = 300
_FOLDER = "demo-1"  # A change to the drawing needs a new name.
_SIDE = 64


def draw(shape: str, random: np.random.Generator) -> Image.Image:
    width, height = (int(side) for side in random.integers(_SIDE, _SIDE + 16, 2))
    background = random.integers(0, 90, 3) + random.normal(0, 12, (height, width, 3))
    image = Image.fromarray(background.clip(0, 255).astype(np.uint8))
    pen, colour = ImageDraw.Draw(image), tuple(int(value) for value in random.integers(130, 256, 3))
    radius = int(random.integers(12, 19))
    x, y = (side // 2 + int(random.integers(-6, 7)) for side in (width, height))
    box = (x - radius, y - radius, x + radius, y + radius)
    if shape == "disc":
        pen.ellipse(box, fill=colour)
    elif shape == "ring":
        pen.ellipse(box, outline=colour, width=4)
    elif shape == "cross":
        pen.line(box, colour, 5)
        pen.line((box[0], box[3], box[2], box[1]), colour, 5)
    else:
        for row in range(box[1], box[3], 9):
            pen.line((box[0], row, box[2], row), colour, 4)
    return image


def folder() -> str:
    """Returns the folder of JPEG files by class, drawing it the first time."""
    path = files.cache_dir(_FOLDER)
    if not os.path.isdir(path):
        random = np.random.default_rng(0)
        files.make_dirs(files.cache_dir())
        with tempfile.TemporaryDirectory(dir=files.cache_dir()) as staging:
            for shape in CLASSES:
                os.makedirs(os.path.join(staging, _FOLDER, shape))
                for index in range(IMAGES_PER_CLASS):
                    draw(shape, random).save(os.path.join(staging, _FOLDER, shape, f"{index:03d}.jpg"), quality=90)
            if not os.path.isdir(path):  # Another process may have drawn the same meanwhile.
                os.rename(os.path.join(staging, _FOLDER), path)
    return path
