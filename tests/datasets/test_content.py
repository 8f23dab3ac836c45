"""What only the images' bytes tell: copies, transparency, measured values and newer formats."""

import io
import os
import shutil
import time

import numpy as np
import pillow_heif
import pytest
import tensorflow as tf
from PIL import Image

from resnet.common.base.errors import UserError
from resnet.datasets.convert import image_cache
from resnet.images import decoding, reading
from resnet.pipeline import predict_input
from tests import helpers
from tests.datasets.test_discovery import JPEG, counts, discover
from tests.helpers import convert, encoded, picture, read_records, write, write_classes

decode = tf.function(decoding.decode, autograph=False)


def contents(folder, split):
    return {record["image/encoded"] for record in read_records(folder, split)}


def shown(data):
    return np.asarray(reading.upright_rgb(reading.open_header(data)), float)


def test_our_split_keeps_copies_together(tmp_path, capsys):
    raw = write_classes(tmp_path / "raw", {"blue": 20, "red": 20})
    for path in list(raw.glob("*/*.jpg")):
        shutil.copy(path, path.with_stem(f"{path.stem} (1)"))
    made = convert(raw, tmp_path / "out")
    assert [split["count"] for split in made["splits"].values()] == [64, 8, 8]
    assert sum(len(contents(tmp_path / "out", split)) for split in made["splits"]) == 40
    assert not capsys.readouterr().err
    convert(raw, tmp_path / "first", split_version=1)
    assert "images are copies of training images" in capsys.readouterr().err


def test_the_users_split_stays_and_every_start_counts_its_copies(tmp_path, capsys):
    write_classes(tmp_path / "train", {"blue": 4, "red": 4})
    write_classes(tmp_path / "val", {"blue": 3, "red": 3}, seed=1)
    shutil.copy(tmp_path / "train/red/0.jpg", tmp_path / "val/red/same.jpg")
    for _ in range(2):
        assert counts(discover(tmp_path)) == {"train": 8, "validation": 7}
        assert (
            "1 of the 7 validation images are copies of training images, as val/red/same.jpg" in capsys.readouterr().err
        )


def test_a_class_that_holds_the_whole_set_again_is_refused(tmp_path):
    raw = write_classes(tmp_path / "raw", {"blue": 5, "red": 5})
    for number, path in enumerate(list(raw.glob("*/*.jpg"))):
        write(raw / "everything" / f"{number}.jpg", path.read_bytes())
    with pytest.raises(UserError, match=r"class everything .* whole set again: 10 of.*--allow_odd_classes"):
        convert(raw, tmp_path / "out")
    assert "identical to one of another class" in " ".join(
        convert(raw, tmp_path / "out", allow_odd_classes=True)["warnings"]
    )


@pytest.mark.parametrize(
    ("mode", "kind"), [("RGBA", "PNG"), ("LA", "PNG"), ("P", "PNG"), ("RGBA", "WEBP"), ("P", "GIF"), ("RGBA", "TIFF")]
)
def test_black_ink_on_a_clear_ground_is_on_white_in_pillow_and_in_the_graph(mode, kind):
    ink, options = np.tril(np.ones((8, 8), np.uint8)), {"lossless": True}
    if mode == "P":
        image, options = Image.fromarray(ink).convert("P"), {"transparency": 0, "optimize": False}
        image.putpalette([0, 0, 0, 1, 1, 1])
    else:
        image = Image.new(mode, (8, 8))
        image.putalpha(Image.fromarray(ink * np.uint8(200)))
    data, expected = (
        encoded(image, kind, **options),
        np.where(ink, 1 if mode == "P" else 55, 255)[..., None].repeat(3, 2),
    )
    np.testing.assert_array_equal(shown(data), expected)
    if kind != "TIFF":
        np.testing.assert_array_equal(decode(tf.constant(data)), expected)


@pytest.mark.parametrize(
    ("values", "dtype", "expected"),
    [
        ((285, 310), np.float32, (0, 255)),
        ((-1000, 400), np.int32, (0, 255)),
        ((0.2, 0.4), np.float32, (51, 102)),
        ((20, 90), np.float32, (20, 90)),
        ((np.nan, 1), np.float32, (0, 255)),
        ((256, 25600), np.uint16, (1, 100)),
    ],
)
def test_measured_values_are_shown_as_a_viewer_shows_them(values, dtype, expected):
    assert shown(encoded(Image.fromarray(np.array([values], dtype)), "TIFF"))[0, :, 0].tolist() == list(expected)


def heic(image):
    pillow_heif.from_pillow(image).save(output := io.BytesIO())
    return output.getvalue()


