"""The images of `unlabeled_dir`, which join the training split where a teacher answers for them."""

import dataclasses

import numpy as np

from resnet.common.base import console
from resnet.common.base.errors import UserError
from resnet.common.storage import files
from resnet.datasets import discovery
from resnet.datasets.convert import image_cache
from resnet.datasets.discovery import DataSet
from resnet.datasets.folders import listing
from resnet.datasets.folders.listing import Listing
from resnet.datasets.inventory import Account, Tree
from resnet.settings.params import SettingValues

_NAME = "unlabelled"


def _listed(root: str) -> Listing:
    if not files.is_dir(root):
        listing.refuse_archive(root)
        raise UserError(f"unlabeled_dir {root} is not a folder.")
    (tree := Tree(root)).account_for_others(account := Account(), {})
    if not tree.images:
        raise UserError(f"unlabeled_dir {root} holds no image.")
    account.warn()
    return Listing(root, (_NAME,), {"train": dict.fromkeys(tree.images, _NAME)}, account=account)


def added_to(data: DataSet, params: SettingValues) -> DataSet:
    if not (train := data.split("train")).shards or train.is_stream:
        raise UserError("unlabeled_dir needs labelled images or records as --data_dir, a few of each class at least.")
    found = _listed(params.unlabeled_dir)
    own = discovery.from_manifest(*image_cache.of_listing(found, params.unlabeled_dir, params), (), found.account)
    for split in ("validation", "test"):
        if count := int(np.isin(data.digests(split), own.digests("train")).sum()):
            console.warning(f"unlabeled_dir holds {count:,} of the {split} images, so that score is too high.")
    images = own.split("train")
    shards = [dataclasses.replace(shard, has_labels=False) for shard in images.shards]
    lines = (*data.lines, ("No label", f"{params.unlabeled_dir}: {images.count:,} images"), *own.lines)
    return dataclasses.replace(data, unlabeled=dataclasses.replace(images, shards=shards), lines=lines)
