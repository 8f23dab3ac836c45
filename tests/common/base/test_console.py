from resnet.common.base import console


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
