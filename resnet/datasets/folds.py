"""Joins the folds of a converted set into the training and validation splits of one run."""

import dataclasses
from collections.abc import Sequence

from resnet.common.base.errors import UserError
from resnet.datasets.data_set import DataSet, identity
from resnet.datasets.splits import grouping
from resnet.datasets.tfrecords.records import Split


def joined_folds(name: str, folds: Sequence[Split]) -> Split:
    return dataclasses.replace(
        folds[0],
        name=name,
        shards=[shard for fold in folds for shard in fold.shards],
        count=sum(fold.count for fold in folds),
        identity=identity("images", [fold.identity for fold in folds]),
        labels={label for fold in folds for label in fold.labels},
    )


def with_fold_held_out(data: DataSet, number: int | None) -> DataSet:
    """Returns the data with that fold as its validation split. Without a number, it has none."""
    held_out = [grouping.fold_name(number)] if number else []
    trained = [name for name in data.splits if grouping.is_fold(name) and name not in held_out]
    if not trained or any(name not in data.splits for name in held_out):
        raise UserError(f"{data.location} has too few images that can be read for so many folds. Lower --num_folds.")
    folds_by_split = {"train": trained, "validation": held_out}
    splits = {}
    for name, fold_names in folds_by_split.items():
        if fold_names:
            splits[name] = joined_folds(name, [data.splits[fold] for fold in fold_names])
    if "test" in data.splits:
        splits["test"] = data.splits["test"]
    all_folds = joined_folds("train", [split for name, split in data.splits.items() if grouping.is_fold(name)])
    return dataclasses.replace(data, splits=splits, folds=folds_by_split, all_folds=all_folds)
