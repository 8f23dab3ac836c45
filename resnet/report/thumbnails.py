"""Pictures as the pages embed them: small, and as base64 text."""

import base64
import io

from PIL import Image

from resnet.images import reading

_MAX_SIDE = 160
_MAX_LOSSLESS_SIDE = 48
_JPEG_QUALITY = 80


def as_base64(image: Image.Image, lossless: bool = False) -> str:
    """Returns the image as PNG or JPEG. Browsers tell them apart by the content."""
    output = io.BytesIO()
    if lossless:
        image.save(output, "PNG")
    else:
        image.save(output, "JPEG", quality=_JPEG_QUALITY)
    return base64.b64encode(output.getvalue()).decode()


def from_image(image: Image.Image) -> str:
    small = image.copy()
    small.thumbnail((_MAX_SIDE, _MAX_SIDE))
    return as_base64(small, lossless=max(small.size) <= _MAX_LOSSLESS_SIDE)


def from_file_content(encoded: bytes) -> str:
    """Returns an empty string if it is no image that can be read."""
    try:
        image = reading.upright_rgb(reading.open_header(encoded), _MAX_SIDE)
        return from_image(image)
    except reading.BadImageError:
        return ""
