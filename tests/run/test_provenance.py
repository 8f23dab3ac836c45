"""Data that changes under a model folder."""

import shlex
import shutil

import pytest

from resnet import resnet_main
from resnet.common.base.errors import UserError
from resnet.common.storage.checkpoints import CheckpointFolder
from resnet.inference import exports
from tests import helpers
from tests.helpers import read_json, run


@pytest.fixture
def data(photos, tmp_path):
    return shutil.copytree(photos, tmp_path / "data")


def advised(error):
    return [word for word in shlex.split(str(error.value).splitlines()[-1]) if word.startswith("--") and "=" in word]


def test_a_finished_run_exports_its_weights_once_and_refuses_corrected_labels(trained, data, tmp_path, capsys):
    folder = shutil.copytree(trained, tmp_path / "run")
    values = {"model_dir": folder, "data_dir": data, "export_dir": folder / "export"}
    run(**values)
    output = capsys.readouterr()
    assert ("already has these weights" in output.out, "data has changed" in output.err) == (True, False)
    for first, second in (("red", "blue"), ("blue", "red")):  # The counts stay as they were.
        (data / "train" / first / "0.jpg").rename(data / "train" / second / f"was_{first}.jpg")
    with pytest.raises(UserError, match=r"data has changed.*other images or labels.*Nothing was trained or exported"):
        run(**values)
    with pytest.raises(UserError, match=r"other compression settings \(target_sparsity.*(?s:.*)--target_sparsity=0\.5"):
        run(model_dir=folder, target_sparsity=0.5)
    assert exports.versions(str(folder / "export")) == [1]


def test_scores_on_other_labels_do_not_compete_and_trained_images_are_not_quietly_held_out(small_dir, data, capsys):
    assert CheckpointFolder(str(small_dir)).best().score > 0.9
    for index in range(6):
        (data / "train/red" / f"{index}.jpg").rename(data / "val/blue" / f"moved{index}.jpg")
    run(model_dir=small_dir, data_dir=data, train_steps=31)
    errors, best = capsys.readouterr().err, CheckpointFolder(str(small_dir)).best()
    assert (best.step, best.score < 0.9) == (31, True)
    assert "train had 48 images, and has 42" in errors
    assert "were trained on 6 of these 43 validation images" in errors
    run(model_dir=small_dir, mode="eval")
    assert "were trained on 6 of these 43 validation images" in capsys.readouterr().err
    run(resnet_checkpoint=small_dir, mode="eval", data_dir=data)
    assert "were trained on 6 of these 43 validation images" in capsys.readouterr().err


def test_only_pruned_checkpoints_compete_once_pruning_is_asked_for(small_dir):
    CheckpointFolder(str(small_dir)).offer_best(30, 2.0)
    run(model_dir=small_dir, train_steps=32, target_sparsity=0.9, pruning_end=1, bn_refresh_batches=0)
    assert (helpers.weights(small_dir, "best")["late_conv/kernel"] == 0).mean() == pytest.approx(0.9, abs=0.01)


def test_the_advice_for_a_new_class_keeps_the_recipe(model_dir, data, capsys):
    helpers.write_classes(data / "train", {"amber": 4}, seed=9)
    with pytest.raises(UserError, match="classes that the model does not: amber") as error:
        run(model_dir=model_dir, data_dir=data)
    resnet_main.run([*advised(error), "--preview"])
    output = capsys.readouterr().out
    assert all(text in output for text in ("4: amber, blue", "ResNet-10", "at 16 px", "30 steps", "at batch 8"))
    assert (model_dir.parent / "run-2" / "preview.html").exists()


def test_classes_that_are_matched_by_place_may_not_move(data, tmp_path):
    with pytest.raises(UserError, match=r"the model does not: blue\. The model has bleu, which"):
        helpers.train_small(data, tmp_path / "run", class_names="red,green,bleu")
    helpers.train_small(data, tmp_path / "run", class_names="bleu,vert,rouge", train_steps=1, mode="train")
    for split in ("train", "val", "test"):
        (data / split / "red").rename(data / split / "crimson")
    with pytest.raises(
        UserError, match="stand for blue, green, red, in that order, but the data now has blue, crimson"
    ):
        run(model_dir=tmp_path / "run", mode="eval")


def test_a_damaged_byte_in_the_cache_is_converted_again(small_dir, data, capsys):
    run(model_dir=small_dir, data_dir=data, mode="eval")
    cache = capsys.readouterr().out.partition(", into ")[2].partition(".\n")[0]
    with open(f"{cache}/validation-00000-of-00001", "r+b") as file:
        file.seek(9000)
        file.write(b"damage")
    run(model_dir=small_dir, data_dir=data, mode="eval")
    assert "is damaged. Converting the images again" in capsys.readouterr().err
    assert read_json(small_dir / "eval_results.json")["num_examples"] == 37


def test_a_version_1_folder_keeps_its_split_and_a_new_one_has_the_newest():
    saved = helpers.model_folder.read(str(helpers.ROOT / "tests/formats/1/model"))
    resumed = helpers.resolved({}, saved=saved, has_checkpoint=True)
    assert (resumed.params.split_version, helpers.resolved().params.split_version) == (1, 2)
    assert helpers.resolved({}, saved=resumed.as_saved(), has_checkpoint=True).params.split_version == 1
    assert helpers.resolved({}, saved=helpers.resolved().as_saved(), has_checkpoint=True).params.split_version == 2
