"""Start weights, freezing and cached features."""

import numpy as np
import pytest
import safetensors.numpy

from resnet.catalog import class_names
from resnet.catalog.architecture import Architecture
from resnet.catalog.head import LOGITS_VARIABLES
from resnet.common.base.errors import UserError
from resnet.common.optim.rules import RULES
from resnet.pipeline import preprocessing
from resnet.settings.params import Params
from resnet.training.model_fn import Classifier
from resnet.weights import sources, timm_family
from tests import helpers, reference_data
from tests.helpers import changed, log_rows, run, weights
from tests.reference_data import TIMM


@pytest.fixture
def two_classes(tmp_path):
    return helpers.write_classes(tmp_path / "two", {"sea": 20, "tree": 20})


def test_defaults_fine_tune_the_last_stage_under_a_new_head(trained, two_classes, tmp_path, capsys):
    run(data_dir=two_classes, model_dir=tmp_path / "run", resnet_checkpoint=trained, train_steps=12)
    assert "skipped logits/kernel and logits/bias" in capsys.readouterr().out
    before, after = weights(trained), weights(tmp_path / "run")
    assert changed(before, after) == {name for name in before if name.startswith(("stage4", "logits"))}
    assert log_rows(tmp_path / "run")[0]["step"] == 1
    assert log_rows(tmp_path / "run")[-1]["top_1_accuracy"] == 1.0


def test_adamws_default_rate_grows_with_the_root_of_the_batch():
    def peak(batch, optimizer):
        return RULES[optimizer].default_rate(batch, "all") * batch / 256

    assert [peak(batch, "adamw") for batch in (32, 128, 512)] == pytest.approx([5e-4, 1e-3, 2e-3])
    assert peak(1024, "momentum") == pytest.approx(0.4)


def test_cached_features_cost_one_pass_and_change_nothing(small_trained, two_classes, tmp_path, monkeypatch):
    import tensorflow as tf

    prepared, original = [], preprocessing.for_evaluation

    def counting(encoded, params):
        with tf.control_dependencies([tf.numpy_function(lambda: prepared.append(1) or 0, [], tf.int64)]):
            return tf.identity(original(encoded, params))

    monkeypatch.setattr(preprocessing, "for_evaluation", counting)
    values = {"data_dir": two_classes, "resnet_checkpoint": small_trained, "freeze": "backbone", "train_batch_size": 8}
    run(model_dir=tmp_path / "kept", train_steps=20, steps_per_eval=10, **values)
    assert len(prepared) == 32 + 4
    run(model_dir=tmp_path / "plain", train_steps=20, steps_per_eval=10, cache_memory_mb=0, **values)
    assert len(prepared) > 36 + 20 * 8
    assert changed(weights(small_trained), weights(tmp_path / "kept")) == set(LOGITS_VARIABLES)
    np.testing.assert_allclose(*(weights(tmp_path / name)["logits/kernel"] for name in ("kept", "plain")), atol=1e-3)


def test_frozen_layers_stay_until_they_are_unfrozen_and_the_run_resumes(small_trained, photos, tmp_path):
    folder, start = tmp_path / "run", weights(small_trained)
    values = {"freeze": "backbone", "unfreeze_epoch": 1, "train_batch_size": 16, "bn_refresh_batches": 2}
    run(data_dir=photos, model_dir=folder, resnet_checkpoint=small_trained, mode="train", train_steps=2, **values)
    run(model_dir=folder, train_steps=5, steps_per_eval=3)
    assert changed(start, weights(folder, 3)) == set(LOGITS_VARIABLES)
    assert changed(start, weights(folder, 5)) == {name for name in start if not name.startswith("optimizer/")}


def test_an_explicit_conflict_with_the_weights_is_an_error(trained, photos, tmp_path):
    with pytest.raises(UserError, match="has resnet_depth=10, but 50 was asked for"):
        run(data_dir=photos, model_dir=tmp_path, resnet_checkpoint=trained, resnet_depth=50)


def test_a_1001_class_checkpoint_loses_its_background(tmp_path):
    arrays = reference_data.tf1_arrays("resnet18", classes=1001)
    prefix = reference_data.write_tf1_checkpoint(tmp_path, arrays)
    for name in (prefix, f"{prefix}.index"):
        found = sources.load(name)
        np.testing.assert_array_equal(found.arrays["logits/kernel"], arrays["dense/kernel"][:, 1:])
        assert found.class_names[:2] == ("tench", "goldfish")
    with pytest.raises(UserError, match="Give it as --resnet_checkpoint"):
        run(data_dir="demo", model_dir=tmp_path)


