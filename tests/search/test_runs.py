"""Searches over tiny backbones, and schedules that are fitted to a time."""

import dataclasses
import shutil
import signal

import numpy as np
import pytest

from resnet.api import Estimator, Stopped, UserError
from resnet.features import dinov2_onnx
from resnet.predictor import Predictor
from resnet.search import candidates, running, schedule
from resnet.search.candidates import Weights
from resnet.trained.runner import ModelRunner
from tests import helpers

pytestmark = pytest.mark.slow


@pytest.fixture
def extracted(monkeypatch):
    """Has each crop that goes through a DINOv2."""
    crops = []
    extract = dinov2_onnx.Dinov2Extractor._features
    monkeypatch.setattr(
        dinov2_onnx.Dinov2Extractor, "_features", lambda self, crop: crops.append(crop) or extract(self, crop)
    )
    return crops


def test_the_winner_is_an_ordinary_model_folder(dinov2, faint, tmp_path, capsys):
    run = tmp_path / "run"
    helpers.run(data_dir=faint, model_dir=run, time_limit="10m", export_dir=run / "export", export_formats="onnx")
    board = helpers.read_csv(run / "leaderboard.csv")
    assert len(board) >= 12 and {row["eval_flip"] for row in board} == {"true", "false"}
    assert float(board[0]["score"]) == max(float(row["score"]) for row in board) > 0.6
    held_out = helpers.read_csv(run / "out_of_fold.csv")
    assert len(held_out) == 90
    assert np.mean([row["class_name"] == row["true_label"] for row in held_out]) == pytest.approx(
        float(board[0]["score"]), abs=1e-6
    )
    assert "Expect:" in capsys.readouterr().out and board[0]["head"] in (run / "report.html").read_text()

    promised = helpers.read_json(run / "eval_results.json")
    assert (promised["split"], promised["num_examples"]) == ("test", 24)
    for model, tolerance in ((run, 1e-4), (run / "export", 0.02)):  # An ONNX file's images are resized by Pillow.
        scores = Estimator(model, data_dir=faint).evaluate(split="test")
        assert scores["loss"] == pytest.approx(promised["loss"], abs=tolerance)
    with pytest.MonkeyPatch.context() as patch:  # The search has left every image's features in the cache.
        patch.setattr(ModelRunner, "run", None)
        helpers.run(mode="audit", data_dir=faint, resnet_checkpoint=run, model_dir=tmp_path / "audit")
    assert (tmp_path / "audit/audit.csv").exists()
    shutil.rmtree(faint / "train")
    estimator = Estimator(run, reject_unknown=0.9)
    noise = np.random.default_rng(0).choice(np.uint8([0, 255]), (8, 8, 3))
    assert next(estimator.predict(noise)).known is False
    assert np.mean([prediction.known for prediction in estimator.predict(faint / "test")]) > 0.6


def test_a_stopped_search_ends_as_an_unbroken_one_and_new_images_cost_only_themselves(
    dinov2, faint, extracted, tmp_path, monkeypatch
):
    settings = {"data_dir": faint, "time_limit": 600, "resize_mode": "squash"}
    add_trial = running._Search._add_trial

    def stop_in_the_second_pass(search, candidate, seconds):
        add_trial(search, candidate, seconds)
        if candidate.features.eval_flip:
            search.stop_request.signal_number = signal.SIGTERM
            search._stop_if_asked()

    with monkeypatch.context() as patch, pytest.raises(Stopped):
        patch.setattr(running._Search, "_add_trial", stop_in_the_second_pass)
        Estimator(tmp_path / "stopped", **settings).train_and_evaluate()
    assert len(list((tmp_path / "stopped").glob("model.ckpt-*.json"))) == 1
    resumed = Estimator(tmp_path / "stopped", **settings).train_and_evaluate()
    whole = Estimator(tmp_path / "whole", feature_cache_mb=0, **settings).train_and_evaluate()
    assert resumed == whole
    assert not helpers.changed(helpers.weights(tmp_path / "stopped"), helpers.weights(tmp_path / "whole"))

    winner = helpers.read_csv(tmp_path / "stopped/leaderboard.csv")[0]
    helpers.write(faint / "train/a/new.jpg", helpers.encoded(helpers.picture((160, 110, 110))))
    (faint / "train/a/0.jpg").rename(faint / "train/b/moved.jpg")
    extracted.clear()
    helpers.run(model_dir=tmp_path / "stopped", time_limit=600)
    [again] = helpers.read_csv(tmp_path / "stopped/leaderboard.csv")
    assert (again["head"], again["image_size"]) == (winner["head"], winner["image_size"])
    assert len(extracted) <= 4 + 4 * helpers.runtime.machine.cores()  # Its views, twice; and the latency's batches.
    assert len(helpers.read_csv(tmp_path / "stopped/out_of_fold.csv")) == 91


