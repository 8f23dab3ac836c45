"""Folders as people download them: each gives the right label and split for every image, or a refusal."""

import json
import shutil
import unicodedata
import zipfile

import pyarrow
import pyarrow.parquet
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from resnet.common.base.errors import UserError
from resnet.common.storage import text_files
from resnet.datasets.folders import listing
from resnet.datasets.labels.hints import Hints
from resnet.datasets.splits import splitting
from resnet.datasets.splits.splitting import SplitRule
from resnet.datasets.tables import table_rows
from tests import helpers
from tests.helpers import encoded, picture, write

NAMES = ("rose", "tulip", "iris")
SYNSETS = ("n01443537", "n01629819", "n01641577")


def files(root, pattern, count=12, names=NAMES):
    """Listing opens no image, so these are empty. Returns each one's path and class."""
    found = {pattern.format(n=n, name=names[n % len(names)]): names[n % len(names)] for n in range(count)}
    for path in found:
        write(root / path, b"")
    return found


def table(path, header, labels, row="{file},{label}", encoding="utf-8"):
    def line(number, path, label):
        file, hot = path.rpartition("/")[2], ", ".join(str(int(label == name)) for name in NAMES)
        return row.format(path=path, file=file, stem=file.partition(".")[0], label=label, n=number, hot=hot)

    rows = [line(number, *one) for number, one in enumerate(labels.items())]
    write(path, "\n".join([*[header] * bool(header), *rows, ""]).encode(encoding))


def listed(root, **hints):
    return listing.list_images(str(root), SplitRule(), Hints(**hints))


def labels_of(found):
    return {path: label for split in found.splits.values() for path, label in split.items()}


def said(found):
    return "\n".join(f"{title}: {text}" for title, text in found.account.lines())


@pytest.mark.parametrize(
    ("train", "test"),
    [
        ("training_set/training_set", "test_set/test_set"),
        ("seg_train/seg_train", "seg_test/seg_test"),
        ("Flowers Training", "Flowers Testing"),
        ("TrainImages", "test1"),
        ("train/images", "test/images"),
    ],
)
def test_splits_under_longer_names_inside_an_archives_folders(train, test, tmp_path):
    root = tmp_path / "archive" / "flowers_v2"
    trained, tested = (files(root, f"{folder}/{{name}}/{{n}}.jpg") for folder in (train, test))
    found = listed(tmp_path)
    assert (found.splits["train"] | found.splits["validation"], found.splits["test"]) == (trained, tested)
    assert found.root == str(root)


def test_classes_that_only_sound_like_splits_stay_classes(tmp_path):
    expected = files(tmp_path, "{name}/{n}.jpg", names=("train_station", "test_tube", "train", "bus"))
    assert labels_of(listed(tmp_path)) == expected


@pytest.mark.parametrize(
    ("name", "folder", "header", "row"),
    [
        ("train.csv", "train_images", "image_id,label", "{file},{label}"),
        ("Labels.csv", "train", "id,breed", "{stem},{label}"),
        ("train.csv", "jpeg/train", "image_name,patient_id,target", "{stem},p{n},{label}"),
        ("train_labels.tsv", "train", "\tid_code\tdiagnosis", "{n}\t{stem}\t{label}"),
        ("meta/Training_set.csv", "train", "filename;kind", "{file};{label}"),
        ("train.txt", "train", "", "{path} {label}"),
    ],
)
def test_a_table_beside_folders_whose_test_images_have_the_same_names(name, folder, header, row, tmp_path):
    expected, tested = (files(tmp_path, f"{one}/{{n:04}}.jpg") for one in (folder, folder.replace("train", "test")))
    table(tmp_path / name, header, expected, row)
    table(tmp_path / "sample_submission.csv", "id,label", dict.fromkeys(tested, "rose"))
    table(tmp_path / "test.csv", "image_name,patient_id", tested, "{stem},p{n}")
    found = listed(tmp_path)
    assert labels_of(found) == expected
    assert "for --predict_input: 12" in said(found)
    assert ("not used: patient_id" in said(found)) == ("patient_id" in header)


