import io
import logging
import os
import sys

import pytest

from resnet.common.base import console, runtime
from tests import helpers


def test_progress_is_a_bar_on_a_terminal_and_lines_elsewhere(capsys, monkeypatch):
    with console.Progress("Training", 4, "steps") as progress:
        progress.advance(1, "loss 2", line=True)
    assert capsys.readouterr().out.startswith("Training: 1/4 steps, loss 2, 00:0")
    monkeypatch.setattr(console, "_has_terminal", lambda: True)
    with console.Progress("Training", 4, "steps") as progress:
        progress.advance(1, "loss 2", line=True)
    output = capsys.readouterr()
    assert (output.out, "0/4" in output.err) == ("", True)


def test_users_text_cannot_drive_the_terminal(capsys):
    console.info("rosé \x1b[2J \udcff")
    assert capsys.readouterr().out == "rosé \\x1b[2J \\udcff\n"


@pytest.mark.parametrize("verbose", [False, True])
def test_verbose_shows_what_tensorflow_prints_as_it_starts(verbose, capfd):
    with runtime.as_a_command(verbose), runtime.hidden_stderr():
        os.write(2, b"from C++")
        assert logging.getLogger("tensorflow").isEnabledFor(logging.WARNING) == verbose
    assert capfd.readouterr().err == "from C++" * verbose


def test_the_reason_of_an_import_that_aborts_is_shown(tmp_path):
    stub = helpers.write(tmp_path / "tensorflow.py", "import os; os.write(2, b'F0000 a wrong libtpu\\n'); os.abort()")
    flags = helpers.flags(data_dir="fake", model_dir=tmp_path / "run")
    result = helpers.python(helpers.MAIN, *flags, env=os.environ | {"PYTHONPATH": str(stub.parent)}, cwd=tmp_path)
    assert result.stderr.startswith("F0000 a wrong libtpu\nError: The process ended while TensorFlow loaded.")


def test_a_notebook_gets_a_bar_that_rewrites_its_line(monkeypatch):
    output = type("OutStream", (io.StringIO,), {"__module__": "ipykernel.iostream"})()
    monkeypatch.setattr(sys, "stdout", output)
    with console.Progress("Training", 10, "steps") as progress:
        progress.advance(5, line=True)
    assert "\rTraining:   0%" in output.getvalue() and "\n" not in output.getvalue()
