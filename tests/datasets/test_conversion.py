"""The converter, on the images and folders that people really have."""

import io
import os

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

from resnet.common.base.errors import UserError
from resnet.common.storage import files
from resnet.datasets.convert import conversion
from resnet.datasets.splits import splitting
from resnet.datasets.tfrecords import record_files
from resnet.images import reading
from tests.helpers import convert, encoded, picture, read_records, run, write, write_classes
from tests.odd_images import ROTATIONS, odd_red_images, rotated, upright

ALL_TRAIN = {"validation_split": 0, "test_split": 0}


def pixels(record):
    image = Image.open(io.BytesIO(record["image/encoded"]))
    assert (image.format, image.mode, image.size) == ("JPEG", "RGB", (record["image/width"], record["image/height"]))
    return np.asarray(image, float)


def by_name(folder, split="train"):
    return {record["image/filename"].decode(): record for record in read_records(folder, split)}


def counts(manifest):
    return {name: split["count"] for name, split in manifest["splits"].items()}


@pytest.fixture
def raw(tmp_path):
    return write_classes(tmp_path / "raw", {"blue": 10, "red": 10})


def test_any_format_under_any_name_becomes_rgb_jpeg(raw, tmp_path):
    for name, data in odd_red_images().items():
        write(raw / "red" / name, data)
    write(raw / "red" / "grey.jpg", encoded(Image.new("L", (20, 20), 100)))
    write(raw / "red" / "deep.png", encoded(Image.fromarray(np.full((20, 20), 100 * 257, np.uint16)), "PNG"))
    assert not convert(raw, tmp_path / "out", **ALL_TRAIN)["skipped"]
    records = by_name(tmp_path / "out")
    for name in odd_red_images():
        np.testing.assert_allclose(pixels(records[f"red/{name}"]).mean((0, 1)), (255, 0, 0), atol=8, err_msg=name)
    for name in ("grey.jpg", "deep.png"):
        np.testing.assert_allclose(pixels(records[f"red/{name}"]), 100, atol=2)
    assert records["red/0.jpg"]["image/encoded"] == (raw / "red" / "0.jpg").read_bytes()


def test_rotated_photographs_are_stored_upright(raw, tmp_path):
    for orientation in ROTATIONS:
        write(raw / "red" / f"turned{orientation}.jpg", rotated(orientation, "JPEG"))
    convert(raw, tmp_path / "out", **ALL_TRAIN)
    records = by_name(tmp_path / "out")
    for orientation in ROTATIONS:
        assert np.abs(pixels(records[f"red/turned{orientation}.jpg"]) - np.asarray(upright())).mean() < 8


