"""The combinations do cover the table."""

import itertools

import pytest

from tests.combinations.features import COMBINATIONS, EXPORT_FORMATS, FEATURES, Feature, covering_combinations

NEW_ROW = Feature("new", excludes={"folds": "a reason", "ema": "another"})


@pytest.mark.parametrize("features", [FEATURES, (*FEATURES, NEW_ROW)], ids=["the table", "with a new row"])
def test_exactly_the_compatible_pairs_meet(features):
    combinations = covering_combinations(features)
    for first, second in itertools.combinations(features, 2):
        is_excluded = first.name in second.excludes or second.name in first.excludes
        do_meet = any(combination.has(first.name) and combination.has(second.name) for combination in combinations)
        assert do_meet != is_excluded, (first.name, second.name)


def test_every_export_format_is_written():
    written = {name for combination in COMBINATIONS for name in combination.export_formats}
    assert written == set(EXPORT_FORMATS)


def test_the_table_excludes_only_its_own_rows():
    names = {feature.name for feature in FEATURES}
    assert len(names) == len(FEATURES)
    for feature in FEATURES:
        assert set(feature.excludes) <= names, feature.name
