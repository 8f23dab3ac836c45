"""Whole training runs on a tiny network."""

import numpy as np
import pytest

from resnet.common.base import runtime
from resnet.common.base.errors import UserError
from resnet.common.storage.checkpoints import CheckpointFolder
from resnet.resnet_main import read_flags
from resnet.settings import model_folder
from resnet.settings.params import SCHEMA
from resnet.tasks.single_label import SingleLabel
from tests import helpers
from tests.helpers import changed, log_rows, read_json, run, saved_params, train_small, weights


def steps(model_dir):
    return CheckpointFolder(str(model_dir)).steps()


def test_a_short_run_learns_and_evaluation_agrees(trained):
    results = read_json(trained / "eval_results.json")
    assert (results["num_examples"], results["global_step"]) == (37, 30)
    assert results["top_1_accuracy"] > 0.95
    assert results["loss"] < 0.3


def test_top_5_accuracy_is_the_share_of_labels_among_the_five_likeliest_classes(tmp_path):
    """Twelve classes share three colours, and the run is short, so that some labels are not among the five."""
    names = [f"class{number:02}" for number in range(12)]
    helpers.write_classes(tmp_path / "data" / "train", dict.fromkeys(names, 2))
    helpers.write_classes(tmp_path / "data" / "val", dict.fromkeys(names, 3), seed=1)
    folder = tmp_path / "run"
    train_small(tmp_path / "data", folder, train_steps=2)
    run(mode="predict", model_dir=folder, predict_input=tmp_path / "data" / "val", predict_probabilities=True)
    ranks = []
    for row in helpers.read_csv(folder / "predictions.csv"):
        probabilities = np.array([float(row[name]) for name in names])
        ranks.append(np.sum(probabilities > float(row[row["true_label"]])))
    top_4, top_5, top_6 = (np.mean(np.array(ranks) < k) for k in (4, 5, 6))
    assert top_4 < top_5 < top_6
    assert read_json(folder / "eval_results.json")["top_5_accuracy"] == pytest.approx(top_5)


def test_the_logs_hold_the_same_rows(trained):
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    rows = log_rows(trained)
    assert [row["step"] for row in rows] == [5, 10, 15, 15, 20, 25, 30, 30]
    training = [row for row in rows if "loss" in row]
    for row in training:
        assert min(row["learning_rate"], row["images_per_sec"], row["train_accuracy"]) > 0
        assert 0 < row["input_wait_fraction"] < 1
    table, newer = helpers.read_csv(trained / "training_log.csv"), {*SingleLabel.whole_set_metrics, "calibration_error"}
    assert [{key: cell for key, cell in row.items() if cell} for row in table] == [
        {key: str(value) for key, value in row.items() if key not in newer} for row in rows
    ]
    assert [event.step for event in EventAccumulator(str(trained)).Reload().Tensors("loss")] == [5, 10, 15, 20, 25, 30]
    assert len(EventAccumulator(str(trained / "eval")).Reload().Tensors("top_1_accuracy")) == 2


def test_params_yaml_keeps_given_apart_and_feeds_back(trained, photos):
    saved = model_folder.read(str(trained))
    assert (saved.given["train_steps"], saved.derived["class_names"]) == (30, ("blue", "green", "red"))
    fed_back = SCHEMA.build(read_flags([f"--config_file={trained / 'params.yaml'}"]))
    for name in ("data_dir", "train_steps", "base_learning_rate", "lr_schedule", "eval_resize", "image_size"):
        assert getattr(fed_back, name) == getattr(saved_params(trained), name)


def test_seven_steps_are_seven_with_fewer_images_than_a_batch(tmp_path):
    data = helpers.write_classes(tmp_path / "data", {"blue": 3, "red": 3})
    values = {"iterations_per_loop": 5, "save_checkpoints_steps": 2, "keep_checkpoint_max": 2}
    train_small(data, tmp_path / "run", mode="train", train_steps=7, eval_after_training=True, **values)
    assert steps(tmp_path / "run") == [6, 7]
    assert int(weights(tmp_path / "run")["optimizer/updates"]) == 7
    assert [row["step"] for row in log_rows(tmp_path / "run") if "split" in row] == [7]
    assert read_json(tmp_path / "run" / "eval_results.json")["top_5_accuracy"] == 1.0  # It covers both classes.


def test_divergence_names_the_step_and_keeps_the_last_good_checkpoint(small_dir):
    with pytest.raises(UserError, match=r"NaN or infinite at step 3[2-9]\. The checkpoint of step 30 is intact"):
        run(model_dir=small_dir, base_learning_rate=1e30, train_steps=60)
    assert steps(small_dir) == [15, 30]
    assert all(np.isfinite(array).all() for array in weights(small_dir).values())


