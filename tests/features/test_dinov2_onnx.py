import json

import numpy as np
import safetensors.numpy

from resnet.features.dinov2_onnx import Dinov2Extractor
from resnet.models import layer_graph
from resnet.pipeline.features import IMAGES
from resnet.settings.params import Params
from resnet.training.model_fn import Classifier
from resnet.weights import sources
from tests import helpers
from tests.test_manual import tiny_dinov2_tensors


def test_its_features_are_the_keras_models_and_in_int8_nearly(tmp_path):
    random = np.random.default_rng(0)
    tensors = {name: x + random.normal(0, 0.1, x.shape).astype("f4") for name, x in tiny_dinov2_tensors(16, 4).items()}
    safetensors.numpy.save_file(tensors, tmp_path / "model.safetensors")
    config = {"model_type": "dinov2", "num_hidden_layers": 4, "num_attention_heads": 2}
    helpers.write(tmp_path / "config.json", json.dumps(config))
    weights = sources.load(str(tmp_path))
    head = {"head_stages": (1, 2, 3, 4), "head_pooling": "avg_max_dev", "freeze": "backbone"}
    params = Params(backbone="DINOv2", image_size=(28, 42), precision="float32", **vars(weights.architecture), **head)
    classifier = Classifier(params)
    variables = layer_graph.named_variables(classifier.network.model.layers)
    for name, array in weights.arrays.items():
        variables[name].assign(array)
    crops = random.integers(0, 256, (3, 28, 42, 3), np.uint8)
    expected = classifier.frozen_output({IMAGES: crops}).numpy()
    np.testing.assert_allclose(list(Dinov2Extractor(params, weights.arrays, int8=False)(crops)), expected, atol=1e-4)
    rounded = list(Dinov2Extractor(params, weights.arrays, int8=True)(crops))
    assert 1e-4 < np.abs(rounded - expected).mean() < 0.03 * expected.std()