def test_bad_images_are_named_counted_and_skipped(raw, tmp_path, capsys, monkeypatch):
    whole = encoded(picture((9, 9, 9), size=(200, 200)))
    bad = {"half.jpg": whole[: len(whole) // 2], "empty.jpg": b"", "page.jpg": b"<html>"}
    monkeypatch.setattr(reading, "MAX_PIXELS", 90_000)
    bad["huge.png"] = encoded(Image.new("L", (301, 300)), "PNG")
    for name, data in bad.items():
        write(raw / "red" / name, data)
    (raw / "red" / "gone.jpg").symlink_to("nowhere")
    manifest = convert(raw, tmp_path / "out")
    output = capsys.readouterr()
    assert set(manifest["skipped"]) == {f"red/{name}" for name in [*bad, "gone.jpg"]}
    assert sum(counts(manifest).values()) == 20
    assert all(name in output.err for name in bad)
    assert "5 bad images" in output.out
    assert "limit of 90,000 pixels" in output.err
    with pytest.raises(UserError, match=r"red/\w+\.(jpg|png): .*--strict"):
        convert(raw, tmp_path / "strict", strict=True)
    assert not record_files.find(str(tmp_path / "strict"))


def test_junk_is_no_class_no_image_and_no_warning(raw, tmp_path, capsys):
    photo = (raw / "red" / "0.jpg").read_bytes()
    for name in ("__MACOSX/red/0.jpg", ".ipynb_checkpoints/0.jpg", "red/.ipynb_checkpoints/0.jpg", "red/._a.jpg"):
        write(raw / name, photo)
    for name in (".DS_Store", "red/Thumbs.db", "LICENSE.txt", "red/LICENSE", "docs/notes.txt"):
        write(raw / name, b"junk")
    (raw / "red" / "loop").symlink_to(raw)
    manifest = convert(raw, tmp_path / "out", strict=True)
    assert (manifest["class_names"], counts(manifest)) == (["blue", "red"], {"train": 16, "validation": 2, "test": 2})
    assert not capsys.readouterr().err


def test_one_class_map_serves_every_split(tmp_path):
    write_classes(tmp_path / "raw" / "train", {"1": 2, "2": 2, "10": 2})
    write_classes(tmp_path / "raw" / "Valid", {"1": 1, "10": 1})
    assert convert(tmp_path / "raw", tmp_path / "out")["class_names"] == ["1", "2", "10"]
    labels = {
        record["image/class/text"]: record["image/class/label"]
        for record in read_records(tmp_path / "out", "validation")
    }
    assert labels == {b"1": 1, b"10": 3}


def test_a_class_may_be_called_train(tmp_path):
    write_classes(tmp_path / "raw", {"bus": 3, "train": 3})
    assert convert(tmp_path / "raw", tmp_path / "out")["class_names"] == ["bus", "train"]


def test_shards_are_mixed_sized_and_repeatable(tmp_path, monkeypatch):
    monkeypatch.setattr(conversion, "_SMALLEST_SHARD_BYTES", 15_000)
    raw = write_classes(tmp_path / "raw", {"blue": 40, "red": 40})
    shards = convert(raw, tmp_path / "a", **ALL_TRAIN)["splits"]["train"]["shards"]
    convert(raw, tmp_path / "b", num_workers=1, **ALL_TRAIN)
    convert(raw, tmp_path / "c", seed=1, **ALL_TRAIN)
    a, b, c = ([path.read_bytes() for path in sorted((tmp_path / name).glob("[tm]*"))] for name in "abc")
    assert a == b != c
    assert len(shards) > 3
    first = read_records(tmp_path / "a", "train")[: shards[0]["count"]]
    assert {record["image/class/label"] for record in first} == {1, 2}


def test_large_images_are_shrunk(raw, tmp_path):
    write(raw / "red" / "large.jpg", encoded(picture((200, 0, 0), size=(400, 200))))
    convert(raw, tmp_path / "out", max_short_side=50, **ALL_TRAIN)
    records = by_name(tmp_path / "out")
    assert (pixels(records["red/large.jpg"]).shape, pixels(records["red/0.jpg"]).shape) == ((50, 100, 3), (32, 40, 3))


def test_raw_imagenet_with_its_label_list(tmp_path):
    raw = tmp_path / "raw"
    write_classes(raw / "train", {"n01440764": 2, "n01443537": 2})
    for index in (1, 2, 3):
        write(raw / "validation" / f"ILSVRC2012_val_0000000{index}.JPEG", encoded(picture((9, 9, 9))))
    with pytest.raises(UserError, match="have no labels"):
        convert(raw, tmp_path / "out")
    write(raw / "synset_labels.txt", "n01443537\nn01440764\n")
    with pytest.raises(UserError, match=r"2 labels but .* 3 images"):
        convert(raw, tmp_path / "out")
    write(raw / "synset_labels.txt", "n01443537\r\nn01440764\r\nn01443537\r\n")
    convert(raw, tmp_path / "out")
    assert [record["image/class/label"] for _, record in sorted(by_name(tmp_path / "out", "validation").items())] == [
        2,
        1,
        2,
    ]


@pytest.mark.parametrize(
    "table",
    [
        'file,label\nblue/0.jpg,"a, b"\nred/1.jpg,é\n',
        "\ufeffLabel;Filename\r\na, b; blue\\0.jpg\r\n\r\né;./red/1.jpg\r\n",
        "id\tclass\nblue/0\ta, b\nred/1\té\n",
        'blue/0.jpg,"a, b"\nred/1.jpg,é',
    ],
)
def test_labels_from_a_table(table, raw, tmp_path):
    convert(raw, tmp_path / "out", labels_csv=write(tmp_path / "table.csv", table))
    labels = {name: record["image/class/text"].decode() for name, record in by_name(tmp_path / "out").items()}
    assert labels == {"blue/0.jpg": "a, b", "red/1.jpg": "é"}


@pytest.mark.parametrize(
    ("table", "message"),
    [
        ("file,label\nred/0.jpg,\n", "No row of .* gives a label"),
        ("file,label\nred/0.jpg,a\nred/0.jpg,b\n", "line 3: .* already listed"),
        ("file,label\nred/0.jpg,a, b\n", "more cells"),
        ("file,label,split\nred/0.jpg,a,later\n", "the split must be"),
        ("x,y\n", "needs columns"),
    ],
)
def test_mistakes_in_a_table(table, message, raw, tmp_path):
    write(raw / "labels.csv", table)
    with pytest.raises(UserError, match=message):
        convert(raw, tmp_path / "out")


def test_an_existing_set_is_replaced_only_on_request_and_never_by_half(raw, tmp_path, monkeypatch):
    out = tmp_path / "out"
    first = convert(raw, out)
    write_classes(raw, {"green": 5})
    with pytest.raises(UserError, match="--overwrite"):
        convert(raw, out)
    with monkeypatch.context() as patch:  # Interrupted while converting: the old set is untouched.
        patch.setattr(files, "sync", lambda path: os.stat(tmp_path / "no disk"))
        with pytest.raises(OSError, match="no disk"):
            convert(raw, out, overwrite=True)
    assert conversion.whole_manifest(str(out)).source == first["source"]
    with monkeypatch.context() as patch:  # Interrupted between the shards and the manifest: the set is refused.
        patch.setattr(conversion.Manifest, "write", lambda *_: os.stat(tmp_path / "no disk"))
        with pytest.raises(OSError, match="no disk"):
            convert(raw, out, overwrite=True)
    with pytest.raises(UserError, match="INCOMPLETE"):
        run(data_dir=out, model_dir=tmp_path / "run")
    assert convert(raw, out)["class_names"] == ["blue", "green", "red"]


@given(st.lists(st.integers(1, 60), min_size=1, max_size=5), st.floats(0, 0.45), st.floats(0, 0.45), st.integers(0, 99))
def test_a_split_is_a_stratified_partition(sizes, validation, test, seed):
    images = {f"{label}/{index}": str(label) for label, size in enumerate(sizes) for index in range(size)}
    rule = splitting.SplitRule(validation, test, seed)
    splits = splitting.stratified_split(images, rule)
    assert sorted(item for split in splits.values() for item in split.items()) == sorted(images.items())
    assert splits == splitting.stratified_split(dict(reversed(images.items())), rule)
    for label, size in enumerate(sizes):
        count = {name: list(split.values()).count(str(label)) for name, split in splits.items()}
        assert count["train"] >= 1
        assert abs(count["validation"] - validation * size) <= 1
        assert abs(count["test"] - test * size) <= 1
