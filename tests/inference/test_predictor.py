"""Exports, used from code."""

import shutil

import h5py
import numpy as np
import pytest
from PIL import Image

from resnet.common.base.errors import UserError
from resnet.predictor import BadImageError, Predictor
from tests import helpers


@pytest.mark.parametrize("path", ["1/model_int8.tflite", "."])
def test_the_predictor_needs_no_tensorflow_on_litert(path, exported, photos):
    script = (
        "import sys; sys.modules |= dict.fromkeys(['tensorflow', 'absl', 'yaml', 'msgspec', 'charset_normalizer'])\n"
    )
    script += "from resnet.predictor import Predictor\n"
    script += "print(Predictor(sys.argv[1]).predict(sys.argv[2]).class_name)"
    result = helpers.python("-c", script, exported / path, photos / "test/green/0.jpg", cwd=helpers.ROOT)
    assert (result.stdout, result.stderr) == ("green\n", "")


@pytest.mark.parametrize("name", ["saved_model", "litert"])
def test_the_predictor_takes_any_kind_of_image_and_goes_on(name, exported, photos):
    predictor, path = Predictor(exported, name), photos / "test/red/0.jpg"
    data = path.read_bytes()
    images = [path, data[:700], data, "missing.jpg", Image.open(path), np.asarray(Image.open(path)), np.zeros((3, 3))]
    results = [getattr(result, "class_name", type(result)) for result in predictor.predict_many(images, batch_size=3)]
    assert results == ["red", BadImageError, "red", BadImageError, "red", "red", BadImageError]
    with pytest.raises(BadImageError, match=r"missing\.jpg"):
        predictor.predict("missing.jpg")


def test_foreign_and_damaged_files_are_named(exported, photos, tmp_path):
    for file in ("model.tflite", "model.onnx", "model.h5"):
        path = helpers.write(tmp_path / file, (exported / "1" / file).read_bytes()[:5000])
        with pytest.raises(UserError, match=f"{file} is damaged, or is not an export"):
            Predictor(path)
    with h5py.File(shutil.copy(exported / "1/model.h5", tmp_path), "a") as file:
        file.attrs["model_config"] = file.attrs["model_config"].replace('"Softmax"', '"Lambda"')
    with pytest.raises(UserError, match="is not opened: Lambda"):
        Predictor(tmp_path / "model.h5")
    with pytest.raises(UserError, match="is an export, which only eval and predict take"):
        helpers.train(photos, exported)


def test_a_format_that_the_version_lacks_is_named(exported, photos, tmp_path):
    for file in ("model.json", "model.onnx"):
        shutil.copy(exported / "1" / file, tmp_path)
    with pytest.raises(UserError, match=r"no .*model_int8\.tflite\. That version has only model\.onnx"):
        helpers.run(mode="eval", model_dir=tmp_path / "model_int8.tflite", data_dir=photos)
