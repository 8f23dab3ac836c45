"""Files as released versions wrote them must go on opening."""

import pathlib
import shutil

import numpy as np
import pytest

from resnet.common.base.errors import UserError
from resnet.common.storage.checkpoints import Checkpoint, CheckpointFolder
from resnet.predictor import Predictor
from resnet.report import page as report_page
from tests import helpers

VERSION_1 = helpers.ROOT / "tests" / "formats" / "1"


def test_a_version_1_folder_resumes_on_version_1_records(tmp_path, capsys):
    folder = CheckpointFolder(str(shutil.copytree(VERSION_1 / "model", tmp_path / "run")))
    stored = folder.load_named("best")
    assert (stored.step, stored.arrays["logits/bias"].tolist(), stored.state["examples_seen"]) == (2, [1.5, -2], 16)
    # The stored checkpoint has one array, since a whole one is 90 MB. The names and shapes of the rest are kept.
    shapes = helpers.read_json(VERSION_1 / "array_shapes.json")
    arrays = {name: np.full(shape, 0.01, np.float32) for name, shape in shapes.items()}
    folder.save(Checkpoint(2, arrays | {"optimizer/updates": np.array(2)}, stored.state))
    helpers.run(model_dir=folder.path, data_dir=VERSION_1 / "records", train_steps=3)
    assert "starts afresh" not in capsys.readouterr().err
    assert int(helpers.weights(folder.path)["optimizer/updates"]) == 3
    assert [row["step"] for row in helpers.log_rows(tmp_path / "run")] == [1, 2, 2, 3, 3]


def test_a_version_1_report_and_export_open(tmp_path):
    page = pathlib.Path(report_page.write([str(VERSION_1 / "reported")], str(tmp_path / "page.html"))).read_text()
    assert all(words in page for words in ("images/s, waiting", "As the network sees them", "The confusion matrix"))
    prediction = Predictor(VERSION_1 / "export").predict(helpers.picture(helpers.COLOURS["green"]))
    assert prediction.class_name == "green"


def test_newer_versions_are_refused(tmp_path):
    shutil.copytree(VERSION_1, tmp_path, dirs_exist_ok=True)
    helpers.write(tmp_path / "records" / "manifest.json", '{"format_version": 2}')
    with pytest.raises(UserError, match=r"manifest\.json has format version 2"):
        helpers.run(model_dir=tmp_path / "model", data_dir=tmp_path / "records")
    helpers.write(tmp_path / "model" / "params.yaml", "format_version: 2\nnew_section: {}")
    with pytest.raises(UserError, match=r"params\.yaml has format version 2"):
        helpers.run(model_dir=tmp_path / "model", mode="eval")