def test_resuming_refuses_another_network(model_dir):
    with pytest.raises(UserError, match="resnet_depth is 10 there, not 50"):
        run(model_dir=model_dir, resnet_depth=50)


def test_resuming_lists_differences(small_dir, capsys):
    run(model_dir=small_dir, train_epochs=6, train_batch_size=16, base_learning_rate=0.01, save_checkpoints_secs=1e-3)
    notices = capsys.readouterr().err
    assert "train_batch_size: 8 -> 16" in notices
    assert "base_learning_rate: 0.1 -> 0.01" in notices
    # 240 of the 288 images of six epochs were seen, so three steps remain. The first is saved because of the time.
    assert (saved_params(small_dir).train_steps, steps(small_dir)[-1]) == (33, 33)
    assert 31 in steps(small_dir)


def test_a_damaged_newest_checkpoint_is_redone_exactly(small_dir, small_trained, capsys):
    with open(small_dir / "model.ckpt-30.safetensors", "r+b") as file:
        file.seek(10_000)
        file.write(b"damage")
    run(model_dir=small_dir)
    assert "Skipping the checkpoint of step 30" in capsys.readouterr().err
    assert not changed(weights(small_trained), weights(small_dir))
    assert [row["step"] for row in log_rows(small_dir)] == [row["step"] for row in log_rows(small_trained)]


@pytest.mark.parametrize("values", [{}, {"base_learning_rate": 0.02, "random_erasing": 1}])
def test_a_finished_run_trains_no_more_and_records_nothing_that_it_did_not_use(values, model_dir, trained, capsys):
    run(model_dir=model_dir, **values)
    output = capsys.readouterr()
    assert ("Nothing to train" in output.out, "0.02" in output.out) == (True, False)
    assert ("no effect on its weights" in output.err, "base_learning_rate: 0.1 -> 0.02" in output.err) == (
        bool(values),
    ) * 2
    assert log_rows(model_dir) == log_rows(trained)
    for name in ("params.yaml", "report.html", "report/batch.json"):
        assert (model_dir / name).read_bytes() == (trained / name).read_bytes()


def test_a_finished_run_is_not_passed_off_as_pruned(model_dir, trained):
    with pytest.raises(UserError, match="trained with other compression settings"):
        run(model_dir=model_dir, target_sparsity=0.9)
    assert (model_dir / "params.yaml").read_bytes() == (trained / "params.yaml").read_bytes()


@pytest.mark.parametrize(
    ("folder", "values"),
    [
        ("small_dir", {"precision": "bfloat16"}),
        ("small_dir", {"precision": "float16"}),
        ("model_dir", {"data_format": "channels_first"}),  # Only a ResNet has that layout.
    ],
)
def test_other_precisions_and_layouts_train_and_export_as_float32(folder, values, photos, request):
    model_dir = request.getfixturevalue(folder)
    run(model_dir=model_dir, mode="train", train_steps=32, export_dir=model_dir / "export", **values)
    before = weights(model_dir, 30)
    moved = changed(before, weights(model_dir))
    assert moved >= {name for name in before if not name.startswith("optimizer/") and not name.endswith("gamma")}
    tf = runtime.tensorflow()
    graph = (model_dir / "export" / "1" / "saved_model.pb").read_bytes()
    assert b"NCHW" not in graph.replace(b"NHWC\x12\x04NCHW", b"").replace(b"NCHW_VECT_C", b"")
    classify = tf.saved_model.load(str(model_dir / "export" / "1")).signatures["classify"]
    answer = classify(tf.constant([(photos / "test" / "red" / "0.jpg").read_bytes()]))
    assert (answer["class_names"].numpy().tolist(), answer["probabilities"].dtype) == ([b"red"], tf.float32)


def test_fake_data_and_the_basic_pipeline_run(photos, tmp_path, capsys):
    train_small(
        "null", tmp_path / "fake", train_steps=2, num_eval_images=11, eval_batch_size=4, use_tpu=True, num_cores=8
    )
    notices = capsys.readouterr().err
    assert "The data is fake" in notices
    assert "use_tpu=True, num_cores=8 give way" in notices
    assert read_json(tmp_path / "fake" / "eval_results.json")["num_examples"] == 11
    values = {"input_pipeline": "basic", "pre_activation": True, "optimizer": "adamw", "bn_refresh_batches": 0}
    helpers.train_tiniest(photos, tmp_path / "basic", train_steps=2, **values)
    assert read_json(tmp_path / "basic" / "eval_results.json")["num_examples"] == 37
