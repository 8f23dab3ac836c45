"""Keras Applications and the user's own networks as backbones."""

import inspect
import os
import re

import numpy as np
import pytest
import tf_keras

from resnet.catalog import backbones
from resnet.common.base.errors import UserError
from resnet.models import keras_backbone, layer_graph
from resnet.pipeline.features import CACHED, IMAGES
from resnet.settings.params import SCHEMA
from resnet.training.model_fn import Classifier
from resnet.weights import sources
from tests import helpers, processes, v1_client
from tests.helpers import changed, read_json, run, weights

APPLICATIONS = tf_keras.applications
# One of each kind of preprocessing, top and graph. RESNET_TEST_BACKBONES=all takes every model.
SOME = ["Xception", "MobileNet", "MobileNetV2", "MobileNetV3Small", "VGG16", "ResNet50", "EfficientNetB0"]
CHOSEN = os.environ.get("RESNET_TEST_BACKBONES", ",".join(SOME))
NAMES = [entry.name for entry in backbones.applications()] if CHOSEN == "all" else CHOSEN.split(",")


def preprocess_input(name, images):
    return np.asarray(inspect.getmodule(getattr(APPLICATIONS, name)).preprocess_input(images.astype(np.float32)))


def stock_with_random_weights(name, size, **options):
    """The first weights would make every output near zero, so the statistics are set to those of a batch."""
    model = getattr(APPLICATIONS, name)(weights=None, input_shape=(size, size, 3), **options)
    random = np.random.default_rng(0)
    for _, layer in layer_graph.leaves(model.layers):
        if isinstance(layer, tf_keras.layers.BatchNormalization):
            layer.momentum = 0.0
        elif isinstance(layer, tf_keras.layers.Normalization) and layer.weights:
            layer.set_weights([np.float32([0.4, 0.5, 0.6]), np.float32([0.1, 0.2, 0.3]), np.int64(0)])
        elif getattr(layer, "bias", None) is not None:
            layer.bias.assign(random.normal(0, 0.01, layer.bias.shape))
    images = random.integers(0, 256, (8, size, size, 3)).astype(np.uint8)
    model(preprocess_input(name, images), training=True)
    return model, images


def classifier_from(path, name, size, **values):
    start = sources.load(str(path), given={"backbone": name, "image_size": size, "mode": "predict"})
    values |= start.preprocessing | vars(start.head) | {"backbone": name, "image_size": size, "precision": "float32"}
    params = SCHEMA.build(values | {"num_label_classes": start.num_classes})
    classifier = Classifier(params)
    for key, variable in layer_graph.named_variables(classifier.network.model.layers).items():
        variable.assign(start.arrays[key])
    return classifier


def test_the_list_has_every_keras_application_with_its_own_preprocessing():
    assert {entry.name for entry in backbones.applications()} <= {n for n in dir(APPLICATIONS) if n[0].isupper()}
    assert len(backbones.applications()) >= 70
    pixel = np.uint8([[[[250, 10, 100]]]])
    for entry in backbones.applications():
        ours = (pixel / 255 - entry.mean_rgb) / entry.stddev_rgb
        np.testing.assert_allclose(
            ours[..., :: -1 if entry.takes_bgr else 1], preprocess_input(entry.name, pixel), atol=1e-4
        )


@pytest.mark.parametrize("name", NAMES)
def test_logits_equal_the_stock_models_whole_and_from_cached_features(name, tmp_path):
    entry = backbones.find(name)
    size = max(entry.least_size, 64)
    stock, images = stock_with_random_weights(name, size, classes=7, classifier_activation=None)
    stock.save_weights(tmp_path / "weights.h5")
    classifier = classifier_from(tmp_path / "weights.h5", name, size, freeze="stage3")
    expected = stock(preprocess_input(name, images)).numpy()
    assert np.abs(expected[0] - expected[1]).max() > 1e-2 * np.abs(expected).max()
    for features in ({IMAGES: images}, {CACHED: classifier.frozen_output({IMAGES: images})}):
        np.testing.assert_allclose(classifier.infer(features), expected, atol=1e-3 * np.abs(expected).max())
    network = classifier.network
    assert {network.parts[layer.name] for layer in network.model.layers if layer.weights} == set(range(6))


@pytest.fixture(scope="module")
def small_stock():
    return stock_with_random_weights("MobileNet", 32, include_top=False)[0]


@pytest.mark.parametrize("file", ["whole.h5", "new.weights.h5", "whole.keras"])
def test_each_keras_file_format_loads(file, small_stock, tmp_path):
    (small_stock.save if "whole" in file else small_stock.save_weights)(str(tmp_path / file))
    start = sources.load(str(tmp_path / file), given={"backbone": "MobileNet", "image_size": 32})
    assert (start.num_classes, len(start.arrays)) == (0, len(small_stock.weights))
    np.testing.assert_array_equal(start.arrays["conv_pw_13/kernel"], small_stock.get_layer("conv_pw_13").kernel)


def test_weights_of_another_model_or_of_none_are_named(small_stock, tmp_path):
    small_stock.save_weights(tmp_path / "mobilenet.h5")
    for file in ("mobilenet.h5", helpers.write(tmp_path / "text.h5", "no weights").name):
        with pytest.raises(UserError, match=f"{file} does not hold Keras weights for VGG16"):
            sources.load(str(tmp_path / file), given={"backbone": "VGG16", "image_size": 32})


