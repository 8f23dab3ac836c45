import collections
import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from resnet.common.base.errors import UserError
from resnet.datasets.convert import copies
from resnet.datasets.folders.listing import list_images
from resnet.datasets.labels import tag_cells
from resnet.datasets.labels.hints import Hints
from resnet.datasets.splits import grouping
from resnet.datasets.splits.splitting import SplitRule
from tests import helpers

SETS = [["daisy", "outdoor"], ["rose"], [], ["outdoor", "rose"], ["daisy"]] * 4


def folder(root, text, name="labels.csv", count=20):
    for number in range(count):
        helpers.write(root / f"{number}.jpg", helpers.encoded(helpers.picture((9, 9, 9), number, (8, 8))))
    helpers.write(root / name, text)
    return root


def listed(root, rule=None, **hints):
    return list_images(str(root), rule or SplitRule(), Hints(**hints))


def tags_in(listing):
    found = {path: list(label) for images in listing.splits.values() for path, label in images.items()}
    return [found.get(f"{number}.jpg") for number in range(len(SETS))]


def rows(header, cell):
    return header + "\n" + "".join(f"{number}.jpg,{cell(own)}\n" for number, own in enumerate(SETS))


TABLES = {
    "spaces": rows("image_name,tags", " ".join),
    "bars": rows("file,labels", " | ".join),
    "semicolons": rows("file,labels", ";".join),
    "commas": rows("file,labels", lambda own: f'"{", ".join(own)}"'),
    "lists": rows("file,labels", lambda own: f'"{own}"'),
    "one-hot": rows(
        "file,daisy,outdoor,rose", lambda own: ",".join(str(int(n in own)) for n in ("daisy", "outdoor", "rose"))
    ),
    "rows": "file,label\n" + "".join(f"{n}.jpg,{tag}\n" for n, own in enumerate(SETS) for tag in own or [""]),
    "metadata.jsonl": "".join(
        json.dumps({"file_name": f"{n}.jpg", "labels": own}) + "\n" for n, own in enumerate(SETS)
    ),
}


@pytest.mark.parametrize("kind", TABLES)
def test_every_way_to_write_tags_reads_alike_and_none_passes_for_classes_in_silence(tmp_path, kind, capsys):
    folder(tmp_path, TABLES[kind], kind if "." in kind else "labels.csv")
    listing = listed(tmp_path, multi_label=True)
    assert (listing.class_names, tags_in(listing)) == (("daisy", "outdoor", "rose"), SETS)
    try:
        listed(tmp_path)
    except UserError as error:
        print(error)
    assert "--multi_label" in "".join(capsys.readouterr())


def test_a_space_is_part_of_a_name_where_something_else_separates_tags(tmp_path):
    for text in (TABLES["rows"], TABLES["bars"], TABLES["lists"]):
        listing = listed(folder(tmp_path, text.replace("rose", "wild rose")), multi_label=True)
        assert listing.class_names == ("daisy", "outdoor", "wild rose")
    folder(tmp_path, TABLES["bars"].replace("rose", "rose; wild"))
    with pytest.raises(UserError, match=r"a semicolon or a bar. Give one as --tag_separator"):
        listed(tmp_path, multi_label=True)
    assert "rose; wild" in listed(tmp_path, multi_label=True, tag_separator="bar").class_names


def test_names_of_two_words_draw_no_warning(capsys):
    tag_cells.warn_if_classes_look_like_tags(
        {"golden retriever", "labrador retriever", "irish setter", "border collie", "pug"}
    )
    assert capsys.readouterr().err == ""


def patients(header):
    return header + "\n" + "".join(f"{n}.jpg,{'ab'[n % 2]},{'Pp'[n % 2]}{n // 4}\n" for n in range(40))


@pytest.mark.parametrize(("column", "hints"), [("Group", {}), ("patient", {"group_column": "patient"})])
def test_a_group_stays_in_one_split_and_one_fold(tmp_path, column, hints):
    folder(tmp_path, patients(f"file,label,{column}"), count=40)
    plain, folded = listed(tmp_path, **hints), copies.in_folds(listed(tmp_path, SplitRule(0, 0.1, folds=3), **hints))
    for listing, sizes in ((plain, [32, 4, 4]), (folded, [12, 12, 12, 4])):
        assert [len(images) for images in listing.splits.values()] == sizes
        assert sum(len({int(path[:-4]) // 4 for path in images}) for images in listing.splits.values()) == 10
    assert listed(tmp_path, group_column="none").groups == {}


def test_groups_that_cannot_be_heeded_are_told(tmp_path, capsys):
    with pytest.raises(UserError, match=r"No table .* gives groups under patient"):
        listed(helpers.write_classes(tmp_path / "folders", {"a": 3, "b": 3}), group_column="patient")
    text = "file,label,group,split\n" + "".join(
        f"{n}.jpg,{n % 2},{n % 3},{'train' if n > 5 else 'val'}\n" for n in range(20)
    )
    listed(folder(tmp_path / "torn", text))
    assert "tear 3 groups apart" in capsys.readouterr().err
    assert listed(folder(tmp_path / "label", rows("file,group", len))).class_names == ("0", "1", "2")


def test_a_table_beside_class_folders_gives_their_groups(tmp_path):
    helpers.write_classes(tmp_path, {"a": 8, "b": 8})
    lines = (f"{name}/{n}.jpg,{name},{n}\n" for name in "ab" for n in range(8))
    helpers.write(tmp_path / "meta.csv", "file,label,group\n" + "".join(lines))
    assert sorted(path[2:] for path in listed(tmp_path).splits["test"]) in [[f"{n}.jpg"] * 2 for n in range(8)]


@given(st.lists(st.integers(1, 30), min_size=2, max_size=5), st.integers(2, 5), st.integers(0, 9))
def test_folds_hold_every_image_once_and_each_class_evenly(counts, folds, seed):
    images = {f"{label}/{n}": str(label) for label, count in enumerate([*counts, 5]) for n in range(count)}
    parts = list(grouping.folds(images, SplitRule(seed=seed, folds=folds), {}).values())
    assert sorted(path for part in parts for path in part) == sorted(images)
    for label in set(images.values()):
        own = [collections.Counter(part.values())[label] for part in parts]
        assert max(own) - min(own) <= 1


@given(
    st.lists(st.integers(0, 11), min_size=20, max_size=60),
    st.lists(st.sets(st.integers(0, 19), min_size=2, max_size=2), max_size=2),
)
def test_no_split_is_empty_or_tears_a_group_or_its_copies(owners, pairs):
    images, own = {str(n): "ab"[n % 2] for n in range(len(owners) + 5)}, {str(n): str(g) for n, g in enumerate(owners)}
    alike = [list(map(str, pair)) for pair in pairs]
    splits = grouping.split(images, SplitRule(), grouping.merged(own, alike))
    place = {path: name for name, found in splits.items() for path in found}
    assert all(splits.values()) and len(place) == len(images) == sum(map(len, splits.values()))
    assert not grouping.across_splits(splits, own) and all(place[first] == place[second] for first, second in alike)
