"""Weight averaging, progressive resizing, early stopping and the like, in whole runs."""

import dataclasses
import shutil
import types

import h5py
import numpy as np
import pytest
import tensorflow as tf
import tf_keras
from hypothesis import given
from hypothesis import strategies as st

from resnet.common.base.errors import UserError
from resnet.common.hooks.periodic import EarlyStopping
from resnet.common.storage.checkpoints import Checkpoint, CheckpointFolder, model_weights
from resnet.imagenet_input import ImageNetInput
from resnet.pipeline.features import IMAGES
from resnet.settings import phases
from resnet.settings.params import Params
from resnet.training.model_fn import Classifier
from tests import helpers
from tests.helpers import changed, log_rows, read_json, run, train_small, train_tiniest, weights


def assert_resumes_bit_for_bit(folder):
    """Repeats the run of six steps from its checkpoint before the last."""
    resumed = shutil.copytree(folder, folder.with_name("resumed"), ignore=shutil.ignore_patterns("*ckpt-6.*"))
    assert CheckpointFolder(str(resumed)).steps() == [4]
    run(model_dir=resumed, mode="train")
    whole = weights(folder)
    again = weights(resumed)
    assert int(whole["optimizer/updates"]) == 6
    assert [name for name in whole if not np.array_equal(whole[name], again[name])] == []


@pytest.mark.usefixtures("without_report_batch")
def test_a_resnets_own_methods_resume_bit_for_bit(photos, tmp_path):
    values = helpers.RESNET_METHODS | {"train_steps": 6, "mode": "train", "bn_refresh_batches": 0}
    train_tiniest(photos, tmp_path / "whole", save_checkpoints_steps=4, **values)
    assert_resumes_bit_for_bit(tmp_path / "whole")


def test_a_run_with_every_other_method_resumes_bit_for_bit(photos, tmp_path, monkeypatch):
    sizes, training = [], ImageNetInput.training
    monkeypatch.setattr(ImageNetInput, "training", lambda *given: sizes.append(given[3]) or training(*given))
    values = helpers.GENERAL_METHODS | {"train_image_sizes": "8,12", "train_steps": 6, "mode": "train"}
    train_small(photos, tmp_path / "whole", save_checkpoints_steps=4, bn_momentum=0, bn_refresh_batches=4, **values)
    assert list(dict.fromkeys(sizes)) == [8, 12]
    assert_resumes_bit_for_bit(tmp_path / "whole")


@pytest.fixture(scope="module")
def averaged(photos, tmp_path_factory):
    folder = tmp_path_factory.mktemp("averaged")
    values = {"moving_average_decay": 0.3, "bn_momentum": 0, "bn_refresh_batches": 0, "base_learning_rate": 2}
    train_small(photos, folder, train_steps=4, save_checkpoints_steps=1, keep_checkpoint_max=0, **values)
    return folder


def test_the_average_is_tensorflows_and_covers_the_statistics(averaged):
    for name in ("logits/kernel", "early_bn/moving_variance"):
        variable, count = tf.Variable(weights(averaged, 1)[f"average/{name}"]), tf.Variable(1)
        reference = tf.train.ExponentialMovingAverage(0.3, count)
        reference.apply([variable])
        for step in (2, 3, 4):
            variable.assign(weights(averaged, step)[name])
            count.assign(step)
            reference.apply([variable])
        np.testing.assert_allclose(weights(averaged)[f"average/{name}"], reference.average(variable), atol=1e-6)


