"""Images in the less usual formats, and with every EXIF orientation."""

from PIL import ExifTags, Image

from tests.helpers import encoded

Turn = Image.Transpose
# What a camera did to the upright scene, for each orientation that it records.
ROTATIONS = {
    2: Turn.FLIP_LEFT_RIGHT,
    3: Turn.ROTATE_180,
    4: Turn.FLIP_TOP_BOTTOM,
    5: Turn.TRANSPOSE,
    6: Turn.ROTATE_90,
    7: Turn.TRANSVERSE,
    8: Turn.ROTATE_270,
}


def odd_red_images():
    red = Image.new("RGB", (24, 20), (255, 0, 0))
    return {
        "png.jpg": encoded(red, "PNG"),
        "rgba.PNG": encoded(red.convert("RGBA"), "PNG"),
        "palette.png": encoded(red.convert("P"), "PNG"),
        "bitmap.BMP": encoded(red, "BMP"),
        "palette.bmp": encoded(red.convert("P"), "BMP"),
        "moving.gif": encoded(red, "GIF", save_all=True, append_images=[Image.new("RGB", red.size, "blue")]),
        "webp.jpeg": encoded(red, "WEBP"),
        "alpha.webp": encoded(Image.new("RGBA", red.size, (255, 0, 0, 254)), "WEBP"),
        "scan.TIF": encoded(red, "TIFF"),
        "cmyk.jpg": encoded(red.convert("CMYK")),
        "progressive.jpg": encoded(red, progressive=True),
        "no_extension": encoded(red),
        "wrong.txt": encoded(red, "PNG"),
    }


def upright():
    """No turn or mirror leaves this picture as it is."""
    image = Image.new("RGB", (48, 32), "blue")
    image.paste("red", (0, 0, 16, 16))
    return image


def rotated(orientation, kind, endian="<"):
    exif = Image.Exif()
    exif.endian = endian
    exif.update({ExifTags.Base.Make: "camera", ExifTags.Base.Orientation: orientation})
    return encoded(upright().transpose(ROTATIONS[orientation]), kind, exif=exif.tobytes(), quality=95)
