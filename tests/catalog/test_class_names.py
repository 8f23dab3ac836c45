"""From labels to classes."""

import pytest

from resnet.catalog import class_names
from resnet.common.base.errors import UserError


def test_labels_reach_a_models_classes_by_name():
    assert class_names.label_map(["red", "blue"], 2, ["blue", "green", "red"], renamed=False) == [2, 0]
    assert class_names.label_map(["n01443537", "7"], 2, class_names.imagenet(), renamed=False) == [1, 7]
    assert class_names.label_map(["a", "b"], 2, ["cat", "dog"], renamed=True) == [0, 1]
    with pytest.raises(UserError, match="classes that the model does not: a, b"):
        class_names.label_map(["a", "b"], 2, ["cat", "dog"], renamed=False)