def test_a_safetensors_file_brings_its_configuration(tmp_path):
    architecture = Architecture(18, resnet_variant="torchvision")
    names = timm_family.variable_names(architecture)
    ours = {name: reference_data.seeded_weight(name, shape) for name, shape in architecture.variable_shapes(2).items()}
    theirs = {names[n]: np.ascontiguousarray(a.transpose(3, 2, 0, 1) if a.ndim == 4 else a.T) for n, a in ours.items()}
    safetensors.numpy.save_file(theirs, tmp_path / "model.safetensors")
    config = '{"label_names": ["a", "b"], "pretrained_cfg": {"input_size": [3, 96, 96], "interpolation": "bilinear"}}'
    helpers.write(tmp_path / "config.json", config)
    found = sources.load(str(tmp_path / "model.safetensors"))
    assert (found.architecture, found.class_names, changed(ours, found.arrays)) == (architecture, ("a", "b"), set())
    assert (found.preprocessing["image_size"], found.preprocessing["eval_resize"]) == (96, "antialiased_bilinear")
    safetensors.numpy.save_file(theirs | {"layer1.0.cbam.fc1.weight": np.zeros(1)}, tmp_path / "model.safetensors")
    with pytest.raises(UserError, match=r"missing or extra: layer1\.0\.cbam\.fc1\.weight"):
        sources.load(str(tmp_path))


@pytest.mark.parametrize(("name", "message"), [("weights.pth", "never read"), ("gone.safetensors", "does not exist")])
def test_unusable_weights_are_named(name, message, tmp_path):
    helpers.write(tmp_path / "weights.pth", b"\x80\x02 a pickle")
    with pytest.raises(UserError, match=f"{name}.*{message}"):
        sources.load(str(tmp_path / name))


@pytest.mark.hub
@pytest.mark.parametrize("name", ["timm/resnet18.a1_in1k", "timm/resnet50.a1_in1k"])
def test_timm_logits(name):
    start = helpers.from_hub(name)
    assert (start.class_names, start.preprocessing["eval_crop_fraction"]) == (class_names.imagenet(), 0.95)
    params = Params(resnet_depth=start.architecture.resnet_depth, resnet_variant="torchvision", precision="float32")
    classifier = Classifier(params)
    for variable_name, variable in classifier.model_fn().variables.items():
        variable.assign(start.arrays[variable_name])
    image = np.random.RandomState(0).standard_normal((1, 224, 224, 3)).astype(np.float32)
    logits = classifier.network.model(np.concatenate([image, image]))[0, :20]
    np.testing.assert_allclose(logits, TIMM[name]["logits"], atol=1e-3)


@pytest.mark.hub
@pytest.mark.usefixtures("with_grappler")
def test_predictions_from_jpeg_files_agree_with_timm(imagenet_sample, tmp_path, capsys):
    helpers.from_hub("timm/resnet18.a1_in1k")
    run(mode="predict", resnet_checkpoint="timm/resnet18.a1_in1k", predict_input=imagenet_sample, model_dir=tmp_path)
    expected, rows = TIMM["timm/resnet18.a1_in1k"]["top_1"], helpers.read_csv(tmp_path / "predictions.csv")
    agree = [int(row["class_id"]) == expected[row["file"].rpartition("/")[2]][0] for row in rows]
    assert len(agree) == len(expected)
    assert np.mean(agree) >= 0.97
    assert "of 124 labelled images" in capsys.readouterr().out


@pytest.mark.hub
def test_microsofts_resnet_50_is_timms_under_other_names():
    theirs, timms = helpers.from_hub("microsoft/resnet-50"), helpers.from_hub("timm/resnet50.a1_in1k")
    assert (theirs.architecture, theirs.class_names) == (timms.architecture, class_names.imagenet())
    assert (theirs.arrays.keys(), changed(theirs.arrays, timms.arrays)) == (timms.arrays.keys(), set())
    assert (theirs.preprocessing["eval_crop_fraction"], theirs.preprocessing["mean_rgb"]) == (
        0.875,
        (0.485, 0.456, 0.406),
    )


@pytest.mark.hub
@pytest.mark.parametrize(
    ("recipe", "weights_name", "moved", "values"),
    [
        ("finetune_fast", "timm/resnet18.a1_in1k", (), {}),
        ("finetune_dinov2", "facebook/dinov2-small", (), {"image_size": 28, "train_steps": 20}),
        (
            "finetune_best",
            "timm/resnet50.a1_in1k",
            ("stage3", "stage4"),
            {"train_steps": 8, "train_image_sizes": 32, "random_crop": False},
        ),
    ],
)
@pytest.mark.usefixtures("without_report_batch")
def test_the_fine_tuning_recipes_learn_and_move_only_their_layers(
    recipe, weights_name, moved, values, photos, tmp_path
):
    start = helpers.from_hub(weights_name).arrays
    values = {"image_size": 32, "train_batch_size": 12, "base_learning_rate": 0.02, "bn_refresh_batches": 4} | values
    run(config_file=helpers.ROOT / "configs" / f"{recipe}.yaml", data_dir=photos, model_dir=tmp_path, **values)
    assert changed(start, weights(tmp_path)) == {name for name in start if name.startswith((*moved, "logits"))}
    assert log_rows(tmp_path)[-1]["top_1_accuracy"] > 0.75  # Chance is a third. So few steps vary by processor.
