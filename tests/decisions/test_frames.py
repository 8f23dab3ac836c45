"""DataFrames in and out, tables that stand alone, and leaks between a user's own Datasets."""

import shutil

import numpy as np
import pandas
import pytest
import tensorflow as tf

from resnet import api
from tests import helpers
from tests.decisions.conftest import RECIPE

pytestmark = pytest.mark.slow


def frame_of(folder):
    frame = pandas.read_csv(folder / "parts.csv", sep=";", decimal=",")
    frame["photo"] = [folder / name for name in frame.pop("file")]
    return frame.set_axis([f"part {number}" for number in range(len(frame))])


def test_dataframes_train_evaluate_and_predict(parts, hold_out, tmp_path):
    estimator = api.Estimator(tmp_path / "run", slice_column="line", **helpers.SMALL | RECIPE)
    new = frame_of(hold_out)
    assert estimator.train_and_evaluate(frame_of(parts))["num_examples"] == 40
    accuracy = estimator.evaluate(new)["top_1_accuracy"]
    assert [row["examples"] for row in helpers.read_csv(tmp_path / "run/per_slice.csv")] == ["100", "50"]
    assert estimator.evaluate()["num_examples"] == 40

    table = estimator.predict_table(new)
    assert table.index.equals(new.index) and table["error"].isna().all()
    assert (table["class_name"] == new["label"]).mean() == pytest.approx(accuracy) and accuracy > 0.7

    paths = new["photo"].astype(str).iloc[:4].copy()
    for inputs in (paths, paths.to_numpy(), np.array(paths.tolist())):
        assert [prediction.file for prediction in estimator.predict(inputs)] == paths.tolist()
    paths.iloc[1:3] = [str(tmp_path / "gone.jpg"), None]
    table = estimator.predict_table(paths)
    assert table["error"].notna().tolist() == table["class_id"].isna().tolist() == [False, True, True, False]
    assert "gone.jpg" in table["error"].iloc[1]


def test_two_dataframes_with_lists_of_tags(parts, hold_out, tmp_path):
    frames = [frame_of(folder).iloc[:40] for folder in (parts, hold_out)]
    frames = [
        frame.assign(label=[[name, "x"][: row % 3] for row, name in enumerate(frame["label"])]) for frame in frames
    ]
    estimator = api.Estimator(tmp_path, multi_label=True, train_steps=2, **helpers.SMALL)
    assert estimator.train_and_evaluate(*frames)["num_examples"] == 40
    assert [row["class_name"] for row in helpers.read_csv(tmp_path / "per_class.csv")] == ["bad", "good", "x"]
    with pytest.raises(api.UserError, match="must name images that are there"):
        estimator.evaluate(frames[0].drop(columns="photo"))


def test_a_bad_file_in_a_folder_does_not_end_its_answers(inspector, hold_out, tmp_path, capsys):
    folder = shutil.copytree(hold_out / "bad", tmp_path / "new")
    good_files = sorted(map(str, folder.iterdir()))
    helpers.write(folder / "0-broken.jpg", b"no image")
    assert sorted(prediction.file for prediction in api.Estimator(inspector).predict(folder)) == good_files
    assert "0-broken.jpg" in capsys.readouterr().err


def test_a_table_of_absolute_paths_needs_no_data_dir(run_dir, hold_out, tmp_path, capsys):
    frame_of(hold_out).iloc[:30].to_csv(tmp_path / "some.csv")
    helpers.run(mode="eval", model_dir=run_dir, labels_csv=tmp_path / "some.csv")
    assert helpers.read_json(run_dir / "eval_results.json")["num_examples"] == 30
    assert "Warning" not in capsys.readouterr().err


def test_datasets_that_were_shuffled_and_then_split(tmp_path, capsys):
    random = np.random.default_rng(0)
    examples = (random.integers(0, 256, (40, 16, 16, 3), np.uint8), np.arange(40) % 2)
    for reshuffles in (True, False):
        both = tf.data.Dataset.from_tensor_slices(examples).shuffle(40, 1, reshuffle_each_iteration=reshuffles)
        estimator = api.Estimator(tmp_path / str(reshuffles), train_steps=1, **helpers.SMALL)
        estimator.train_and_evaluate(lambda _, both=both: both.skip(15), lambda _, both=both: both.take(15))
        assert ("are training images too" in capsys.readouterr().err) == reshuffles
    estimator.evaluate(lambda _: both.skip(10))
    assert "were trained on 25 of these 30" in capsys.readouterr().err


def test_a_class_without_training_images_is_named(small_dir, tmp_path, capsys):
    helpers.write_classes(tmp_path / "two", {"green": 10, "blue": 10}, seed=5)
    helpers.run(model_dir=small_dir, data_dir=tmp_path / "two", train_steps=31)
    assert "No training image has the classes red." in capsys.readouterr().err
