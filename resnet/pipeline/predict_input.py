"""The images to predict, from files or TFRecords, each with its name and its class where that is known."""

import collections
import dataclasses
import itertools
import os
from collections.abc import Iterator, Sequence

import tensorflow as tf

from resnet.catalog import class_names
from resnet.common.base import console, runtime
from resnet.common.base.errors import UserError
from resnet.common.storage import files
from resnet.datasets import discovery
from resnet.datasets.discovery import DataSet
from resnet.datasets.folders import listing
from resnet.datasets.inventory import as_text
from resnet.datasets.labels import names, tags
from resnet.datasets.labels.hints import Hints
from resnet.datasets.tfrecords import manifest, record_files, records
from resnet.datasets.tfrecords.records import Split
from resnet.images import reading
from resnet.settings.resolution import Settings


@dataclasses.dataclass(frozen=True)
class Item:
    """`encoded` is None where the bytes are still in the file called `name`."""

    name: str
    classes: tuple[int, ...] | None = None
    encoded: bytes | None = None

    def read(self) -> bytes:
        return reading.read(self.name) if self.encoded is None else self.encoded


@dataclasses.dataclass(frozen=True)
class PredictInput:
    items: Iterator[Item]
    count: int
    labelled: bool


def record_items(split: Split) -> Iterator[Item]:
    for shard in split.shards:
        try:
            for index, (image, name, label) in enumerate(map(split.keys.parse, records.one_by_one(shard.read))):
                yield Item(name or f"{files.basename(shard.path)}#{index}", split.classes_of(label), image)
        except tf.errors.OpError as error:
            raise records.damaged(shard.path, error) from None


def _from_splits(splits: Sequence[Split]) -> PredictInput:
    items = itertools.chain.from_iterable(map(record_items, splits))
    labelled = any(split.keys.label and split.classes for split in splits)
    return PredictInput(items, sum(split.count for split in splits), labelled)


def _from_record_files(settings: Settings, location: str, paths: Sequence[str]) -> PredictInput:
    with runtime.on_this_cpu():
        data = discovery.from_record_files(location, paths, settings.draft, hold_out=False)
    found = manifest.read(files.dirname(paths[0]))  # It also names the classes that these shards happen to lack.
    try:
        known = {"class_names": found.class_names, "tag_sets": found.tag_sets} if found else {}
        data = dataclasses.replace(data, **known).for_model(settings)  # type: ignore[arg-type]
    except UserError:
        console.notice("The records' classes are not the model's, so no accuracy is given.")
    return _from_splits(list(data.splits.values()))


def _image_paths(location: str) -> Iterator[str]:
    if files.exists(location) and not files.is_dir(location):
        yield location
        return
    folders = set[str]()
    for match in [location] if files.exists(location) else files.glob(location):
        if any(match[:end] in folders for end, letter in enumerate(match) if letter in ("/", os.sep)):
            continue  # A pattern with ** also matches what is inside the folders that it matches.
        if files.is_dir(match):
            folders.add(match.rstrip("/" + os.sep))
            yield from (files.join(match, *inner.split("/")) for inner in reading.walk(match))
        elif not reading.is_junk(files.basename(match)) and reading.is_image(match):
            yield match


def _from_image_files(settings: Settings, location: str) -> PredictInput:
    """Walks the folders twice, to count and to read, so that no list of all the files is held."""
    ids = class_names.ids_by_name(settings.params.class_names)
    listed = listing.listed_labels(location, settings.params.as_a(Hints)) if files.is_dir(location) else {}
    spellings = {names.folded(name): index for name, index in ids.items()}
    by_table = {
        files.join(location, *path.split("/")): tuple(sorted(found))
        for path, label in listed.items()
        if -1 not in (found := [ids.get(one, spellings.get(names.folded(one), -1)) for one in tags.of(label)])
    }

    def class_of(path: str) -> tuple[int, ...] | None:
        if by_table:
            return by_table.get(path)
        # The nearest folder with a class's name, no higher than the one that was asked for.
        above = files.dirname(location) if files.is_dir(location) else files.dirname(files.dirname(path))
        folders = as_text(os.path.relpath(files.dirname(path), above)).split(os.sep)
        depth = settings.params.class_depth
        nested = ("/".join(folders[max(end - depth, 0) : end]) for end in range(len(folders), 0, -1))
        return next(((ids[name],) for name in nested if name in by_folder), None)

    by_folder = {name for name in ids if name in settings.params.class_names or not name.isdecimal()}
    labelled = collections.Counter(class_of(path) is not None for path in _image_paths(location))
    if not labelled:
        raise UserError(f"predict_input {location} holds no image and no TFRecord file.")
    return PredictInput(
        (Item(path, class_of(path)) for path in _image_paths(location)), labelled.total(), True in labelled
    )


def find(settings: Settings, data: DataSet | None) -> PredictInput:
    """There is `data` only without a predict_input."""
    if data is None:
        listing.refuse_archive(location := settings.params.predict_input)
        paths = record_files.find(location)
        return _from_record_files(settings, location, paths) if paths else _from_image_files(settings, location)
    name = data.split_to_predict
    split = data.split(name, labelled=False)
    if not split.shards:
        raise UserError("Fake data has nothing to predict. Give --predict_input.")
    if name != "test":
        console.notice(f"{data.location} has no test split; predicting the validation split.")
    return _from_splits([split])