def test_evaluation_and_the_flagged_export_use_the_average(averaged, photos, tmp_path, capsys):
    def loss(folder, **values):
        run(model_dir=folder, mode="eval", **values)
        return read_json(folder / "eval_results.json")["loss"]

    during, stored = read_json(averaged / "eval_results.json")["loss"], CheckpointFolder(str(averaged)).load(4)
    plain = shutil.copytree(averaged, tmp_path / "plain")
    CheckpointFolder(str(plain)).save(Checkpoint(4, model_weights(stored.arrays, averaged=True), stored.state))
    assert loss(averaged) == pytest.approx(during) == loss(plain)
    assert loss(averaged, moving_average_decay=0) != pytest.approx(during)
    for flag, name in ((False, "logits/bias"), (True, "average/logits/bias")):
        values = {"export_dir": tmp_path / str(flag), "export_formats": "keras", "export_moving_average": flag}
        run(model_dir=averaged, mode="export", **values)
        assert ("pass --export_moving_average" in capsys.readouterr().err) != flag
        with h5py.File(tmp_path / str(flag) / "1" / "weights.h5") as file:
            np.testing.assert_array_equal(file["logits/logits/bias:0"], stored.arrays[name])
    loss(plain, moving_average_decay=0.9)
    assert "trained without a moving average" in capsys.readouterr().err


def test_fine_tuning_starts_from_the_average(averaged, photos, tmp_path):
    train_small(photos, tmp_path, resnet_checkpoint=averaged, freeze="backbone", mode="train", train_steps=1)
    stored = weights(averaged)
    assert not np.array_equal(stored["late_conv/kernel"], stored["average/late_conv/kernel"])
    np.testing.assert_array_equal(weights(tmp_path)["late_conv/kernel"], stored["average/late_conv/kernel"])


def test_a_short_run_evaluates_well_with_an_average_and_no_batch_norm_momentum(photos, tmp_path):
    train_small(
        photos,
        tmp_path,
        train_steps=30,
        steps_per_eval=30,
        moving_average_decay=0.9999,
        bn_momentum=0,
        bn_refresh_batches=4,
        base_learning_rate=1,
    )
    assert log_rows(tmp_path)[-1]["top_1_accuracy"] == 1.0


