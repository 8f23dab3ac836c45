"""Which file the audit's table goes to."""

import pytest

from resnet.common.storage.text_files import NewerFormatError
from resnet.report import audit_table
from tests import helpers


def write(folder, text, corrections=""):
    return audit_table.write(str(folder), text, str(corrections))


def test_a_table_is_replaced_unless_it_was_edited_or_holds_the_corrections(tmp_path, capsys):
    table = tmp_path / "audit.csv"
    assert write(tmp_path, "first") == write(tmp_path, "second") == str(table)
    assert capsys.readouterr().err == ""

    assert write(tmp_path, "third", corrections=table) == str(tmp_path / "audit-2.csv")
    assert "audit.csv holds the corrections" in capsys.readouterr().err
    assert table.read_text() == "second"

    table.write_text("edited")
    assert write(tmp_path, "fourth") == str(tmp_path / "audit-2.csv")
    assert "audit.csv was edited" in capsys.readouterr().err
    assert table.read_text() == "edited"


@pytest.mark.parametrize("damaged", ["{", '{"format_version": 1}', '{"format_version": 1, "tables": 3}', "[]"])
def test_damaged_digests_get_a_notice_and_no_table_is_lost(damaged, tmp_path, capsys):
    write(tmp_path, "first")
    (tmp_path / "audit.json").write_text(damaged)
    assert write(tmp_path, "second") == str(tmp_path / "audit-2.csv")
    assert f"Notice: {tmp_path / 'audit.json'}" in capsys.readouterr().err
    assert (tmp_path / "audit.csv").read_text() == "first"
    assert list(helpers.read_json(tmp_path / "audit.json")["tables"]) == ["audit-2.csv"]


def test_digests_of_a_newer_release_are_refused_and_kept(tmp_path):
    digests = helpers.write(tmp_path / "audit.json", '{"format_version": 2}')
    with pytest.raises(NewerFormatError, match=r"audit\.json has format version 2"):
        write(tmp_path, "first")
    assert list(tmp_path.iterdir()) == [digests]
    assert digests.read_text() == '{"format_version": 2}'
