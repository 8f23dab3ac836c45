import numpy as np
import pytest

from resnet.modes.find_lr import suggestion
from tests import helpers


def test_the_suggestion_is_a_tenth_of_the_rate_at_the_lowest_loss_or_none():
    rates = np.logspace(-5, 1, 7)
    assert suggestion(rates, [0.1, 2, 2, 1.5, 0.5, 1, 9], initial_steps=2) == pytest.approx(0.01)
    assert suggestion(rates, [2, 2, 2, 1.99, 2, 3, 9], initial_steps=2) is None


def test_the_ramp_suggests_a_rate_and_leaves_the_folder_alone(photos, small_dir, tmp_path, capsys):
    before = {path: path.read_bytes() for path in small_dir.rglob("*") if path.is_file()}
    helpers.run(mode="find_lr", model_dir=small_dir, find_lr_steps=20)
    assert {path.name for path in small_dir.iterdir() if path.is_file() and path not in before} == {
        "find_lr.html",
        "find_lr.json",
    }
    assert all(path.read_bytes() == content for path, content in before.items())
    helpers.train_small(photos, tmp_path / "new", mode="find_lr", find_lr_steps=50)
    found = helpers.read_json(tmp_path / "new" / "find_lr.json")
    assert found["rates"][0] == pytest.approx(1e-6) and 1e-3 < found["suggested_rate"] <= 1
    assert found["value"] == pytest.approx(found["suggested_rate"] * 256 / 8, rel=0.06)
    assert f"--base_learning_rate={found['value']}" in capsys.readouterr().out
    assert sorted(path.name for path in (tmp_path / "new").iterdir()) == ["find_lr.html", "find_lr.json"]