@given(
    st.lists(st.sampled_from([8, 16, 32]), max_size=5), st.integers(1, 50), st.none() | st.floats(0, 9), st.booleans()
)
def test_every_step_has_its_size_and_its_frozen_layers(sizes, steps, thaw, augment):
    params = Params(train_image_sizes=tuple(sizes), train_steps=steps, freeze="stem", unfreeze_epoch=thaw)
    params = dataclasses.replace(params, num_train_images=4096, augment_while_frozen=augment)
    plans = phases.of(params)
    for step in range(steps):
        plan = [plan for plan in plans if plan.first_step <= step][-1]
        assert plan.frozen == (thaw is None or step < thaw * 4 - 1e-9)
        resized = sizes and (augment or not plan.frozen)
        assert plan.image_size == (sizes[step * len(sizes) // steps] if resized else 224)


def test_flip_averaging_is_the_mean_of_both_views():
    params = Params(resnet_depth=10, width_multiplier=0.125, image_size=16, num_label_classes=3, precision="float32")
    images = np.random.default_rng(0).integers(0, 256, (3, 16, 16, 3)).astype(np.uint8)
    own, mirrored = (Classifier(params).infer({IMAGES: view}) for view in (images, images[:, :, ::-1]))
    assert not np.allclose(own, mirrored, atol=1e-5)
    both = Classifier(dataclasses.replace(params, eval_flip=True)).infer({IMAGES: images})
    np.testing.assert_allclose(both, (own + mirrored) / 2, atol=1e-6)


@given(
    st.lists(st.integers(0, 6), min_size=1, max_size=12), st.integers(1, 3), st.sampled_from([0, 1.5]), st.booleans()
)
def test_early_stopping_equals_keras(values, patience, delta, lower):
    keras = tf_keras.callbacks.EarlyStopping("m", delta, patience, mode="min" if lower else "max")
    keras.set_model(types.SimpleNamespace(stop_training=False))
    keras.on_train_begin()
    for epoch, value in enumerate(values):
        keras.on_epoch_end(epoch, {"m": value})
        assert (
            EarlyStopping(patience, delta, lower).is_due(dict(enumerate(values[: epoch + 1])))
            == keras.model.stop_training
        )
        if keras.model.stop_training:
            break


def test_a_run_stops_early_stays_stopped_and_exports_its_best(photos, tmp_path, capsys):
    values = {"early_stopping_patience": 2, "early_stopping_min_delta": 9, "steps_per_eval": 2, "train_steps": 100}
    train_small(photos, tmp_path, early_stopping_metric="loss", bn_refresh_batches=2, **values)
    folder = CheckpointFolder(str(tmp_path))
    assert (folder.steps()[-1], folder.load_newest().final) == (6, True)
    folder.offer_best(4, 2.0)
    run(model_dir=tmp_path, export_dir=tmp_path / "export", base_learning_rate=0.02)
    assert helpers.saved_params(tmp_path).base_learning_rate == 0.1
    output = capsys.readouterr().out
    assert (output.count("Stopping early at step 6: loss"), "Exported step 4" in output, folder.steps()[-1]) == (
        2,
        True,
        6,
    )
    run(model_dir=tmp_path, early_stopping_patience=3)
    assert folder.steps()[-1] == 8


@pytest.mark.usefixtures("without_report_batch")
def test_earlier_layers_take_their_lower_rates(trained, photos, tmp_path):
    values = {"resnet_checkpoint": trained, "data_dir": photos, "freeze": "none", "mode": "train", "train_steps": 1}
    values |= {"optimizer": "adamw", "weight_decay": 0, "base_learning_rate": 0.32, "train_batch_size": 8}
    run(model_dir=tmp_path, backbone_lr_factor=0.5, layer_lr_decay=0.5, warmup_epochs=0, **values)
    start, after = weights(trained), weights(tmp_path)
    layers = ("logits", *(f"stage{stage}_block1_shortcut_conv" for stage in (4, 3, 2, 1)), "stem_conv")
    moved = [np.abs(after[f"{layer}/kernel"] - start[f"{layer}/kernel"]).max() for layer in layers]
    assert moved == pytest.approx([0.01 / 2**back for back in range(6)], rel=0.01)  # Adam's first step is its rate.


def test_a_class_of_weight_zero_is_never_learnt(photos, tmp_path):
    train_small(photos, tmp_path, class_weights="red:0", train_steps=20, mode="train", base_learning_rate=1)
    run(model_dir=tmp_path, mode="predict")
    assert {row["class_name"] for row in helpers.read_csv(tmp_path / "predictions.csv")} == {"blue", "green"}


@pytest.mark.usefixtures("without_report_batch")
def test_another_head_starts_anew_on_cached_features_and_travels_with_the_folder(trained, photos, tmp_path):
    head = {"head_stages": "2,4", "head_pooling": "avg_max", "head_layers": "[batch_norm,dense:7:gelu,dropout:0.1]"}
    run(model_dir=tmp_path, data_dir=photos, resnet_checkpoint=trained, freeze="stage3", train_steps=20, **head)
    after = weights(tmp_path)
    assert (after["head2/kernel"].shape, after["logits/kernel"].shape) == ((2 * (32 + 128), 7), (7, 3))
    assert {name[:6] for name in changed(weights(trained), after)} == {"stage4", "logits"}
    during = read_json(tmp_path / "eval_results.json")["loss"]
    run(mode="eval", data_dir=photos, resnet_checkpoint=tmp_path, model_dir=tmp_path / "other")
    assert read_json(tmp_path / "other" / "eval_results.json")["loss"] == pytest.approx(during, rel=1e-4)


@pytest.mark.parametrize(
    ("values", "message"),
    [
        ({"norm_act_layer": "evonorm_s0"}, "needs --pre_activation"),
        ({"enable_lars": True, "optimizer": "adamw"}, "enable_lars conflicts"),
        ({"head_pooling": "flatten", "train_image_sizes": 8}, "ties the network to one size"),
        ({"head_stages": 3}, "must have 4"),
        ({"color_jitter": "1,1"}, "one value, or three"),
        ({"backbone": "xception"}, "Xception needs images of 71 px"),
        ({"resnet_checkpoint": "imagenet"}, "--backbone must name their model"),
        ({"export_moving_average": True, "export_dir": "export"}, "needs a moving_average_decay"),
    ],
)
def test_settings_that_cannot_work_are_refused(values, message, photos, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(UserError, match=message):
        train_tiniest(photos, tmp_path, **values)