def test_tags_and_groups_on_a_resnet_with_a_kernel_head(trained, tmp_path, monkeypatch, capsys):
    weights = Weights(str(trained), (16, 32, 64, 128), 0.001, 0, 0)
    missing = Weights(str(tmp_path / "missing"), (8,) * 4, 0.001, 0, 0)
    monkeypatch.setattr(candidates, "LADDER", [(weights, 16), (missing, 16)])
    monkeypatch.setattr(candidates, "HEADS", candidates.HEADS[:1])
    rows = ["file,tags,group"]
    for number in range(64):
        tags = [tag for bit, tag in enumerate(("red", "green", "blue")) if number >> bit & 1]
        colour = [220 if tag in tags else 40 for tag in ("red", "green", "blue")]
        helpers.write(tmp_path / f"data/{number}.jpg", helpers.encoded(helpers.picture(colour, number)))
        rows.append(f"{number}.jpg,{' '.join(tags)},{number // 4}")
    helpers.write(tmp_path / "data/labels.csv", "\n".join(rows))
    found_groups = []
    save = running.saving.save
    monkeypatch.setattr(running.saving, "save", lambda *values: found_groups.append(values[2]) or save(*values))
    run = tmp_path / "run"
    values = {"multi_label": True, "eval_flip": True, "resize_mode": "squash", "test_split": 0.25}
    helpers.run(
        data_dir=tmp_path / "data",
        model_dir=run,
        time_limit=600,
        export_dir=run / "export",
        export_formats="keras",
        **values,
    )
    assert "goes on without these weights" in capsys.readouterr().err
    assert np.unique(found_groups[0], return_counts=True)[1].min() >= 4
    assert helpers.read_json(run / "eval_results.json")["mean_average_precision"] > 0.95
    assert Predictor(run / "export").predict(tmp_path / "data/5.jpg").tags == ("blue", "red")


@pytest.mark.parametrize(
    ("values", "message"),
    [
        ({"time_limit": 1}, r"too short for 114 images on this machine. Give \d+ s at least"),
        ({"time_limit": 600, "max_latency_ms": 0.001}, "No model is fast enough"),
        ({"time_limit": 600, "num_folds": 2}, "cannot go with num_folds"),
    ],
)
def test_what_cannot_be_had_is_refused(dinov2, faint, tmp_path, values, message):
    with pytest.raises(UserError, match=message):
        helpers.run(data_dir=faint, model_dir=tmp_path / "run", **values)


def test_a_recipe_is_shortened_to_the_time_and_a_larger_limit_goes_on(photos, tmp_path, monkeypatch, capsys):
    measure = schedule._measure
    monkeypatch.setattr(schedule, "_measure", lambda *values: dataclasses.replace(measure(*values), step=1000.0))
    values = {"mode": "train", "train_epochs": 10, "warmup_epochs": 2}
    helpers.train_small(photos, tmp_path, time_limit=16_000, **values)
    assert "15 of 60 steps fit" in capsys.readouterr().out
    params = helpers.saved_params(tmp_path)
    assert (params.train_steps, params.warmup_epochs, helpers.log_rows(tmp_path)[-1]["step"]) == (15, 0.5, 15)
    helpers.train_small(photos, tmp_path, time_limit=16_000, **values)
    assert "Nothing to train" in capsys.readouterr().out
    helpers.run(mode="train", model_dir=tmp_path, time_limit=100_000)
    params = helpers.saved_params(tmp_path)
    assert (params.train_steps, params.warmup_epochs, helpers.log_rows(tmp_path)[-1]["step"]) == (60, 2, 60)


def test_a_search_has_an_operating_point_from_its_out_of_fold_answers(dinov2, faint, tmp_path, capsys, monkeypatch):
    monkeypatch.setattr(candidates, "HEADS", candidates.HEADS[:1])
    run = tmp_path / "run"
    helpers.run(data_dir=faint, model_dir=run, time_limit=300, target_recall="a:0.8")
    assert helpers.saved_params(run).head.has_kernel
    assert "of 30 out-of-fold images of it" in capsys.readouterr().out
    rows = [row for row in helpers.read_csv(run / "out_of_fold.csv") if row["true_label"] == "a"]
    assert np.mean([row["class_name"] == "a" for row in rows]) > 0.9
    searched = helpers.read_json(run / "eval_results.json")
    helpers.run(mode="eval", model_dir=run)
    assert helpers.read_json(run / "eval_results.json") == pytest.approx(searched, abs=1e-3)

    helpers.run(mode="export", model_dir=run, export_dir=run / "export", export_formats="litert_int8")
    [point] = helpers.read_json(run / "export/1/model.json")["operating_points_by_file"]["model_int8.tflite"]
    assert point["threshold"] == pytest.approx(searched["threshold"], abs=0.05)
    helpers.run(mode="eval", model_dir=run / "export", data_dir=faint)
    assert helpers.read_json(run / "export/eval_results.json")["loss"] == pytest.approx(searched["loss"], abs=0.03)
