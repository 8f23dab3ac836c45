import shutil

import numpy as np
import pytest
import tensorflow as tf

from resnet.common.base.errors import UserError
from resnet.settings.params import Params
from resnet.training import distillation
from tests import helpers


@pytest.mark.parametrize("has_tags", [False, True])
def test_the_divergence_is_kullback_and_leiblers(has_tags):
    taught, logits = np.random.default_rng(0).normal(0, 3, (2, 4, 5)).astype(np.float32)
    p, q = (np.exp(one / 2) for one in (taught, logits))
    p, q = (np.hstack([one / (1 + one), 1 / (1 + one)]) if has_tags else one / one.sum(1)[:, None] for one in (p, q))
    found = distillation.kl_divergence(Params(multi_label=has_tags).task, tf.constant(taught), tf.constant(logits), 2.0)
    np.testing.assert_allclose(found, 4 * (p * np.log(p / q)).sum(1), rtol=1e-4)


@pytest.mark.parametrize("size", [(6, 9), (20, 25)])
def test_the_teacher_gets_the_same_crop_at_its_own_size(size):
    images = np.random.default_rng(0).integers(0, 256, (2, 12, 16, 3), np.uint8)
    expected = tf.image.resize(images, size, antialias=True)
    np.testing.assert_allclose(distillation._resized(tf.constant(images), size), expected, atol=0.01)


@pytest.mark.parametrize("more", [{"mixup_alpha": 0.2}, {"engine": "jax", "logical_devices": 2}])
def test_images_without_labels_teach_what_the_labels_cannot(photos, trained, tmp_path, capsys, more):
    """The three labelled images are all red, whatever their folders say."""
    for number, name in enumerate(helpers.COLOURS):
        picture = helpers.picture(helpers.COLOURS["red"], number)
        helpers.write(tmp_path / "data" / "train" / name / "0.jpg", helpers.encoded(picture))
    shutil.copytree(photos / "val", tmp_path / "data" / "val")
    values = {"teacher": trained, "unlabeled_dir": photos / "train", "train_steps": 30, "steps_per_eval": 30}
    values |= {"bn_refresh_batches": 4}
    helpers.train_small(tmp_path / "data", tmp_path / "run", image_size=20, **values, **more)
    assert helpers.read_json(tmp_path / "run" / "eval_results.json")["top_1_accuracy"] > 0.9
    assert helpers.saved_params(tmp_path / "run").num_train_images == 3 + 48
    assert not any("teacher" in name for name in helpers.weights(tmp_path / "run"))
    assert f"{photos / 'train'}: 48 images" in capsys.readouterr().out


def test_a_student_follows_the_teacher_by_class_name_and_resumes_exactly(photos, model_dir, tmp_path, capsys):
    """The student has two of the teacher's classes, and its labels are swapped."""
    for name, other in (("green", "red"), ("red", "green")):
        shutil.copytree(photos / "train" / name, tmp_path / "data" / "train" / other)
        shutil.copytree(photos / "train" / name, tmp_path / "data" / "val" / name)
    values = {"teacher": model_dir, "teacher_weight": 1, "unlabeled_dir": photos / "test", "train_steps": 20}
    values |= {"save_checkpoints_steps": 10, "bn_refresh_batches": 4}
    helpers.train_small(tmp_path / "data", whole := tmp_path / "whole", **values)
    assert helpers.read_json(whole / "eval_results.json")["top_1_accuracy"] == 1
    shown = "".join(capsys.readouterr())
    assert "Only 2 of the teacher's 3 classes" in shown and "trained on 32 of these validation images" in shown
    for path in shutil.copytree(whole, cut := tmp_path / "cut").glob("model.ckpt-20.*"):
        path.unlink()
    helpers.run(model_dir=cut)
    assert "resuming step 10" in capsys.readouterr().out
    assert not helpers.changed(helpers.weights(whole), helpers.weights(cut))
    shutil.rmtree(model_dir)
    helpers.run(model_dir=cut)
    assert "Nothing to train" in capsys.readouterr().out


def test_a_teacher_that_cannot_teach_is_refused(photos, trained, tmp_path):
    other = helpers.write_classes(tmp_path / "other", {"cats": 4, "red": 4})
    for data, values, message in (
        (other, {"teacher": trained}, "must know each class"),
        (photos, {"teacher": trained / "export"}, "not a model folder"),
        (photos, {"teacher": trained, "multi_label": True}, "without --multi_label"),
        (photos, {"teacher": trained, "unlabeled_dir": trained / "report"}, "holds no image"),
        (photos, {"teacher": trained, "teacher_image_size": 24, "teacher_temperature": 0}, "above 0"),
        (photos, {"needs_teacher": True}, "needs --teacher"),
    ):
        with pytest.raises(UserError, match=message):
            helpers.train_small(data, tmp_path / "run", **values)
