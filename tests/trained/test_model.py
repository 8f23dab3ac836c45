"""A trained model is opened in one way, is never changed by scoring, and is all that its users need."""

import shutil

import numpy as np
import pytest
import tensorflow as tf

from resnet.api import Estimator, UserError
from resnet.predictor import Predictor
from tests import helpers


def pairs(seed, labels):
    labels = np.array(labels)
    noise = np.random.default_rng(seed).integers(0, 150, (len(labels), 16, 16, 3))
    images = (noise + 100 * np.eye(3)[labels][:, None, None]).astype(np.uint8)
    return lambda params: tf.data.Dataset.from_tensor_slices((images, labels))


def fitted_files(folder):
    return {path.name: path.read_bytes() for path in (folder / "confidence").iterdir()}


@pytest.mark.slow
def test_scoring_another_dataset_fits_nothing_again(tmp_path):
    estimator = Estimator(tmp_path, calibrate=True, reject_unknown=0.9, train_steps=10, **helpers.SMALL)
    estimator.train_and_evaluate(pairs(0, [0, 1, 2] * 8), pairs(1, [0, 1, 2] * 4))
    before = fitted_files(tmp_path)
    other = pairs(2, [0, 0, 1, 2] * 5)
    metrics = estimator.evaluate(other)
    assert fitted_files(tmp_path) == before
    probabilities = np.array([prediction.probabilities for prediction in estimator.predict(other)])
    assert metrics["loss"] == pytest.approx(-np.log(probabilities[range(20), [0, 0, 1, 2] * 5]).mean(), abs=1e-4)


def test_a_first_temperature_from_other_data_is_not_stored(small_dir, tmp_path, capsys):
    other = helpers.write_classes(tmp_path / "other", dict.fromkeys(helpers.COLOURS, 10), seed=7)
    helpers.run(mode="eval", model_dir=small_dir, data_dir=other, calibrate=True, eval_split="validation")
    assert "holds for this command only" in capsys.readouterr().err
    assert list(fitted_files(small_dir)) == ["wishes.json"]
    helpers.run(mode="eval", model_dir=small_dir)
    assert "on 37 validation images" in capsys.readouterr().out
    assert len(fitted_files(small_dir)) == 2


def test_a_hold_out_is_scored_with_the_temperature_of_the_models_own_data(small_dir, tmp_path, capsys):
    other = helpers.write_classes(tmp_path / "other", dict.fromkeys(helpers.COLOURS, 10), seed=7)
    helpers.run(mode="eval", model_dir=small_dir, data_dir=other, calibrate=True)
    assert "on 37 validation images" in capsys.readouterr().out
    assert len(fitted_files(small_dir)) == 2


def test_folds_with_an_average_and_a_temperature_export_and_teach(photos, tmp_path, capsys):
    folds = tmp_path / "folds"
    values = {"num_folds": 2, "calibrate": True, "moving_average_decay": 0.9, "train_steps": 20}
    helpers.train_small(photos, folds, export_dir=tmp_path / "export", export_formats="keras", **values)
    assert Predictor(tmp_path / "export").predict(photos / "test/red/0.jpg").class_name == "red"
    capsys.readouterr()
    helpers.train_small(photos, tmp_path / "student", teacher=folds, preview=True)
    warnings = capsys.readouterr().err
    assert "The teacher was trained on 37 of these validation images" in warnings
    assert "test images" not in warnings


def test_corrections_stay_with_their_data(photos, tmp_path, capsys):
    table = helpers.write(tmp_path / "fixes.csv", "file,suggested_label\nval/red/0.jpg,\n")
    run = tmp_path / "run"
    values = {"corrections": table, "train_steps": 1, "export_formats": "keras"}
    helpers.train_small(photos, run, export_dir=tmp_path / "export", **values)
    assert str(tmp_path) not in (tmp_path / "export/1/model.json").read_text()
    copy = shutil.copytree(photos, tmp_path / "copy")
    helpers.run(mode="eval", model_dir=tmp_path / "export", data_dir=copy, corrections=table)
    assert "on 36 images" in capsys.readouterr().out
    table.unlink()
    for model in (tmp_path / "export", run):
        helpers.run(mode="eval", model_dir=model, data_dir=copy)
        output = capsys.readouterr()
        assert "on 37 images" in output.out
        assert "pass --corrections again" in output.err


@pytest.mark.parametrize(
    ("checkpoint", "message"), [("best", "needs an evaluation"), (2, "will not be there when training ends, only 3")]
)
def test_a_checkpoint_that_will_not_exist_is_refused_before_training(photos, tmp_path, checkpoint, message):
    with pytest.raises(UserError, match=message):
        helpers.train_small(photos, tmp_path, mode="train", train_steps=3, checkpoint=checkpoint, export_dir=tmp_path)
    assert not list(tmp_path.glob("model.ckpt*"))


def test_a_checkpoint_that_is_said_to_have_no_effect_has_none(photos, tmp_path, capsys):
    helpers.train_small(photos, tmp_path, mode="train", train_steps=1, checkpoint="best")
    assert "checkpoint has no effect without export_dir or an evaluation" in capsys.readouterr().err
    assert (tmp_path / "model.ckpt-1.json").exists()