@pytest.mark.parametrize(
    ("name", "header", "row"),
    [
        ("_classes.csv", "filename, rose, tulip, iris", "{file}, {hot}"),
        ("metadata.csv", "file_name,label,width", "{file},{label},9"),
        ("metadata.jsonl", "", '{{"file_name": "{file}", "label": "{label}"}}'),
    ],
)
def test_a_table_in_each_split(name, header, row, tmp_path):
    folders = {"train": "train", "validation": "valid", "test": "test"}
    expected = {split: files(tmp_path, f"data/{folder}/{{n}}.jpg") for split, folder in folders.items()}
    for split, folder in folders.items():
        table(tmp_path / "data" / folder / name, header, expected[split], row)
    assert listed(tmp_path).splits == expected
    assert listing.listed_labels(str(tmp_path / "data/test"), Hints())["4.jpg"] == "tulip"


def test_imagenet_from_kaggle_and_tiny_imagenet(tmp_path):
    root = tmp_path / "kaggle" / "ILSVRC" / "Data" / "CLS-LOC"
    train, validation = (
        files(root, "train/{name}/{name}_{n}.JPEG", 12, SYNSETS),
        files(root, "val/v_{n}.JPEG", 6, SYNSETS),
    )
    files(root, "test/t_{n}.JPEG")
    for split, labels in (("train", train), ("val", validation)):
        table(
            tmp_path / f"kaggle/LOC_{split}_solution.csv",
            "ImageId,PredictionString",
            labels,
            "{stem},{label} 1 {n} 6 6",
        )
    table(tmp_path / "kaggle/ILSVRC/ImageSets/CLS-LOC/val.txt", "", validation, "{stem} {n}")
    assert listed(tmp_path / "kaggle").splits == {"train": train, "validation": validation}
    root = tmp_path / "tiny"
    train, validation = (
        files(root, "train/{name}/images/{n}.JPEG", 12, SYNSETS),
        files(root, "val/images/v_{n}.JPEG", 6, SYNSETS),
    )
    files(root, "test/images/t_{n}.JPEG")
    table(root / "val/val_annotations.txt", "", validation, "{file}\t{label}\t0\t{n}\t63\t63")
    assert listed(root).splits == {"train": train, "validation": validation}


def test_hugging_faces_parquet_files(tmp_path):
    features = {"info": {"features": {"label": {"names": list(helpers.COLOURS), "_type": "ClassLabel"}}}}
    for seed, (split, labels) in enumerate({"train": [0, 1, 2] * 3, "validation": [2, 0], "test": [-1]}.items()):
        colours = list(helpers.COLOURS.values())
        images = [{"bytes": encoded(picture(colours[one], [seed, n])), "path": None} for n, one in enumerate(labels)]
        content = pyarrow.table({"image": images, "label": labels}, metadata={"huggingface": json.dumps(features)})
        pyarrow.parquet.write_table(content, write(tmp_path / f"set/data/{split}-00000-of-00001.parquet", b""))
    made = helpers.convert(tmp_path / "set", tmp_path / "out")
    assert {name: split["count"] for name, split in made["splits"].items()} == {"train": 9, "validation": 2}
    found = {
        one["image/class/text"]: one["image/encoded"] for one in helpers.read_records(tmp_path / "out", "validation")
    }
    assert found[b"red"] == encoded(picture(helpers.COLOURS["red"], [1, 0]))


def test_kaggles_table_is_not_passed_over_for_folders_that_could_be_classes(tmp_path, capsys):
    expected = files(tmp_path, "north/n{n}.jpg") | files(tmp_path, "south/s{n}.jpg")
    table(tmp_path / "train.csv", "id,breed", expected, "{stem},{label}")
    with pytest.raises(UserError, match="gives other classes than the folders"):
        listed(tmp_path)
    (tmp_path / "train.csv").rename(tmp_path / "info.csv")
    assert listed(tmp_path).class_names == ("north", "south")
    assert "may give other classes than the folders, for --labels_csv: 1 (info.csv)" in capsys.readouterr().err
    assert labels_of(listed(tmp_path, label_column="breed")) == expected


def test_a_lone_folder_named_for_training_is_only_a_wrapper(tmp_path):
    expected = files(tmp_path / "train_data", "{name}/{n}.jpg", 60)
    assert listed(tmp_path).splits == splitting.stratified_split(expected, SplitRule())


