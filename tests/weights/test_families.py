"""timm's ResNets and DINOv2, against what timm and transformers make of the same seeded weights."""

import json

import numpy as np
import pytest
import safetensors.numpy

from resnet.catalog.architecture import Architecture
from resnet.catalog.transformer import Transformer
from resnet.common.base.errors import UserError
from resnet.export import for_timm
from resnet.export.source import ExportSource
from resnet.predictor import Predictor
from resnet.settings.params import Params
from resnet.training.model_fn import Classifier
from resnet.weights import dinov2, sources, timm_family
from tests import helpers, reference_data

REFERENCE = helpers.ROOT / "tests" / "reference" / "families.json"
IMAGES = np.random.RandomState(0).standard_normal((2, 42, 70, 3)).astype(np.float32)
RESNET_D = {"use_resnetd_stem": True, "resnetd_shortcut": True, "resnet_variant": "torchvision"}
SMALL = {"vit_layers": 4, "vit_width": 24, "vit_heads": 2, "vit_grid": 4}
NETWORKS = {
    "ecaresnext": Architecture(14, **RESNET_D, stem_channels=(24, 32, 64), cardinality=32, base_width=4, use_eca=True),
    "seresnet": Architecture(10, resnet_variant="timm", se_ratio=1 / 16),
    "resnetrs": Architecture(14, **RESNET_D | {"resnet_variant": "timm"}, replace_stem_max_pool=True, se_ratio=0.25),
    "dinov2": Transformer(**SMALL, vit_mlp_width=96),
    "dinov2_swiglu": Transformer(**SMALL, vit_mlp_width=64, vit_swiglu=True),
}


def stored(folder, name, config, prefix="", classes=3):
    shape = NETWORKS[name]
    arrays = {key: reference_data.seeded_weight(key, one) for key, one in shape.variable_shapes(classes).items()}
    if isinstance(shape, Transformer):
        names = {key: "dinov2." * ("logits" not in key) + dinov2.their_name(key, shape.vit_swiglu) for key in arrays}
        arrays |= {key: one.reshape(1, -1, shape.vit_width) for key, one in arrays.items() if "tokens/" in key}
    else:
        names = timm_family.variable_names(shape)
    tensors = {prefix + names[k]: a if "tokens/" in k else timm_family.as_theirs(k, a) for k, a in arrays.items()}
    helpers.write(folder / "config.json", json.dumps(config))
    safetensors.numpy.save_file(tensors, folder / "model.safetensors")
    return str(folder)


@pytest.mark.parametrize("name", NETWORKS)
def test_logits_equal_the_peers_and_a_resnet_goes_back_as_it_came(name, tmp_path):
    expected = helpers.read_json(REFERENCE)[name]
    start = sources.load(stored(tmp_path, name, expected["config"], "module._orig_mod."))
    assert start.architecture == NETWORKS[name]
    own = {"image_size": (42, 70), "num_label_classes": 3, "class_names": ("x", "y", "z"), "precision": "float32"}
    classifier = Classifier(Params(**vars(start.architecture), backbone=start.backbone, **own))
    for key, variable in classifier.model_fn().variables.items():
        variable.assign(start.arrays[key])
    np.testing.assert_allclose(classifier.network.model(IMAGES), expected["logits"], rtol=1e-3, atol=1e-4)
    if classifier.params.backbone == "resnet":
        for_timm.refuse_what_it_lacks(source := ExportSource(classifier.params, classifier.network))
        for_timm.write(str(tmp_path / "model.safetensors"), source)
        config, again = helpers.read_json(tmp_path / "config.json"), sources.load(str(tmp_path))
        assert {key: config[key] for key in expected["config"]} == expected["config"]
        assert (again.class_names, again.preprocessing["image_size"]) == (("x", "y", "z"), (42, 70))
        assert not helpers.changed(start.arrays, again.arrays)


