"""The images to predict, from files or TFRecords, each with its name and its class where that is known.

Files get their classes by rules of this module's own, and not from a layout: any folder can be predicted, and its
labels are only a bonus.
"""

import contextlib
import dataclasses
import itertools
import os
from collections.abc import Callable, Iterator, Sequence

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
        data = dataclasses.replace(data, class_names=stored.class_names, tag_sets=stored.tag_sets)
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


def _classes_by_table(location: str, params: Params) -> dict[str, tuple[int, ...]]:
    """Returns the classes of each image that a table in the folder labels, if the model has them all."""
    if not files.is_dir(location):
        return {}
    ids = class_names.ids_by_name(params.class_names)
    ids_by_folded_name = {names.folded(name): index for name, index in ids.items()}

    def class_id(name: str) -> int:
        return ids[name] if name in ids else ids_by_folded_name[names.folded(name)]

    classes = {}
    for path, label in listing.listed_labels(location, params.as_a(Hints)).items():
        with contextlib.suppress(KeyError):
            class_ids = sorted(class_id(name) for name in values.classes_of(label))
            classes[files.join(location, *path.split("/"))] = tuple(class_ids)
    return classes


def _classes_by_folder(location: str, params: Params) -> Callable[[str], tuple[int, ...] | None]:
    """Returns a function that gives the class of an image's nearest folder with a class's name, or None.

    It looks no higher than the folder that was asked for.
    """
    ids = class_names.ids_by_name(params.class_names)
    # A number is a folder's name for too many reasons to be taken for a class's id.
    ids = {name: index for name, index in ids.items() if not name.isdecimal() or name in params.class_names}
    is_folder = files.is_dir(location)

    def classes_of(path: str) -> tuple[int, ...] | None:
        folder = files.dirname(path)
        top = files.dirname(location if is_folder else folder)
        parts = as_text(os.path.relpath(folder, top)).split(os.sep)
        for end in range(len(parts), 0, -1):
            start = max(end - params.class_depth, 0)
            name = "/".join(parts[start:end])
            if name in ids:
                return (ids[name],)
        return None

    return classes_of


def _from_image_files(params: Params, location: str) -> PredictInput:
    """Walks the folders twice, to count and to read, so that no list of all the files is held."""
    by_table = _classes_by_table(location, params)
    classes_of = by_table.get if by_table else _classes_by_folder(location, params)
    count = 0
    labelled = False
    for path in _image_paths(location):
        count += 1
        labelled = labelled or classes_of(path) is not None
    if not count:
        raise UserError(f"predict_input {location} holds no image and no TFRecord file.")
    items = (Item(path, classes_of(path)) for path in _image_paths(location))
    return PredictInput(items, count, labelled)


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
