"""Works out what kind of data `data_dir` is, and opens it."""

import dataclasses

from resnet.common.base.errors import UserError
from resnet.common.storage import files
from resnet.datasets import folds, record_sets
from resnet.datasets.convert import image_cache
from resnet.datasets.data_set import SETTINGS_FOR_FILES, DataSet
from resnet.datasets.folders import built_in, listing
from resnet.datasets.tfrecords import manifest, record_files
from resnet.datasets.tfrecords.keys import OUR_KEYS
from resnet.datasets.tfrecords.records import Split
from resnet.settings.draft import Draft
from resnet.settings.params import BUILT_IN_DATA

_FAKE_EVAL_IMAGES = 256


def _fake(draft: Draft) -> DataSet:
    held_out_count = draft.given.get("num_eval_images", _FAKE_EVAL_IMAGES)
    counts = {"train": draft.num_train_images, "validation": held_out_count, "test": held_out_count}
    splits = {name: Split(name, shards=(), keys=OUR_KEYS, count=count) for name, count in counts.items()}
    return DataSet(draft.data_dir, splits, unused_settings=SETTINGS_FOR_FILES)


def _from_images(draft: Draft) -> DataSet:
    images = image_cache.list_data_dir(draft)
    folder, stored = image_cache.converted(images, draft.data_dir, draft)
    data = record_sets.from_manifest(folder, stored, images.unused_settings, images.account)
    data = dataclasses.replace(data, location=draft.data_dir, groups=images.groups, is_image_folder=True)
    return folds.with_fold_held_out(data, draft.fold) if draft.num_folds else data


def _open(draft: Draft) -> DataSet:
    location = draft.data_dir
    if location in built_in.SETS:
        return _from_images(draft)
    if location in BUILT_IN_DATA:
        return _fake(draft)
    is_folder = files.is_dir(location)
    if is_folder and files.exists(files.join(location, manifest.INCOMPLETE)):
        raise UserError(f"{location} is marked {manifest.INCOMPLETE}: its conversion or upload did not end. Repeat it.")
    paths = record_files.find(location)
    if paths:
        stored = manifest.read(location) if is_folder else None
        if stored:
            return record_sets.from_converted_folder(location, stored, draft)
        return record_sets.from_record_files(location, paths, draft)
    if not is_folder:
        listing.refuse_archive(location)
        raise UserError(f"data_dir {location} is not a folder, and names no TFRecord files.")
    return _from_images(draft)


def discover(draft: Draft) -> DataSet:
    """Returns the data of `data_dir`. A folder of images is converted into the cache, unless it is there already."""
    data = _open(draft)
    for name in ("corrections", "num_folds"):
        if getattr(draft, name) and not data.is_image_folder:
            raise UserError(
                f"{name} needs a folder of images, which {data.location} is not. Give the images themselves."
            )
    return data