@pytest.mark.parametrize(
    ("config", "message"),
    [
        ({"architecture": "resnetblur50"}, "is a resnetblur50, which .* ResNeXt"),
        ({"architecture": "resnet50_gn"}, "is a resnet50_gn"),
        ({"architecture": "resnet18", "model_args": {"output_stride": 8}}, "has output_stride"),
        ({"model_type": "resnet", "downsample_in_bottleneck": True}, "has downsample_in_bottleneck=True"),
        ({"model_type": "dinov2_with_registers"}, "has model_type=dinov2_with_registers"),
        ({"model_type": "dinov2", "patch_size": 16}, "has patch_size=16"),
    ],
)
def test_a_network_that_differs_in_nothing_stored_is_refused_by_name(tmp_path, config, message):
    with pytest.raises(UserError, match=message):
        sources.load(stored(tmp_path, "dinov2", config))


def test_class_names_are_read_by_their_keys(tmp_path):
    config = helpers.read_json(REFERENCE)["dinov2"]["config"]
    config["id2label"] = {key: f"name {key}" for key in sorted(map(str, range(12)))}
    assert sources.load(stored(tmp_path, "dinov2", config, classes=12)).class_names == tuple(
        f"name {n}" for n in range(12)
    )


@pytest.mark.parametrize(
    ("values", "message"),
    [
        ({"width_multiplier": 0.25}, "cannot express width_multiplier"),
        ({}, "train with --resnet_variant=timm"),
        ({"head_layers": "dense:8"}, "a head of avg pooling, dense:8"),
        ({"backbone": "DINOv2", "image_size": 30}, "multiples of 14 px, as 28 is, not 30"),
    ],
)
def test_what_cannot_be_built_or_go_to_timm_is_refused_before_training(tmp_path, values, message):
    values = {"resnet_depth": 10, "image_size": 8, "export_dir": tmp_path / "export", "export_formats": "timm"} | values
    with pytest.raises(UserError, match=message):
        helpers.run(data_dir="fake", model_dir=tmp_path, train_steps=1, **values)
    assert not list(tmp_path.glob("*ckpt*"))


@pytest.mark.slow
@pytest.mark.usefixtures("without_report_batch")
def test_dinov2_trains_its_last_block_and_is_exported(photos, tmp_path):
    start, folder = (
        stored(tmp_path / "start", "dinov2", helpers.read_json(REFERENCE)["dinov2"]["config"]),
        tmp_path / "run",
    )
    values = {
        "image_size": "28,42",
        "train_steps": 20,
        "steps_per_eval": 20,
        "base_learning_rate": 0.1,
        "optimizer": "adamw",
    }
    values |= {"export_dir": folder / "export", "export_formats": "saved_model,litert"}
    helpers.run(data_dir=photos, model_dir=folder, resnet_checkpoint=start, **values)
    moved = helpers.changed(sources.load(start).arrays, helpers.weights(folder))
    assert {name.partition("/")[0].partition("_")[0] for name in moved} == {"block4", "final", "logits"}
    found = Predictor(folder / "export").predict(photos / "test" / "red" / "0.jpg", embedding=True)
    assert (found.class_name, found.embedding.shape) == ("red", (48,))


def test_a_grouped_convolution_equals_one_for_each_group():
    import tensorflow as tf
    import tf_keras

    from resnet.models import grouped

    images = tf.constant(np.random.default_rng(0).standard_normal((2, 5, 5, 192)), tf.float32)
    model = tf_keras.Sequential([tf_keras.Input((5, 5, 192)), layer := tf_keras.layers.Conv2D(192, 3, groups=8)])
    grouped.make_portable(model)
    with tf.GradientTape(persistent=True) as tape:
        pairs = zip(tf.split(images, 8, 3), tf.split(layer.kernel, 8, 3), strict=True)
        outputs = model(images), tf.concat([tf.nn.conv2d(*pair, 1, "VALID") for pair in pairs], 3)
    np.testing.assert_allclose(*outputs, atol=1e-5)
    np.testing.assert_allclose(*(tape.gradient(one, layer.kernel) for one in outputs), atol=1e-4)