def test_nested_classes_are_warned_of_and_can_be_kept_apart(tmp_path, capsys):
    expected = files(tmp_path, "{name}/{n}.jpg", names=("a/airfield", "a/alley", "b/barn", "b/beach"))
    assert listed(tmp_path).class_names == ("a", "b")
    assert "a/ has airfield, alley. If those are the classes, pass --class_depth=2" in capsys.readouterr().err
    assert (labels_of(listed(tmp_path, class_depth=2)), capsys.readouterr().err) == (expected, "")


def test_splits_inside_classes_and_classes_in_file_names(tmp_path):
    expected = {split: files(tmp_path / "a", f"{{name}}/{split}/{{n}}.jpg") for split in ("train", "validation")}
    assert listed(tmp_path / "a").splits == expected
    expected = files(tmp_path / "b", "train/{name}.{n}.jpg")
    files(tmp_path / "b", "test1/{n}.jpg")
    with pytest.raises(UserError, match=r"\(iris, rose, tulip\), pass --data_layout=file_names"):
        listed(tmp_path / "b")
    assert labels_of(listed(tmp_path / "b", data_layout="file_names")) == expected


def test_a_table_that_contradicts_the_folders_is_refused_and_one_that_agrees_changes_nothing(tmp_path):
    by_folder = files(tmp_path, "{name}/{n}.jpg")
    table(tmp_path / "metadata.csv", "file,label", by_folder, "{path},id of {label}")
    table(tmp_path / "credits.csv", "file,photographer", by_folder, "{path},p{n}")
    assert labels_of(listed(tmp_path)) == by_folder
    table(tmp_path / "metadata.csv", "file,label", by_table := by_folder | {"rose/0.jpg": "iris"})
    with pytest.raises(UserError, match=r"--labels_csv=metadata\.csv for the table's, or --data_layout=folders"):
        listed(tmp_path)
    assert labels_of(listed(tmp_path, labels_csv="metadata.csv")) == by_table
    assert labels_of(listed(tmp_path, data_layout="folders")) == by_folder


@pytest.mark.parametrize(
    ("patterns", "message", "flag_settles_it"),
    [
        (["{name}/{n}.jpg", "test/{n}.jpg"], "named like splits: test", True),
        (["train/{name}/{n}.jpg", "train/val/{name}/{n}.jpg"], "val/ would be a class.*whole set again", True),
        (["{name}/{n}.jpg", "flowers/{name}/{n}.jpg"], "flowers/ would be a class.*whole set again", True),
        (["train_flowers/{name}/{n}.jpg", "holdout/{name}/{n}.jpg"], "named like a split", True),
        (["train/{name}/{n}.jpg", "val/{name}s/{n}.jpg"], "no training image has: iriss, roses, tulips", True),
        (["{n}/photo.jpg"], "12 classes for 12 images", True),
        (["train_images/{n}.jpg", "test_images/{n}.jpg"], "train_images/? have no labels", False),
        (["photos_{n}.zip"], "Unpack it first: photos_0.zip", False),
    ],
)
def test_what_cannot_be_right_is_refused(patterns, message, flag_settles_it, tmp_path):
    for pattern in patterns:
        files(tmp_path, pattern)
    with pytest.raises(UserError, match=message + ".*--allow_odd_classes" * flag_settles_it):
        listed(tmp_path)
    assert not flag_settles_it or listed(tmp_path, allow_odd_classes=True).splits["train"]


def test_a_sample_of_imagenet_may_have_one_image_of_each_class(tmp_path):
    table(tmp_path / "labels.csv", "file,label", files(tmp_path, "{n}.jpg"), "{file},8{n}")
    assert len(listed(tmp_path).class_names) == 12


def test_an_archive_is_to_be_unpacked_first(tmp_path):
    with zipfile.ZipFile(tmp_path / "photos.zip", "w") as archive:
        archive.writestr("a/0.jpg", "")
    with pytest.raises(UserError, match=r"photos\.zip is an archive\. Unpack it first"):
        helpers.run(data_dir=tmp_path / "photos.zip", model_dir=tmp_path / "run")