def test_keras_download_is_asked_for_and_its_failure_explained(small_stock, tmp_path, monkeypatch):
    def get_file(name, origin, **options):
        if asked:
            raise Exception(f"URL fetch failure on {origin}")
        asked.append(name)
        return str(tmp_path / "cached.h5")

    asked = []
    small_stock.save_weights(tmp_path / "cached.h5")
    monkeypatch.setattr(inspect.getmodule(APPLICATIONS.MobileNet).data_utils, "get_file", get_file)
    start = sources.load("imagenet", given={"backbone": "MobileNet"})
    assert asked == ["mobilenet_1_0_224_tf_no_top.h5"]
    np.testing.assert_array_equal(start.arrays["conv1/kernel"], small_stock.get_layer("conv1").kernel)
    with pytest.raises(UserError, match=r"mobilenet_1_0_224_tf_no_top\.h5\nDownload that file elsewhere"):
        sources.load("imagenet", given={"backbone": "MobileNet"})


@pytest.mark.usefixtures("without_report_batch")
def test_a_keras_backbone_fine_tunes_frozen_and_is_served(small_stock, photos, tmp_path):
    small_stock.save_weights(tmp_path / "weights.h5")
    folder, values = tmp_path / "run", {"image_size": 32, "train_steps": 4, "train_batch_size": 8}
    values |= {"report_heat_maps": False}
    run(backbone="mobile_net", resnet_checkpoint=tmp_path / "weights.h5", data_dir=photos, model_dir=folder, **values)
    start = {name: variable.numpy() for name, variable in layer_graph.named_variables(small_stock.layers).items()}
    assert changed(start, weights(folder)) == {name for name in start if re.match(r"conv_[dp]w_1[23]", name)}
    image = photos / "test" / "red" / "0.jpg"
    run(model_dir=folder, mode="predict", predict_input=image)
    run(model_dir=folder, mode="export", export_dir=folder / "export")
    [row], answer = helpers.read_csv(folder / "predictions.csv"), v1_client.answers(folder / "export" / "1", image)
    assert max(answer["classify"]["probabilities"][0]) == pytest.approx(float(row["probability"]), abs=1e-4)


def test_first_weights_follow_the_seed_and_the_listed_sizes_are_true():
    first, again, other = (keras_backbone.stock_model("MobileNet", 224, seed=seed) for seed in (0, 0, 1))
    assert np.array_equal(first.weights[0], again.weights[0])
    assert not np.array_equal(first.weights[0], other.weights[0])
    entry = backbones.find("MobileNet")
    assert (first.count_params(), keras_backbone.activations(first)) == (entry.parameters, entry.activations)


def nested_and_shared(images):
    """A whole model inside, with dropout; a layer that is used twice; and one that its owner froze."""
    layers = tf_keras.layers
    inner = tf_keras.Sequential([layers.Conv2D(8, 3, 2, "same"), layers.Dropout(0.5), layers.BatchNormalization()])
    shared = layers.Conv2D(8, 1, name="shared")
    return layers.Conv2D(8, 3, 2, "same", name="fixed", trainable=False)(shared(shared(inner(images))))


def one_whole_model(images):
    layers = tf_keras.layers
    return tf_keras.Sequential([layers.Conv2D(8, 3, 2, "same", name=name) for name in ("early", "late")])(images)


def one_layer(images):
    return tf_keras.layers.Conv2D(8, 3, name="late")(images)


@pytest.mark.parametrize(
    ("build", "freeze", "moved"),
    [
        (nested_and_shared, "none", {"sequential", "shared"}),
        (one_whole_model, "stage3", {"late"}),
        (one_layer, "stage3", {"late"}),
    ],
)
@pytest.mark.usefixtures("without_report_batch")
def test_own_backbones_of_other_shapes_train_what_they_should(build, freeze, moved, photos, tmp_path, monkeypatch):
    monkeypatch.setattr(backbones, "REGISTERED", {})
    backbones.register_backbone("own", build, image_size=8)
    run(backbone="own", data_dir=photos, model_dir=tmp_path, freeze=freeze, train_steps=2, save_checkpoints_steps=1)
    assert {name.partition("/")[0] for name in changed(weights(tmp_path, 1), weights(tmp_path, 2))} == {
        *moved,
        "logits",
    }


def test_the_manuals_own_model_trains_and_needs_its_script(photos, tmp_path):
    [code] = re.findall(r"```python\n(.*?)```", (helpers.ROOT / "docs" / "backbones.md").read_text(), re.DOTALL)
    script, folder = helpers.write(tmp_path / "my_model.py", code), tmp_path / "run"
    values = {"data_dir": photos, "model_dir": folder, "export_dir": folder / "export"}
    with processes.forked(script, backbone="my_net", train_steps=30, steps_per_eval=30, **values) as process:
        processes.finish(process)
    results = read_json(folder / "eval_results.json")
    assert (results["top_1_accuracy"], 0.34 < results["confidence"] <= 1) == (1.0, True)
    assert (folder / "export" / "1" / "saved_model.pb").exists()
    with pytest.raises(UserError, match="needs the script that registers it"):
        run(model_dir=folder, mode="eval")
