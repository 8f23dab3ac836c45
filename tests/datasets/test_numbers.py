"""Columns of numbers, as spreadsheets save them."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from resnet.common.base.errors import UserError
from resnet.datasets.folders import listing
from resnet.datasets.labels import number_cells
from resnet.datasets.labels.hints import Hints
from resnet.datasets.splits.splitting import SplitRule
from tests import helpers


@given(
    st.lists(st.integers(-(10**11), 10**11), min_size=1, max_size=8),
    st.sampled_from([".,", ",.", ", ", ",\xa0", ".'", ".", ","]),
    st.sampled_from(["{}", "{} €", "{}%"]),
)
def test_any_marks_give_the_same_values(cents, marks, form):
    translation = str.maketrans({".": marks[0], ",": marks[1:]})
    cells = {form.format(f"{amount / 100:,.2f}".translate(translation)): amount / 100 for amount in cents}
    assert number_cells.parse("price", cells) == cells


@given(st.text(max_size=8))
def test_any_text_is_a_finite_number_or_none_or_refused(cell):
    try:
        values = number_cells.parse("x", [cell, "1.5"])
    except UserError:
        return
    assert cell not in values or (any(map(str.isdigit, cell)) and abs(values[cell]) < 1e30)


@pytest.mark.parametrize(
    ("cells", "values"),
    [
        (["1.000", "0.333"], [1, 0.333]),
        (["1,000", "0,333"], [1, 0.333]),
        (["1,250", "2,500,000"], [1250, 2.5e6]),
        (["1.250", "2.500.000"], [1250, 2.5e6]),
        (["0.5", "0,7", "1E+6", "\u22122"], [0.5, 0.7, 1e6, -2]),
        (["(3.75)", "2.5-", "\uff11\uff12"], [-3.75, -2.5, 12]),
        (["($3.75)", "-$2", "$1,200.50"], [-3.75, -2, 1200.5]),
        (["nan", "inf", "1e99", "12 kg", "1_0", "1.2.3", "-", "3"], [3]),
    ],
)
def test_the_column_settles_a_cell(cells, values):
    assert list(number_cells.parse("x", cells).values()) == values


@pytest.mark.parametrize("cells", [["1,250", "3"], ["950", "1.200"], ["5%", "0.2"], ["$5", "6 €"]])
def test_an_ambiguous_column_is_refused(cells):
    with pytest.raises(UserError, match="column size"):
        number_cells.parse("size", cells)


def listed(root, cells, **hints):
    rows = [f"{number}.jpg;{cell}" for number, cell in enumerate(cells)]
    for number in range(len(cells)):
        helpers.write(root / f"{number}.jpg", b"image")
    helpers.write(root / "labels.csv", "\n".join(["file;size", *rows]))
    return listing.list_images(str(root), SplitRule(0, 0), Hints(**hints))


def test_a_cell_that_is_no_number_is_reported_and_left_out(tmp_path, capsys):
    images = listed(tmp_path, ["0,5", "tbd", "", "2", "1,25"], regression=True)
    assert {path: label.values for path, label in images.splits["train"].items()} == {
        "0.jpg": (0.5,),
        "3.jpg": (2.0,),
        "4.jpg": (1.25,),
    }
    assert "images whose label is no number: 1 (1.jpg has 'tbd')" in capsys.readouterr().err
    with pytest.raises(UserError, match="needs numbers, but the column size has big, small"):
        listed(tmp_path, ["big", "small", "big", "small", "1"], regression=True)


def test_measurements_without_the_flag_name_it(tmp_path, capsys):
    listed(tmp_path, ["0", "0,33", "0,67", "1"] * 3)
    assert "--regression" in capsys.readouterr().err
    with pytest.raises(UserError, match="--regression"):
        listed(tmp_path, [str(7000 * number) for number in range(12)])
    capsys.readouterr()
    listed(tmp_path, ["0", "1", "2", "3"] * 3)
    assert "--regression" not in capsys.readouterr().err
