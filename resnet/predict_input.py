"""The images to predict, from files or TFRecords, each with its name and its class where that is known."""

import collections
import dataclasses
import itertools
import os
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from resnet import (
    class_names,
    datasets,
    image_files,
    label_files,
    manifest,
    record_files,
    records,
    resnet_preprocessing,
)
from resnet.common import console, files, parallel, runtime
from resnet.common.errors import UserError
from resnet.common.specs import untuned
from resnet.job import Job
from resnet.records import Layout, Shard, Split


@dataclasses.dataclass(frozen=True)
class Item:
    """`encoded` is None where the bytes are still in the file called `name`."""

    name: str
    class_id: int | None = None
    encoded: bytes | None = None


@dataclasses.dataclass(frozen=True)
class Source:
    items: Iterator[Item]
    count: int
    labelled: bool


def _examples(shard: Shard, layout: Layout) -> Iterator[dict[str, Any]]:
    try:
        with runtime.on_this_cpu():
            examples = shard.read().map(lambda record: tf.io.parse_single_example(record, layout.features(names=True)))
            iterator = iter(untuned(examples))
        while True:
            with runtime.on_this_cpu():  # Not held across the yield, where the model runs.
                example = iterator.get_next_as_optional()
                if not example.has_value():
                    return
                values = {key: value.numpy() for key, value in example.get_value().items()}
            yield values
    except tf.errors.OpError as error:
        raise records.damaged(shard.path, error) from None


def record_items(split: Split, label_map: Sequence[int]) -> Iterator[Item]:
    layout = split.layout
    for shard in split.shards:
        for index, found in enumerate(_examples(shard, layout)):
            name = found[layout.file_name].decode(errors="replace") if layout.file_name else ""
            label = int(found[layout.label]) - layout.first_label if layout.label else -1
            class_id = label_map[label] if 0 <= label < len(label_map) else None
            yield Item(name or f"{files.basename(shard.path)}#{index}", class_id, found[layout.image])


def _from_splits(splits: Sequence[Split], label_map: Sequence[int]) -> Source:
    items = itertools.chain.from_iterable(record_items(split, label_map) for split in splits)
    labelled = bool(label_map) and any(split.layout.label for split in splits)
    return Source(items, sum(split.count for split in splits), labelled)


def _from_record_files(job: Job, location: str, paths: Sequence[str]) -> Source:
    with runtime.on_this_cpu():
        data = datasets.from_record_files(location, paths, job.settings, hold_out=False)
    found = manifest.read(files.dirname(paths[0]))  # It also names the classes that these shards happen to lack.
    names, renamed = found.class_names if found else data.class_names, "class_names" in job.settings.given
    try:
        label_map = class_names.label_map(names, data.num_classes, job.params.class_names, renamed)
    except UserError:
        console.notice("The records' classes are not the model's, so no accuracy is given.")
        label_map = []
    return _from_splits(list(data.splits.values()), label_map)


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
            yield from (files.join(match, *inner.split("/")) for inner in image_files.walk(match))
        elif not image_files.is_junk(files.basename(match)) and image_files.is_image(match):
            yield match


def _listed_labels(location: str) -> dict[str, str]:
    table = label_files.find_csv(location) if files.is_dir(location) else ""
    splits = label_files.read_csv(table, location).values() if table else ()
    return {files.join(location, *path.split("/")): label for split in splits for path, label in split.items()}


def _from_image_files(job: Job, location: str) -> Source:
    """Walks the folders twice, to count and to read, so that no list of all the files is held."""
    ids, listed = class_names.ids_by_name(job.params.class_names), _listed_labels(location)

    def class_of(path: str) -> int | None:
        if listed:
            return ids.get(listed.get(path, ""))
        # The nearest folder with a class's name, no higher than the one that was asked for.
        above = files.dirname(location) if files.is_dir(location) else files.dirname(files.dirname(path))
        folders = os.path.relpath(files.dirname(path), above).split(os.sep)
        return next((ids[name] for name in reversed(folders) if name in by_folder), None)

    by_folder = {name for name in ids if name in job.params.class_names or not name.isdecimal()}
    labelled = collections.Counter(class_of(path) is not None for path in _image_paths(location))
    if not labelled:
        raise UserError(f"predict_input {location} holds no image and no TFRecord file.")
    return Source((Item(path, class_of(path)) for path in _image_paths(location)), labelled.total(), True in labelled)


def find(job: Job) -> Source:
    location = job.params.predict_input
    if location:
        paths = record_files.find(location)
        return _from_record_files(job, location, paths) if paths else _from_image_files(job, location)
    data = job.require_data()
    name = "test" if "test" in data.splits or "validation" not in data.splits else "validation"
    split = data.split(name, labelled=False)
    if not split.shards:
        raise UserError("Fake data has nothing to predict. Give --predict_input.")
    if name != "test":
        console.notice(f"{data.location} has no test split; predicting the validation split.")
    return _from_splits([split], job.label_map)


class Preprocessor:
    """Prepares images as the export does, and through Pillow those that TensorFlow cannot decode."""

    def __init__(self, job: Job, skip: Callable[[Item, image_files.BadImageError], None]) -> None:
        self._workers, self._skip = job.params.num_parallel_calls, skip
        with runtime.on_this_cpu():
            self._prepare = tf.function(
                lambda encoded: resnet_preprocessing.for_serving(encoded, job.params),
                autograph=False,
            ).get_concrete_function(tf.TensorSpec([], tf.string))

    def _run(self, encoded: bytes) -> np.ndarray:
        with runtime.on_this_cpu():
            return np.asarray(self._prepare(tf.constant(encoded)))

    def _pixels(self, item: Item) -> tuple[Item, np.ndarray | image_files.BadImageError]:
        try:
            data = image_files.read(item.name) if item.encoded is None else item.encoded
            image = image_files.open_header(data)
            try:
                return item, self._run(data)
            except tf.errors.OpError:
                return item, self._run(image_files.as_bmp(image))
        except image_files.BadImageError as error:
            return item, error

    def _readable(self, items: Iterator[Item]) -> Iterator[tuple[np.ndarray, Item]]:
        for item, result in parallel.ordered_map(self._pixels, items, self._workers):
            if isinstance(result, image_files.BadImageError):
                self._skip(item, result)
            else:
                yield result, dataclasses.replace(item, encoded=None)

    def batches(self, items: Iterator[Item], size: int) -> Iterator[tuple[np.ndarray, list[Item]]]:
        readable = self._readable(items)
        while batch := list(itertools.islice(readable, size)):
            yield np.stack([pixels for pixels, _ in batch]), [item for _, item in batch]
