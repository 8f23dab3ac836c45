"""A target of recall or precision, from the flag to what is served."""

import json
import shutil
import zipfile

import numpy as np
import pytest
import tensorflow as tf

from resnet.common.base.errors import UserError
from resnet.inference import exports, runners
from resnet.predictor import Predictor
from resnet.tools.serving import protocol
from tests import helpers
from tests.decisions.conftest import RECIPE

pytestmark = pytest.mark.slow


def test_everything_decides_by_the_threshold(run_dir, hold_out, tmp_path, capsys):
    plain = helpers.read_csv(run_dir / "per_class.csv")[0]
    helpers.run(mode="eval", model_dir=run_dir, data_dir=hold_out, target_recall="bad:0.95")
    assert "validation images of it" in capsys.readouterr().out
    results = helpers.read_json(run_dir / "eval_results.json")
    bad = helpers.read_csv(run_dir / "per_class.csv")[0]
    assert float(bad["recall"]) == pytest.approx(results["recall"], abs=1e-6)
    assert results["recall"] >= 0.95 > float(plain["recall"])
    assert "The threshold for" in (run_dir / "report.html").read_text()

    helpers.run(mode="predict", model_dir=run_dir, predict_input=hold_out, predict_probabilities=True)
    assert f"Accuracy: {results['top_1_accuracy']:.2%}" in capsys.readouterr().out
    rows = helpers.read_csv(run_dir / "predictions.csv")
    expected = ["bad" if float(row["bad"]) >= results["threshold"] else "good" for row in rows]
    assert [row["class_name"] for row in rows] == expected
    assert any(row["class_name"] == "bad" and float(row["bad"]) < 0.5 for row in rows)

    export = tmp_path / "export"
    helpers.run(mode="export", model_dir=run_dir, export_dir=export, export_formats="saved_model,litert_int8")
    images = [open(row["file"], "rb").read() for row in rows]  # noqa: SIM115
    served = tf.saved_model.load(str(export / "1")).signatures["classify"](tf.constant(images))
    assert [name.decode() for name in served["class_names"].numpy()] == expected
    assert [one.class_name for one in Predictor(export).predict_many(images)] == expected
    request = protocol.PredictRequest("classify", (), in_rows=False)
    answers = runners.load(exports.find(str(export))).run(images)
    assert protocol.reply(request, answers, ["bad", "good"])["outputs"]["class_names"] == expected

    with zipfile.ZipFile(export / "1/model_int8.tflite") as archive:
        [own] = json.loads(archive.read("model.json"))["operating_points"]
    assert own["threshold"] != results["threshold"]
    assert helpers.read_json(export / "1/model.json")["operating_points_by_file"] == {"model_int8.tflite": [own]}
    helpers.run(mode="eval", model_dir=export / "1/model_int8.tflite", data_dir=hold_out)
    rounded = helpers.read_json(export / "1/eval_results.json")
    assert (rounded["threshold"], rounded["num_examples"]) == (own["threshold"], 150)
    assert rounded["recall"] >= 0.95

    helpers.run(mode="eval", model_dir=run_dir, target_recall="none")
    assert helpers.read_csv(run_dir / "per_class.csv")[0] == plain


def test_folds_take_a_new_target_without_their_data(parts, tmp_path, capsys):
    data = shutil.copytree(parts, tmp_path / "data")
    run = tmp_path / "run"
    helpers.train_small(data, run, num_folds=2, target_precision="bad:0.8", **RECIPE)
    assert "out-of-fold images of it" in capsys.readouterr().out
    rows = [row for row in helpers.read_csv(run / "out_of_fold.csv") if row["class_name"] == "bad"]
    assert np.mean([row["true_label"] == "bad" for row in rows]) > 0.8

    shutil.rmtree(data)
    values = {"mode": "export", "model_dir": run, "export_dir": run / "export", "target_recall": "good:0.999"}
    helpers.run(**values, export_formats="onnx")
    assert "The threshold for good is loose" in capsys.readouterr().err
    [point] = helpers.read_json(run / "export/1/model.json")["operating_points"]
    assert (point["class_id"], point["metric"]) == (1, "recall")
    with pytest.raises(UserError, match="A rounded export gets thresholds of its own"):
        helpers.run(**values, export_formats="litert_float16")


def test_a_target_that_cannot_be_met_is_refused_before_training(parts, tmp_path):
    for target, message in (("bda:0.9", "Did you mean bad"), ("bad:0.9,good:0.9", "only one class")):
        with pytest.raises(UserError, match=message):
            helpers.train_small(parts, tmp_path, target_recall=target)
    assert not list(tmp_path.glob("model.ckpt*"))
