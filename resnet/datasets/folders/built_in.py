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
    """In any colour, place and size, on a noisy background."""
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
    unpack, place = pooch.Untar(extract_dir="."), os.path.dirname(folder)
    try:
        pooch.retrieve(FLOWERS_URL, FLOWERS_SHA256, path=place, processor=unpack, progressbar=sys.stderr.isatty())
    except OSError as error:
        raise UserError(f"Cannot download {FLOWERS_URL}: {error}. Fetch and unpack it, and give that folder.") from None
    except ValueError:
        raise UserError(f"The download of {FLOWERS_URL} has the wrong checksum. Try again.") from None


# Each one's folder in the cache, and what fills it. A change to the drawing needs a new folder.
SETS = {"demo": ("demo-1", _draw_demo), "flowers": ("flower_photos", _download_flowers)}


def folder(name: str) -> str:
    """Returns the folder of images by class, making it the first time."""
    inner, make = SETS[name]
    with filelock.FileLock(files.cache_dir(f"{inner}.lock")):
        if not os.path.isdir(path := files.cache_dir(inner)):
            with tempfile.TemporaryDirectory(dir=files.cache_dir()) as staging:
                make(os.path.join(staging, inner))
                os.rename(os.path.join(staging, inner), path)
    return path
