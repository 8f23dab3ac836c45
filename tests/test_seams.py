"""A kind of task and a mode can each be added from outside, as one piece of code and one row."""

import dataclasses

import numpy as np
import pytest
import tensorflow as tf

from resnet.modes import trained_model
from resnet.predictor import Predictor
from resnet.settings.modes import MODES, Mode
from resnet.startup.context import Outcome
from resnet.tasks import kinds
from resnet.tasks.single_label import SingleLabel
from tests import helpers


@dataclasses.dataclass(frozen=True)
class Shortlist(SingleLabel):
    """It has its own selection, activation, metric and output."""

    name = "shortlist"
    setting = "skip_host_call"  # A real task declares a setting of its own.
    main_metric = "shortlist_size"
    whole_set_metrics = ("shortlist_size",)
    extra_outputs = ("shortlist",)

    def probabilities(self, logits):
        return super().probabilities(logits / 2)

    def logits(self, probabilities):
        return 2 * super().logits(probabilities)

    def activation(self, logits):
        return tf.nn.softmax(logits / 2)

    def decisions(self, probabilities):
        return {"shortlist": probabilities >= 0.3}

    def scores(self, labels, likeliest, probabilities):
        return {"shortlist_size": float(self.decisions(probabilities)["shortlist"].sum(1).mean())}


def test_a_new_task_trains_reports_predicts_and_exports(photos, tmp_path, monkeypatch):
    monkeypatch.setattr(kinds, "TASKS", [Shortlist, *kinds.TASKS])
    helpers.train_small(photos, tmp_path, skip_host_call=True, train_steps=5, export_dir=tmp_path / "export")
    assert helpers.read_json(tmp_path / "best_checkpoint.json")["metric"] == "shortlist_size"
    assert "shortlist_size" in (tmp_path / "report.html").read_text()

    image = photos / "test/red/0.jpg"
    helpers.run(mode="predict", model_dir=tmp_path, skip_host_call=True, predict_input=image)
    [row] = helpers.read_csv(tmp_path / "predictions.csv")
    assert row["class_name"] in row["shortlist"].split()
    assert Predictor(tmp_path / "export").predict(image).probability == pytest.approx(float(row["probability"]), 1e-4)
    outputs = tf.saved_model.load(str(tmp_path / "export/1")).signatures["classify"](tf.constant([image.read_bytes()]))
    assert np.array(list(helpers.COLOURS))[outputs["shortlist"][0]].tolist() == row["shortlist"].split()


def count_weights(context):
    model = trained_model.for_predictions(context)
    print(f"{sum(array.size for array in model.weights.values())} weights")
    return Outcome()


def test_a_new_mode_gets_a_trained_model_and_true_notices(small_trained, monkeypatch, capsys):
    monkeypatch.setitem(MODES, "count", Mode(f"{__name__}:count_weights", always_reads_data=False))
    helpers.run(mode="count", model_dir=small_trained, train_epochs=2)
    arrays = helpers.weights(small_trained)
    output = capsys.readouterr()
    assert f"{sum(arrays[name].size for name in arrays if 'optimizer' not in name)} weights" in output.out
    assert "train_epochs has no effect with --mode=count" in output.err
