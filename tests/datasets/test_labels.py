import pytest

from resnet.common.base.errors import UserError
from resnet.datasets.convert import copies
from resnet.datasets.folders.listing import list_images
from resnet.datasets.labels import values
from resnet.datasets.labels.hints import Hints
from resnet.datasets.splits.splitting import SplitRule
from tests import helpers


def test_tags_are_hashed_and_numbered_as_released():
    """Model folders store the identity, and records the numbers. A tab sorts before the end of a tag."""
    labels = {"1": ("a", "b"), "2": (), "3": ("a\tb",)}
    assert copies.identity({"1": 1, "2": 2, "3": 3}, labels) == "images:aa8f2ae5ca822336"
    numbering = values.number_labels(set(labels.values()), ["a", "a\tb", "b"])
    assert numbering.numbers == {(): 0, ("a\tb",): 1, ("a", "b"): 2}
    assert numbering.tag_sets == ((), (1,), (0, 2))


def test_a_held_out_table_beside_class_folders_gives_one_class_each(tmp_path):
    for path in ("train/rose/0.jpg", "train/iris/1.jpg", "val/2.jpg", "val/3.jpg", "val/4.jpg"):
        helpers.write(tmp_path / path, b"")
    table = "file,label\n2.jpg,rose\n3.jpg,iris\n4.jpg,iris\n"
    hints = Hints(multi_label=True, data_layout="folders")
    helpers.write(tmp_path / "val.csv", table)
    validation = list_images(str(tmp_path), SplitRule(), hints).splits["validation"]
    assert validation == {"val/2.jpg": "rose", "val/3.jpg": "iris", "val/4.jpg": "iris"}
    helpers.write(tmp_path / "val.csv", table + "4.jpg,rose\n")
    with pytest.raises(UserError, match=r"gives val/4\.jpg several tags or none"):
        list_images(str(tmp_path), SplitRule(), hints)
