"""The images to predict, from files or TFRecords, each with its name and its class where that is known.

Files get their classes by rules of this module's own, and not from a layout: any folder can be predicted, and its
labels are only a bonus.
"""

import dataclasses
import itertools
import os
import re
from collections.abc import Iterator, Sequence
from typing import Any

from resnet.catalog import class_names
from resnet.common.base import console, runtime
from resnet.common.base.errors import UserError
from resnet.common.storage import files
from resnet.datasets import record_sets
from resnet.datasets.data_set import DataSet
from resnet.datasets.folders import listing
from resnet.datasets.inventory import as_text
from resnet.datasets.labels import names, values
from resnet.datasets.labels.hints import Hints
from resnet.datasets.tfrecords import manifest, record_files
from resnet.datasets.tfrecords.records import Split
from resnet.images import reading
from resnet.settings.params import Params
from resnet.settings.resolution import Settings

_NO_CLASS = re.compile(r"unlabell?ed|unsorted|new", re.IGNORECASE)


@dataclasses.dataclass(frozen=True)
class Item:
    """`encoded` is None where the bytes are still in the file called `name`.

    `classes` has the numbers in regression. `unknown_class` is a label that the model has no class for.
    """

    name: str
    classes: tuple[Any, ...] | None = None
    encoded: bytes | None = None
    unknown_class: str = ""

    def read(self) -> bytes:
        return reading.read(self.name) if self.encoded is None else self.encoded


@dataclasses.dataclass(frozen=True)
class PredictInput:
    items: Iterator[Item]
    count: int
    labelled: bool


def record_items(split: Split) -> Iterator[Item]:
    for example in split.examples():
        yield Item(example.name, example.classes, example.encoded())


def _from_splits(splits: Sequence[Split]) -> PredictInput:
    return PredictInput(
        items=itertools.chain.from_iterable(map(record_items, splits)),
        count=sum(split.count for split in splits),
        labelled=any(split.keys.label and split.classes for split in splits),
    )


def _from_record_files(settings: Settings, location: str, paths: Sequence[str]) -> PredictInput:
    with runtime.on_this_cpu():
        data = record_sets.from_record_files(location, paths, settings.draft, hold_out=False)
    stored = manifest.read(files.dirname(paths[0]))
    if stored:  # It also names the classes that these shards happen to lack.
        data = dataclasses.replace(
            data, class_names=stored.class_names, tag_sets=stored.tag_sets, value_rows=stored.value_rows
        )
    try:
        data = data.for_model(settings)
    except UserError:
        console.notice("The records' classes are not the model's, so no accuracy is given.")
    return _from_splits(list(data.splits.values()))


def _is_inside(path: str, folders: set[str]) -> bool:
    return any(path[:end] in folders for end, character in enumerate(path) if character in ("/", os.sep))


def _image_paths(location: str) -> Iterator[str]:
    """Yields the images that a file's name, a folder or a glob gives."""
    if files.exists(location) and not files.is_dir(location):
        yield location
        return
    matches = [location] if files.exists(location) else files.glob(location)
    walked_folders: set[str] = set()
    for match in matches:
        if _is_inside(match, walked_folders):  # A pattern with ** also matches what is in the folders that it matches.
            continue
        if files.is_dir(match):
            walked_folders.add(match.rstrip("/" + os.sep))
            for path in reading.walk(match):
                yield files.join(match, *path.split("/"))
        elif not reading.is_junk(files.basename(match)) and reading.is_image(match):
            yield match


def _with_label(path: str, label: values.Label, class_ids: dict[str, int], params: Params) -> Item:
    """`class_ids` has the model's classes by their names, and by their folded names."""
    if isinstance(label, values.Numbers):
        has_them_all = len(label.values) == params.num_label_classes
        by_name = dict(zip(label.names, label.values, strict=True))
        in_order = tuple(by_name[name] for name in params.class_names if name in by_name) or label.values
        return Item(path, in_order if has_them_all and len(in_order) == len(label.values) else None)
    known = []
    for name in values.classes_of(label):
        class_id = class_ids.get(name, class_ids.get(names.folded(name)))
        if class_id is None:
            return Item(path, unknown_class=name)
        known.append(class_id)
    return Item(path, tuple(sorted(known)))


def _items_by_table(location: str, params: Params) -> dict[str, Item]:
    """Returns each image that a table in the folder labels; or none, if the model has none of its classes."""
    if not files.is_dir(location):
        return {}
    ids = class_names.ids_by_name(params.class_names)
    ids = {names.folded(name): index for name, index in ids.items()} | ids
    items = {}
    for path, label in listing.listed_labels(location, params.as_a(Hints)).items():
        full_path = files.join(location, *path.split("/"))
        items[full_path] = _with_label(full_path, label, ids, params)
    return items if any(item.classes is not None for item in items.values()) else {}


class _ClassFolders:
    """Labels an image by its nearest folder with a class's name, no higher than the folder that was asked for.

    A folder beside such folders is a class that the model lacks, once `item` has seen an image in one of those.
    """

    def __init__(self, location: str, params: Params) -> None:
        ids = class_names.ids_by_name(params.class_names) if params.task.has_classes else {}
        # A number is a folder's name for too many reasons to be taken for a class's id.
        ids = {name: index for name, index in ids.items() if not name.isdecimal() or name in params.class_names}
        self._ids = {names.folded(name): index for name, index in ids.items()} | ids
        self._top = files.dirname(location) if files.is_dir(location) else None
        self._class_depth = params.class_depth
        self._parents: set[tuple[str, ...]] = set()

    def item(self, path: str) -> Item:
        folder = files.dirname(path)
        top = self._top or files.dirname(folder)
        parts = as_text(os.path.relpath(folder, top)).split(os.sep)
        spans = [(max(end - self._class_depth, 0), end) for end in range(len(parts), 0, -1)]
        for start, end in spans:
            name = "/".join(parts[start:end])
            class_id = self._ids.get(name, self._ids.get(names.folded(name)))
            if class_id is not None:
                self._parents.add((top, *parts[:start]))
                return Item(path, (class_id,))
        for start, end in spans:
            name = "/".join(parts[start:end])
            if (top, *parts[:start]) in self._parents and not (names.is_filler(name) or _NO_CLASS.fullmatch(name)):
                return Item(path, unknown_class=name)
        return Item(path)


def _from_image_files(params: Params, location: str) -> PredictInput:
    """Walks the folders twice, to count and to read, so that no list of all the files is held."""
    by_table = _items_by_table(location, params)
    by_folder = _ClassFolders(location, params)

    def item_at(path: str) -> Item:
        return by_table.get(path, Item(path)) if by_table else by_folder.item(path)

    count = 0
    labelled = False
    for path in _image_paths(location):
        count += 1
        labelled |= item_at(path).classes is not None
    if not count:
        raise UserError(f"predict_input {location} holds no image and no TFRecord file.")
    return PredictInput(map(item_at, _image_paths(location)), count, labelled)


def find(settings: Settings, data: DataSet | None) -> PredictInput:
    """Returns the images of `predict_input`; or without one, those of a held-out split of `data`."""
    if data is None:
        location = settings.params.predict_input
        listing.refuse_archive(location)
        paths = record_files.find(location)
        if paths:
            return _from_record_files(settings, location, paths)
        return _from_image_files(settings.params, location)
    name = data.split_to_predict
    split = data.split(name, labelled=False)
    if not split.shards:
        raise UserError("Fake data has nothing to predict. Give --predict_input.")
    if name != "test":
        console.notice(f"{data.location} has no test split; predicting the validation split.")
    return _from_splits([split])