@pytest.mark.parametrize(
    ("header", "row"),
    [
        ("My flowers, 2026\n\nExported: today\nFile;Class", "{file};{label}"),
        ("Flowers,,\n,,\nphoto,kind,", "{file},{label},"),
        ("file,label", "{file},{label}\nFile,Label\nTotal,{n}"),
        ("file,label", "C:\\Users\\me\\photos\\{file},{label}"),
        ("file,label", "../input/flowers/images/{file},{label}"),
        ("file,label,notes", '{file},{label},"two\nlines"'),
        ("", "{file},{n}{n},{label}"),
        ("id,label", "{n},{label}"),
    ],
)
def test_a_table_as_people_save_it_reads_as_a_clean_one(header, row, tmp_path):
    expected = files(tmp_path, "images/{n:03}.jpg")
    table(tmp_path / "labels.csv", header, expected, row)
    assert labels_of(listed(tmp_path)) == expected


def test_names_in_another_case_or_from_a_mac_are_found_and_no_other_file_stands_in(tmp_path):
    expected = files(tmp_path, unicodedata.normalize("NFD", "{name}/É{n}.JPG"))
    cells = {unicodedata.normalize("NFC", path).lower(): label for path, label in expected.items()}
    table(
        tmp_path / "labels.csv",
        "file,label",
        cells | {"tulip/é0.jpg": "gone", "/a/iris/é0.jpg": "gone"},
        "{path},{label}",
    )
    found = listed(tmp_path)
    assert (labels_of(found), "rows that name no image: 2" in said(found)) == (expected, True)


def test_spellings_are_one_class_and_missing_labels_are_counted(tmp_path, capsys):
    expected = files(tmp_path, "{n}.jpg", 18)
    odd = {"0.jpg": "Rose", "1.jpg": " TULIP", "2.jpg": "#N/A", "3.jpg": "", "4.jpg": "NaN"}
    table(tmp_path / "labels.csv", "file,label", expected | odd)
    found = listed(tmp_path)
    assert labels_of(found) == {path: label for path, label in expected.items() if path not in list(odd)[2:]}
    assert ("'Rose' as 'rose'" in capsys.readouterr().err, "rows with no label: 3" in said(found)) == (True, True)
    table(tmp_path / "labels.csv", "file,label", files(tmp_path, "{n}.jpg", 18, ("A", "a")))
    assert listed(tmp_path).class_names == ("A", "a")


def test_a_split_column_of_any_name_is_used_and_unlisted_images_are_a_warning(tmp_path, capsys):
    train, validation = files(tmp_path, "t{n}.jpg"), files(tmp_path, "v{n}.jpg", 3)
    files(tmp_path, "other{n}.jpg", 5)
    rows = [f"{path},{label},{'Train' if path in train else 'val'}" for path, label in (train | validation).items()]
    write(tmp_path / "labels.csv", "\n".join(["file,label,set", *rows]))
    assert listed(tmp_path).splits == {"train": train, "validation": validation}
    assert "Warning: Left out images that no row labels: 5" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("header", "row", "message"),
    [
        ('file,label\n0.jpg,"rose', "{file},{label}", r'line 2: a quote \("\) opens here'),
        ('file,label,note\n0.jpg,rose,"big', "{file},{label},", r'line 2: a quote \("\) opens here'),
        ('file,label\n0.jpg,"rose\n1.jpg,"tulip', "{file},{label}", r'line 2: a quote \("\) opens here'),
        ("file,kind,colour", "{file},{label},{label}", "any of kind, colour may be the label. Give --label_column"),
        ("", "{file},{label},{label}", "any of column 2, column 3"),
        ("file,a,b", "{file},1,1", "needs a 1 in just one class's column"),
        ("file,label", "{file},{n}", "12 classes for 12 images"),
        ("file,label", "x{file},{label}", "No row of .* gives a label to an image"),
    ],
)
def test_an_unclear_table_is_refused(header, row, message, tmp_path):
    table(tmp_path / "labels.csv", header, files(tmp_path, "{n}.jpg"), row)
    with pytest.raises(UserError, match=message):
        listed(tmp_path)


