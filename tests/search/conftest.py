import json

import numpy as np
import pytest
import safetensors.numpy

from resnet.search import candidates
from resnet.search.candidates import Weights
from tests import helpers


@pytest.fixture
def dinov2(tmp_path, monkeypatch):
    """Makes the table two sizes of a tiny DINOv2, with a cache of its own. The search never finds it good enough."""
    from tests.test_manual import tiny_dinov2_tensors  # A conftest must not import TensorFlow at its top.

    folder = tmp_path / "dinov2"
    config = {"model_type": "dinov2", "num_hidden_layers": 4, "num_attention_heads": 2}
    helpers.write(folder / "config.json", json.dumps(config))
    safetensors.numpy.save_file(tiny_dinov2_tensors(16, 4), folder / "model.safetensors")
    weights = Weights(str(folder), (32,) * 4, 0.001, 0, 0, side_multiple=14)
    monkeypatch.setattr(candidates, "LADDER", [(weights, 14), (weights, 28)])
    monkeypatch.setattr("resnet.search.running._GOOD_ENOUGH", 2)
    monkeypatch.setenv("RESNET_CACHE_DIR", str(tmp_path / "cache"))
    return weights


@pytest.fixture
def faint(tmp_path):
    """Classes that overlap, so that probabilities are far from 0 and 1."""
    for split, count in (("train", 30), ("test", 8)):
        for number, name in enumerate(("a", "b", "c")):
            for index in range(count):
                seed = [len(split), number, index]
                colour = np.random.default_rng(seed).normal(110, 20, 3) + 45 * np.eye(3)[number]
                path = tmp_path / "faint" / split / name / f"{index}.jpg"
                helpers.write(path, helpers.encoded(helpers.picture(colour, seed)))
    return tmp_path / "faint"
