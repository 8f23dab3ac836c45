"""Heat maps of drawn images, whose only evidence is one coloured square."""

import numpy as np
import pytest
import tf_keras
from PIL import Image

from resnet.api import Estimator
from resnet.catalog import backbones
from resnet.images import heat
from resnet.predictor import Predictor
from tests import helpers

SIDE, SQUARE = 64, 18
CORNERS = [(3, 3), (43, 3), (3, 43), (43, 43)]
WHOLE = {"resize_mode": "squash", "random_crop": False, "optimizer": "adamw", "base_learning_rate": 0.1}
WHOLE |= {"train_batch_size": 12, "train_steps": 50, "bn_refresh_batches": 4, "report_heat_maps": False}
NETWORKS = {
    "resnet": {"resnet_depth": 10, "width_multiplier": 0.25, "image_size": 64},
    "dinov2": {
        "backbone": "DINOv2",
        "vit_layers": 4,
        "vit_width": 24,
        "vit_heads": 2,
        "vit_mlp_width": 48,
        "image_size": 56,
    },
    "registered": {"backbone": "three_convolutions", "image_size": 32},
}


def drawn(colour, corner, seed=0):
    image = helpers.picture((128, 128, 128), seed, (SIDE, SIDE))
    image.paste(helpers.COLOURS[colour], (*corner, corner[0] + SQUARE, corner[1] + SQUARE))
    return image


def hottest_corner(picture):
    pixels = np.asarray(picture.convert("RGB").resize((SIDE, SIDE)), float)
    warmth = pixels[..., :2].sum(2) - 2 * pixels[..., 2]
    return max(CORNERS, key=lambda at: warmth[at[1] : at[1] + SQUARE, at[0] : at[0] + SQUARE].mean())


@pytest.fixture(scope="module")
def squares(tmp_path_factory):
    root, random = tmp_path_factory.mktemp("squares"), np.random.default_rng(0)
    for number, colour in enumerate(list(helpers.COLOURS) * 32):
        corner = random.integers(0, SIDE - SQUARE, 2).tolist()
        helpers.write(root / colour / f"{number}.png", helpers.encoded(drawn(colour, corner, number), "PNG"))
    return root


def three_convolutions(x):
    for stride in (2, 2, 1):
        x = tf_keras.layers.Conv2D(16, 3, stride, "same")(x)
        x = tf_keras.layers.ReLU()(tf_keras.layers.BatchNormalization()(x))
    return x


@pytest.mark.slow
@pytest.mark.parametrize("network", NETWORKS)
@pytest.mark.usefixtures("without_report_batch")
def test_the_map_is_hottest_on_the_square(network, squares, tmp_path, monkeypatch):
    monkeypatch.setattr(backbones, "REGISTERED", {})
    backbones.register_backbone("three_convolutions", three_convolutions)
    estimator = Estimator(tmp_path / "run", data_dir=squares, **WHOLE | NETWORKS[network]).train()
    images = [drawn(colour, corner) for colour, corner in zip([*helpers.COLOURS, "red"], CORNERS, strict=True)]
    assert [hottest_corner(estimator.heat_map(image)) for image in images] == CORNERS
    if network != "resnet":
        return
    predictor = Predictor(estimator.export_saved_model(tmp_path / "export", "litert"))
    assert [hottest_corner(predictor.heat_map(image)) for image in images] == CORNERS
    for number, image in enumerate(images):
        helpers.write(tmp_path / "new" / str(number) / "same name.png", helpers.encoded(image, "PNG"))
    helpers.run(mode="predict", model_dir=tmp_path / "run", predict_input=tmp_path / "new", predict_heat_maps=True)
    rows = helpers.read_csv(tmp_path / "run" / "predictions.csv")
    assert [hottest_corner(Image.open(tmp_path / "run" / row["heat_map"])) for row in rows] == CORNERS


@pytest.mark.parametrize(
    ("mode", "box"), [("crop", (110, 10, 190, 90)), ("squash", (0, 0, 300, 100)), ("pad", (0, -100, 300, 200))]
)
def test_the_map_lies_over_the_part_that_the_network_saw(mode, box):
    preprocessing = {"image_size": 32, "resize_mode": mode, "eval_crop_fraction": 0.8}
    assert heat.seen_box(Image.new("RGB", (300, 100)), preprocessing) == box
