"""Evaluation, prediction and export of a trained folder."""

import shutil
import threading

import numpy as np
import pytest
import tensorflow as tf

from resnet.common.base.errors import UserError
from resnet.common.storage.checkpoints import CheckpointFolder
from tests import helpers, small_network
from tests.helpers import encoded, log_rows, picture, read_csv, read_json, run, write
from tests.odd_images import odd_red_images, rotated, upright


def predictions(model_dir, **values):
    run(mode="predict", model_dir=model_dir, **values)
    return read_csv(model_dir / "predictions.csv")


@pytest.mark.parametrize("batch", [1, 8, 64])
def test_37_images_are_37_at_any_batch(batch, small_dir, small_trained):
    (small_dir / "eval_results.json").unlink()
    run(mode="eval", model_dir=small_dir, eval_batch_size=batch)
    results, expected = read_json(small_dir / "eval_results.json"), read_json(small_trained / "eval_results.json")
    for name in ("loss", "calibration_error"):
        assert results.pop(name) == pytest.approx(expected.pop(name), rel=1e-3)
    assert results == expected


def test_the_test_split_and_an_earlier_checkpoint(small_dir):
    run(mode="eval", model_dir=small_dir, eval_split="test", checkpoint=15)
    results = read_json(small_dir / "eval_results.json")
    assert (results["num_examples"], results["global_step"], results["split"]) == (6, 15, "test")
    with pytest.raises(UserError, match=r"no checkpoint 7\. It has steps 15, 30"):
        run(mode="eval", model_dir=small_dir, checkpoint=7)


def test_eval_runs_once_unless_asked_to_follow(small_dir, tmp_path):
    folder, before = CheckpointFolder(str(small_dir)), len(log_rows(small_dir))
    last = folder.load(30)
    (small_dir / "model.ckpt-30.json").unlink()
    run(mode="eval", model_dir=small_dir)
    done = threading.Event()

    def finish_the_run():
        while len(log_rows(small_dir)) < before + 2 and not done.wait(0.1):
            pass
        folder.save(last)

    trainer = threading.Thread(target=finish_the_run)
    trainer.start()
    try:
        run(mode="eval", model_dir=small_dir, eval_timeout=120)
    finally:
        done.set()
        trainer.join()
    assert [row["step"] for row in log_rows(small_dir)[before:]] == [15, 15, 30]
    with pytest.raises(UserError, match="has no checkpoint"):
        run(mode="eval", model_dir=tmp_path / "empty", eval_timeout=0.1)


def test_predict_defaults_to_the_test_split(small_dir, capsys):
    rows = predictions(small_dir, num_test_images=5, predict_batch_size=4)
    ranks = [f"{column}{rank}" for rank in ("", "_2", "_3") for column in ("class_name", "class_id", "probability")]
    assert list(rows[0]) == ["file", *ranks, "true_label"]
    assert [row["class_name"] for row in rows] == [row["true_label"] for row in rows]
    assert "Accuracy: 100.00% (5 of 5" in capsys.readouterr().out


def test_predict_takes_any_image_at_any_depth_and_goes_on_past_a_bad_one(small_dir, tmp_path, capsys, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name, data in {**odd_red_images(), "broken.jpg": b"\xff\xd8\xff", "notes.txt": b"text"}.items():
        write(tmp_path / "=new" / "red" / "deep" / name, data)
    rows = predictions(small_dir, predict_input="=new", predict_top_k=2)
    assert ("class_name_2" in rows[0], "class_name_3" in rows[0]) == (True, False)
    assert {row["file"] for row in rows} == {f"'=new/red/deep/{name}" for name in odd_red_images()}
    assert {(row["class_name"], row["true_label"]) for row in rows} == {("red", "red")}
    assert "Skipping =new/red/deep/broken.jpg" in capsys.readouterr().err


def test_predict_takes_a_file_a_glob_or_records(small_dir, photos, tmp_path):
    assert [row["class_name"] for row in predictions(small_dir, predict_input=photos / "test/green/0.jpg")] == ["green"]
    assert len(predictions(small_dir, predict_input=photos / "test" / "*" / "1.jpg")) == 3
    path = helpers.write_records(tmp_path / "a.tfrec", [{"image": encoded(picture((9, 9, 200))), "id": b"abc"}])
    [row] = predictions(small_dir, predict_input=path)
    assert (row["file"], row["class_name"], "true_label" in row) == ("abc", "blue", False)
    with pytest.raises(UserError, match="holds no image"):
        predictions(small_dir, predict_input=small_dir / "eval")


def test_the_export_answers_as_predict_does_in_a_session_without_our_code(model_dir, trained, tmp_path):
    images = {
        "a.jpg": encoded(picture(helpers.COLOURS["red"], size=(90, 50))),
        "b.png": encoded(picture(helpers.COLOURS["green"], size=(20, 70)), "PNG"),
        "c.jpg": rotated(6, "JPEG"),
        "d.jpg": encoded(upright(), quality=95),
        "e.webp": odd_red_images()["webp.jpeg"],
    }
    paths = [write(tmp_path / "new" / name, data) for name, data in images.items()]
    rows = predictions(model_dir, predict_input=tmp_path / "new")
    answers = helpers.served(trained / "export" / "1", *paths)
    assert answers["classify"]["classes"] == [int(row["class_id"]) for row in rows]
    assert answers["classify"]["class_names"] == [row["class_name"] for row in rows]
    probabilities = np.array(answers["classify"]["probabilities"])
    np.testing.assert_allclose(probabilities.max(1), [float(row["probability"]) for row in rows], atol=1e-5)
    np.testing.assert_allclose(probabilities[2], probabilities[3], atol=0.02)
    np.testing.assert_allclose(answers["serving_default"]["probabilities"], probabilities[:1], atol=1e-5)


def test_exporting_again_adds_a_version_with_the_saved_settings(small_dir, trained, tmp_path):
    shutil.copytree(trained / "export", tmp_path / "export")
    run(mode="export", model_dir=small_dir, export_dir=tmp_path / "export", checkpoint="best", class_names="x,y,z")
    assert sorted(path.name for path in (tmp_path / "export").iterdir()) == ["1", "2"]
    assert read_json(tmp_path / "export" / "2" / "assets.extra" / "model.json")["preprocessing"]["image_size"] == 16
    signatures = tf.saved_model.load(str(tmp_path / "export" / "2")).signatures
    images = [picture(colour) for colour in helpers.COLOURS.values()]
    assert signatures["classify_pixels"](tf.constant(np.stack(images)))["class_names"].numpy().tolist() == [
        b"x",
        b"y",
        b"z",
    ]
    assert signatures["embed"](tf.constant([encoded(images[0])]))["embeddings"].shape == (1, small_network.FEATURES)
    with pytest.raises(tf.errors.InvalidArgumentError):  # As docs/export.md says.
        signatures["classify"](tf.constant([encoded(images[0], "TIFF")]))
