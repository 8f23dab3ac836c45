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


def test_names_that_partly_match_are_an_error_and_other_capitals_match():
    assert class_names.label_map(["blue", "red"], 2, ["Red", "Blue"], renamed=True) == [1, 0]
    assert class_names.label_map(["blue", "Red"], 2, ["red", "blue"], renamed=False) == [1, 0]
    for data, model, message in (
        ("123", "012", "not: 3. The model has 0,"),
        ("abc", "aBc", "not: b. The model has B,"),
    ):
        with pytest.raises(UserError, match=message):
            class_names.label_map(list(data), 3, list(model), renamed=True)
