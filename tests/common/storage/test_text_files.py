import pytest
from hypothesis import given
from hypothesis import strategies as st

from resnet.common.base.errors import UserError
from resnet.common.storage import text_files
from tests.helpers import write

NAMES = st.sampled_from(["≥5", "5€", "½ full", "菊花", "Роза", "🌹", "rosé", "A\xa0B", "rose"]) | st.text(
    st.characters(categories=["L", "N", "P", "S"]), min_size=1
)


@given(st.lists(NAMES, min_size=1, max_size=6), st.sampled_from(["utf-8", "utf-8-sig", "utf-16"]))
def test_unicode_is_never_taken_for_another_encoding(tmp_path_factory, names, encoding):
    text = "file,label\n" + "".join(f"a/{index}.jpg,{name}\n" for index, name in enumerate(names))
    assert (
        text_files.read_text(str(write(tmp_path_factory.getbasetemp() / "text", text.encode(encoding))), 10**6) == text
    )


@pytest.mark.parametrize("data", ["Роза\nТюльпан\n".encode("cp1251"), "バラ\nひまわり\n".encode("gbk"), b"a\0b\0"])  # noqa: RUF001
def test_other_encodings_are_refused(data, tmp_path):
    with pytest.raises(UserError, match="Save it as UTF-8"):
        text_files.read_text(str(write(tmp_path / "names.txt", data)), 10**6)


@pytest.mark.parametrize("text", ["a;b\n1,5;2\n", "sep=;\na;b\n1,5;2\n", 'a,b\n"1,5",2\n', "\n\na\tb\n1,5\t2"])
def test_the_first_rows_tell_the_delimiter(text, tmp_path):
    assert [cells for _, cells in text_files.csv_rows(str(write(tmp_path / "t.csv", text)), 99)] == [
        ["a", "b"],
        ["1,5", "2"],
    ]
