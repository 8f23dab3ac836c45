"""A family of backbones is one module and one row. This file is such a module, and its fixture adds the row."""

import pytest
import tf_keras

from resnet import api
from resnet.catalog import backbones, families, sizes
from resnet.catalog.backbone_spec import BackboneSpec
from resnet.catalog.families import Family
from resnet.common.base.errors import UserError
from resnet.models.builder import Builder, builder_for
from resnet.models.network import Backbone
from resnet.predictor import Predictor
from tests import helpers


def build(params, layers):
    images = tf_keras.Input(sizes.shape(params.image_size))
    initializer = tf_keras.initializers.HeNormal(layers.seed_for("patches"))
    patches = tf_keras.layers.Conv2D(8, 4, 4, kernel_initializer=initializer, **layers.named("patches"))(images)
    return Backbone.from_ends(images, {0: patches, 4: layers.relu(patches, "features")})


BUILDER = Builder(build)


@pytest.fixture
def patch_net(monkeypatch):
    row = Family(
        builder=f"{__name__}:BUILDER",
        backbones=[BackboneSpec("PatchNet", image_size=16, least_size=12, has_batch_norm=False)],
        suggested_weights="somebody/patchnet",
    )
    monkeypatch.setitem(families.FAMILIES, "PatchNet", row)


def test_a_new_family_trains_predicts_and_exports(patch_net, photos, tmp_path, capsys):
    values = {"train_steps": 20, "train_batch_size": 8, "base_learning_rate": 1, "mode": "train"}
    values |= {"export_dir": tmp_path / "export", "export_formats": "litert"}
    helpers.run(backbone="patch_net", data_dir=photos, model_dir=tmp_path, **values)
    assert "--resnet_checkpoint=somebody/patchnet" in capsys.readouterr().out
    assert helpers.weights(tmp_path)["patches/kernel"].shape == (4, 4, 3, 8)

    image = photos / "test/red/0.jpg"
    [prediction] = api.Estimator(tmp_path).predict([image])
    exported = Predictor(tmp_path / "export").predict(image)
    assert prediction.class_name == "red"
    assert exported.probabilities == pytest.approx(prediction.probabilities, abs=0.01)


def test_the_settings_and_the_list_follow_a_new_familys_row(patch_net, photos, tmp_path):
    params = helpers.resolved({"backbone": "PatchNet"}).params
    assert params.image_size == 16
    assert not params.has_batch_norm
    assert "--backbone=PatchNet" in backbones.listing()
    with pytest.raises(UserError, match="PatchNet needs images of 12 px or more"):
        helpers.run(backbone="PatchNet", image_size=8, data_dir=photos, model_dir=tmp_path)


@pytest.mark.parametrize("name", ["resnet", "DINOv2", "MobileNet"])
def test_each_row_names_a_builder(name):
    assert isinstance(builder_for(helpers.resolved({"backbone": name}).params), Builder)


def test_a_backbone_whose_script_is_missing_is_still_of_the_registered_family():
    assert backbones.family_of("unknown") is families.FAMILIES[families.REGISTERED]
    with pytest.raises(UserError, match="needs the script that registers it"):
        backbones.find("unknown")
