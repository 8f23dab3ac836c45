"""Data that a trained model is scored on as a whole, though it may have classes that the model lacks."""

import collections
import dataclasses
from collections.abc import Sequence

from resnet.catalog import class_names
from resnet.common.base.errors import UserError
from resnet.datasets.data_set import DataSet, identity
from resnet.datasets.folders.listing import Listing
from resnet.datasets.labels import values
from resnet.datasets.labels.values import Splits

ALL = "all"


def without_unknown_classes(
    images: Listing, model_names: Sequence[str]
) -> tuple[Listing, dict[str, collections.Counter[str]]]:
    """Returns the images whose classes the model has; and for each split, the count of the others by class.

    Data that shares no class with the model stays whole, to be renamed or refused.
    """
    known = class_names.matching_ids(images.class_names, model_names)
    if len(known) in (0, len(images.class_names)) or not images.label_kind.has_classes:
        return images, {}
    kept: Splits = collections.defaultdict(dict)
    unknown_counts: dict[str, collections.Counter[str]] = collections.defaultdict(collections.Counter)
    for split, labels in images.splits.items():
        for path, label in labels.items():
            label_in_force = images.corrections.get(path) or label
            unknown = [name for name in values.classes_of(label_in_force) if name not in known]
            if not unknown:
                kept[split][path] = label_in_force
            elif images.corrections.get(path, label) is not None:
                unknown_counts[split][unknown[0]] += 1
    # The splits stay as they are, or the counts would be of others.
    known_images = dataclasses.replace(images, class_names=tuple(known), made_splits=images.made_splits[:1])
    return known_images.with_splits(kept), unknown_counts


def records_as_one_split(data: DataSet) -> DataSet:
    """Returns data of TFRecords with all its labelled splits joined."""
    splits = [split for split in data.splits.values() if split.keys.label]
    if not splits:
        data.split(next(iter(data.splits)))  # It says that they have no labels.
    if any(split.keys != splits[0].keys for split in splits):
        raise UserError(f"The splits of {data.location} have different keys, so evaluate them one by one.")
    whole_files = {
        shard.path: dataclasses.replace(shard, held_out_fraction=0.0, is_held_out=False)
        for split in splits
        for shard in split.shards
    }
    has_digests = all(split.identity.startswith("images:") for split in splits)
    joined = dataclasses.replace(
        splits[0],
        name=ALL,
        shards=list(whole_files.values()),
        count=sum(split.count for split in splits),
        identity=identity("images" if has_digests else "joined", [split.identity for split in splits]),
    )
    return dataclasses.replace(data, splits={ALL: joined}, folds={ALL: [split.name for split in splits]})