def test_newer_and_rarer_formats_are_read_and_blank_images_are_warned_of(tmp_path, capsys):
    red = Image.new("RGB", (64, 64), (200, 0, 0))
    kinds = {"a.avif": "AVIF", "b.jp2": "JPEG2000", "c.ppm": "PPM", "d.tga": "TGA", "e.pcx": "PCX", "avif.dat": "AVIF"}
    images = {name: encoded(red, kind) for name, kind in kinds.items()} | dict.fromkeys(("f.HEIC", "heif"), heic(red))
    raw = write_classes(tmp_path / "raw", {"blue": 2})
    for name, data in images.items():
        write(raw / "red" / name, data)
        np.testing.assert_allclose(shown(data).mean((0, 1)), (200, 0, 0), atol=5, err_msg=name)
    write(raw / "red" / "g.jxl", b"")
    assert convert(raw, tmp_path / "out", validation_split=0, test_split=0)["splits"]["train"]["count"] == 10
    errors = capsys.readouterr().err
    assert ("8 of 10 images are one flat colour" in errors, "format that is not read: 1" in errors) == (True, True)


def test_when_nothing_can_be_read_the_cause_is_given_and_no_manifest_is_named(tmp_path, capsys):
    for index in range(30):
        write(tmp_path / "raw" / "ab"[index % 2] / f"{index}.jpg", b"<html>")
    with pytest.raises(UserError, match=r"None of the 30 images.*not a readable"):
        convert(tmp_path / "raw", tmp_path / "out")
    assert "manifest" not in capsys.readouterr().err


@pytest.mark.parametrize(("name", "compression"), [("train-0-of-1.tfrecord.gz", "GZIP"), ("train.tfrec", "ZLIB")])
def test_compressed_records_with_keys_of_their_own(name, compression, tmp_path):
    examples = [{"jpeg": JPEG, "species": label} for label in (1, 0, 1)]
    helpers.write_records(tmp_path / name, examples, compression)
    with pytest.raises(UserError, match=r"Its keys are jpeg, species.*--image_key"):
        discover(tmp_path)
    with pytest.raises(UserError, match=r"Their keys are jpeg, species.*--label_key"):
        discover(tmp_path, image_key="jpeg").split("train")
    split = discover(tmp_path, image_key="jpeg", label_key="species", validation_split=0).split("train")
    assert [int(split.parse(record)[1]) - split.keys.first_label for record in split.shards[0].read()] == [1, 0, 1]


def test_an_entry_of_the_cache_never_changes_and_goes_once_nothing_uses_it(tmp_path):
    raw = write_classes(tmp_path, {"blue": 10, "red": 10})
    first = discover(raw).split("train")
    before = [(item.name, item.encoded) for item in predict_input.record_items(first)]
    (raw / "blue").rename(raw / "teal")
    second = discover(raw)
    assert second.class_names == ("red", "teal")
    assert [(item.name, item.encoded) for item in predict_input.record_items(first)] == before
    folders = [os.path.dirname(split.shards[0].path) for split in (first, second.split("train"))]
    for folder in folders:  # As when their processes end.
        image_cache._held.pop(folder).release()
    other = write_classes(tmp_path.parent / f"{tmp_path.name}-other", {"a": 2, "b": 2})
    os.utime(folders[1], (0, time.time() - 31 * 86400))
    discover(other)
    assert list(map(os.path.exists, folders)) == [True, False]
    discover(raw)
    assert list(map(os.path.exists, folders)) == [False, True]


def test_a_class_folder_whose_name_is_not_utf_8(photos, tmp_path, capsys):
    raw = shutil.copytree(photos / "train", tmp_path / "raw")
    os.rename(raw / "red", os.fsencode(raw) + b"/ros\xe9")
    helpers.train_small(raw, tmp_path / "run", train_steps=1)
    assert helpers.saved_params(tmp_path / "run").class_names == ("blue", "green", "ros\\xe9")
    helpers.run(mode="predict", model_dir=tmp_path / "run", predict_input=raw)
    assert {row["true_label"] for row in helpers.read_csv(tmp_path / "run/predictions.csv")} == {
        "blue",
        "green",
        "ros\\xe9",
    }


def test_the_first_lines_and_the_preview_account_for_the_folder(photos, tmp_path, capsys):
    raw = shutil.copytree(photos / "train", tmp_path / "raw")
    write(raw / "yellow" / "notes.txt", "to do")
    write(raw / "red" / "broken.jpg", b"")
    write(raw / "loose.jpg", encoded(picture((9, 9, 9))))
    helpers.train_small(raw, tmp_path / "run", preview=True)
    output, page = capsys.readouterr().out, (tmp_path / "run" / "preview.html").read_text()
    for text in (
        "class folders",
        "give no image: 1 (yellow/)",
        "cannot be read: 1 (red/broken.jpg)",
        ": 1 (loose.jpg)",
    ):
        assert (text in output, text in page) == (True, True), text
    assert [page.count(f"<bdi>{name}/") for name in helpers.COLOURS] == [4, 4, 4]