def test_columns_are_named_by_the_user(tmp_path):
    expected = files(tmp_path, "{n}.jpg")
    table(tmp_path / "mine.csv", "Photo Name,label,My Kind", expected, "{file},{n},{label}")
    hints = {"labels_csv": "mine.csv", "file_column": "photo name"}
    assert all(labels_of(listed(tmp_path, label_column=name, **hints)) == expected for name in ("My Kind", "3"))
    with pytest.raises(UserError, match="has no label_column My Knid"):
        listed(tmp_path, label_column="My Knid", **hints)


@pytest.mark.parametrize("encoding", ["shift_jis", "gbk"])
@pytest.mark.parametrize("names", [("猫", "狗"), ("菊", "梅"), ("バラ", "ユリ"), ("正常", "不良")])
def test_east_asian_encodings_are_refused(encoding, names, tmp_path):
    table(tmp_path / "labels.csv", "file,label", files(tmp_path, "{n}.jpg", names=names), encoding=encoding)
    with pytest.raises(UserError, match="Save it as UTF-8"):
        listed(tmp_path)


def test_western_names_are_read_from_windows_1252(tmp_path):
    expected = files(tmp_path, "{n}.jpg", names=("créée", "Größe", "à point", "5 €"))
    table(tmp_path / "labels.csv", "file,label", expected, encoding="cp1252")
    assert labels_of(listed(tmp_path)) == expected


def test_a_list_whose_order_is_ambiguous_is_refused(tmp_path):
    files(tmp_path, "train/{name}/{n}.jpg")
    labels = files(tmp_path, "val/img{n}.jpg")
    write(tmp_path / "synset_labels.txt", "\n".join(labels.values()))
    with pytest.raises(UserError, match=r"by number \(2 before 10\) or as text.*--labels_csv"):
        listed(tmp_path)
    assert (
        listed(tmp_path, label_list="synset_labels.txt", split_version=1).splits["validation"]["val/img10.jpg"]
        == "iris"
    )
    table(tmp_path / "mine.csv", "", labels)
    assert listed(tmp_path, labels_csv="mine.csv").splits["validation"] == labels


def test_tables_and_lists_past_their_limits_are_refused_unread(tmp_path):
    files(tmp_path, "{n}.jpg")
    with open(tmp_path / "labels.csv", "wb") as file:
        file.truncate(table_rows.MOST_BYTES + 1)
    with pytest.raises(UserError, match="limit of 1,024 MiB"):
        listed(tmp_path)
    with pytest.raises(UserError, match="limit of 32 MiB"):
        text_files.read_lines(str(tmp_path / "labels.csv"))


def test_version_1_splits_as_it_did(tmp_path):
    """It counted rows whose file it did not find, and knew no split column but `split`."""
    images = files(tmp_path, "p{n}.jpg", 60)
    rows = {path.upper() if path == "p7.jpg" else path: label for path, label in images.items()} | {"gone.jpg": "rose"}
    table(tmp_path / "labels.csv", "file,label,set", rows, "{file},{label},train")
    then = splitting.stratified_split(rows, SplitRule())
    expected = {name: {p.lower(): label for p, label in one.items() if p != "gone.jpg"} for name, one in then.items()}
    assert listed(tmp_path, split_version=1).splits == expected


PATHS = st.lists(st.sampled_from(["train", "val", "test", "rose", "iris", "images", ".git", "x"]), max_size=3)
FILES = st.sampled_from(["a.jpg", "b.PNG", "c.heic", "notes.txt", "Thumbs.db", "raw.zip", "scan.dcm", "extra.csv"])


@settings(max_examples=150)
@given(st.lists(st.tuples(PATHS, FILES), max_size=12), st.sampled_from(["{name}/", "train/{name}/", "table"]))
def test_every_file_is_used_or_counted(tmp_path_factory, others, layout):
    shutil.rmtree(root := tmp_path_factory.getbasetemp() / "accounted", ignore_errors=True)
    labels = files(root, f"{layout.replace('table', 'images/')}{{n}}.jpg")
    if layout == "table":
        table(root / "labels.csv", "file,label", labels)
    for folders, name in others:
        write(root.joinpath(*folders, name), b"")
    try:
        found = listed(root, allow_odd_classes=True)
    except UserError:
        return
    counted = sum(count for reason, count in found.account.counts.items() if reason.of_files)
    assert len(labels_of(found)) + counted + (layout == "table") == sum(path.is_file() for path in root.rglob("*"))
