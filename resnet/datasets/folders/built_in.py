"""The data sets that need no files of the user's: drawn shapes, and TensorFlow's flower photographs."""

import os
import sys
import tempfile

import filelock
import numpy as np
from PIL import Image, ImageDraw

from resnet.common.base import console
from resnet.common.base.errors import UserError
from resnet.common.storage import files

CLASSES = ("cross", "disc", "ring", "stripes")
IMAGES_PER_CLASS = 300
_SIDE = 64
FLOWERS_URL = "https://storage.googleapis.com/download.tensorflow.org/example_images/flower_photos.tgz"
FLOWERS_SHA256 = "4c54ace7911aaffe13a365c34f650e71dd5bf1be0a58b464e5a7183e3e595d9c"


def draw(shape: str, random: np.random.Generator) -> Image.Image:
    """Returns the shape in any colour, place and size, on a noisy background."""
    width, height = random.integers(_SIDE, _SIDE + 16, 2).tolist()
    background = random.integers(0, 90, 3) + random.normal(0, 12, (height, width, 3))
    image = Image.fromarray(background.clip(0, 255).astype(np.uint8))
    colour = tuple(random.integers(130, 256, 3).tolist())
    radius = int(random.integers(12, 19))
    x = width // 2 + int(random.integers(-6, 7))
    y = height // 2 + int(random.integers(-6, 7))
    left, right = x - radius, x + radius
    top, bottom = y - radius, y + radius
    pen = ImageDraw.Draw(image)
    if shape == "disc":
        pen.ellipse((left, top, right, bottom), fill=colour)
    elif shape == "ring":
        pen.ellipse((left, top, right, bottom), outline=colour, width=4)
    elif shape == "cross":
        pen.line((left, top, right, bottom), fill=colour, width=5)
        pen.line((left, bottom, right, top), fill=colour, width=5)
    else:
        for row in range(top, bottom, 9):
            pen.line((left, row, right, row), fill=colour, width=4)
    return image


def _draw_demo(folder: str) -> None:
    random = np.random.default_rng(0)
    for shape in CLASSES:
        os.makedirs(os.path.join(folder, shape))
        for index in range(IMAGES_PER_CLASS):
            draw(shape, random).save(os.path.join(folder, shape, f"{index:03d}.jpg"), quality=90)


def _download_flowers(folder: str) -> None:
    """They are CC BY 2.0; the LICENSE.txt among them credits each photographer."""
    import pooch

    console.info(f"Downloading {FLOWERS_URL} (229 MB), once.")
    try:
        pooch.retrieve(
            FLOWERS_URL,
            FLOWERS_SHA256,
            path=os.path.dirname(folder),
            processor=pooch.Untar(extract_dir="."),
            progressbar=sys.stderr.isatty(),
        )
    except OSError as error:
        raise UserError(f"Cannot download {FLOWERS_URL}: {error}. Fetch and unpack it, and give that folder.") from None
    except ValueError:
        raise UserError(f"The download of {FLOWERS_URL} has the wrong checksum. Try again.") from None


# Each one's folder in the cache, and what fills it. A change to the drawing needs a new folder.
SETS = {"demo": ("demo-1", _draw_demo), "flowers": ("flower_photos", _download_flowers)}


def folder(name: str) -> str:
    """Returns the folder of images by class, making it the first time."""
    folder_name, fill = SETS[name]
    path = files.cache_dir(folder_name)
    with filelock.FileLock(files.cache_dir(f"{folder_name}.lock")):
        if not os.path.isdir(path):
            with tempfile.TemporaryDirectory(dir=files.cache_dir()) as staging:
                staged = os.path.join(staging, folder_name)
                fill(staged)
                os.rename(staged, path)
    return path
