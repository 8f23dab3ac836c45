"""Works out what `data_dir` holds: its splits, their sizes and the classes."""

import dataclasses
import re
from collections.abc import Mapping, Sequence

import numpy as np
import safetensors.numpy

from resnet.catalog import class_names
from resnet.common.base import console
from resnet.common.base.errors import UserError, some
from resnet.common.storage import files, text_files
from resnet.datasets.convert import copies, image_cache
from resnet.datasets.folders import built_in, listing
from resnet.datasets.inventory import Account, Reason
from resnet.datasets.labels.hints import Hints
from resnet.datasets.splits import grouping
from resnet.datasets.tfrecords import manifest, record_files, record_scan, records
from resnet.datasets.tfrecords.records import Keys, Shard, Split
from resnet.settings.draft import DataFacts, Draft
from resnet.settings.params import BUILT_IN_DATA
from resnet.settings.resolution import Settings

IMAGENET_COUNTS = {"train": 1281167, "validation": 50000}
_OUR_KEYS = Keys("image/encoded", "image/class/label", 1, "image/class/text", "image/filename")
_MOST_BYTES_TO_COUNT = 4 * 2**30  # Above this, counts that are known or given are trusted.
_MOST_CLASSES = 1_000_000
_FAKE_EVAL_IMAGES = 256
_FOR_RECORDS = ("label_offset", "image_key", "label_key")
_FOR_IMAGES = (
    "test_split",
    "split_seed",
    *(one.name for one in dataclasses.fields(Hints) if one.name != "multi_label"),
)
FOR_FILES = ("validation_split", *_FOR_RECORDS, *_FOR_IMAGES)
_BAD, _BESIDE = Reason("images that cannot be read"), Reason("other files and folders beside the records")


@dataclasses.dataclass(frozen=True)
class DataSet:
    """`class_names` is empty where the records carry none, and `num_classes` is 0 where they were not read."""

    location: str
    splits: Mapping[str, Split]
    class_names: tuple[str, ...] = ()
    num_classes: int = 0
    unused_settings: tuple[str, ...] = ()
    lines: tuple[tuple[str, str], ...] = ()  # The layout, and what was left out.
    digests_path: str = ""
    tag_sets: Sequence[Sequence[int]] = ()
    folds: Mapping[str, Sequence[str]] = dataclasses.field(default_factory=dict)  # Those that make up a split.
    unlabeled: Split | None = None

    @property
    def for_training(self) -> Split:
        """The training split, with the images that have no label."""
        train, more = self.split("train"), self.unlabeled
        if more is None:
            return train
        return dataclasses.replace(train, shards=[*train.shards, *more.shards], count=train.count + more.count)

    def digests(self, split: str) -> np.ndarray:
        """Of the files of a split that we converted. Of other records, none are known."""
        if split not in self.splits or not self.splits[split].identity.startswith("images:"):
            return np.empty(0, np.uint64)
        try:
            found = safetensors.numpy.load(files.read_bytes(self.digests_path))
            return np.concatenate([found[name] for name in self.folds.get(split, [split])])
        except FileNotFoundError:  # The shards were copied without it.
            return np.empty(0, np.uint64)
        except (safetensors.SafetensorError, KeyError):
            raise manifest.DamagedError(self.digests_path) from None

    @property
    def facts(self) -> DataFacts:
        counts = {name: split.count for name, split in self.splits.items()}
        counts |= {"train": self.for_training.count} if self.unlabeled else {}
        return DataFacts(counts, self.class_names, self.num_classes, self.unused_settings, self._starts_at_one)

    @property
    def _starts_at_one(self) -> bool:
        """Whether labels count as tensorflow/tpu's do."""
        return all(split.keys.first_label == 1 for split in self.splits.values() if split.keys.label)

    @property
    def shards(self) -> list[Shard]:
        return [shard for split in self.splits.values() for shard in split.shards]

    def for_model(self, settings: Settings) -> "DataSet":
        """With the model's class for each label."""
        renamed, names = "class_names" in settings.given, settings.params.class_names
        classes = class_names.label_map(self.class_names, self.num_classes, names, renamed)
        if self.class_names and set(names).isdisjoint(self.class_names) and renamed:
            pairs = (f"{name} is {names[index]}" for name, index in zip(self.class_names, classes, strict=True))
            console.notice(f"class_names renames the data's classes: {some(pairs)}.")
        has_room = self.num_classes < len(names) and not self.class_names  # Named classes have found their places.
        if class_names.has_background(names) and self._starts_at_one and has_room:
            classes = classes[1:]
        if self.tag_sets and not settings.params.task.has_label_rows:
            raise UserError(f"The images of {self.location} have several labels. Train a model with --multi_label.")
        sets = [tuple(classes[tag] for tag in one) for one in self.tag_sets]
        classes = [0] * len(sets) or classes
        splits = {name: dataclasses.replace(one, classes=classes, tag_sets=sets) for name, one in self.splits.items()}
        return dataclasses.replace(self, splits=splits)

    @property
    def split_to_predict(self) -> str:
        return "test" if "test" in self.splits or "validation" not in self.splits else "validation"

    def split(self, name: str, labelled: bool = True) -> Split:
        if name not in self.splits:
            hint = " Pass --validation_split=0.1 to hold some out, or use --mode=train." if name == "validation" else ""
            hint = " The folds together were trained on all but the test split." if self.folds else hint
            raise UserError(f"{self.location} has no {name} split, only {' and '.join(self.splits)}.{hint}")
        if labelled and (keys := self.splits[name].keys).label is None:
            raise UserError(
                f"The {name} records in {self.location} have no labels, so they can only be predicted. Their keys are "
                f"{some(keys.found, 12)}. If one holds each image's class as a whole number, give it as --label_key."
            )
        return self.splits[name]


def _fake(draft: Draft) -> DataSet:
    params, held_out = draft, draft.given.get("num_eval_images", _FAKE_EVAL_IMAGES)
    counts = {"train": params.num_train_images, "validation": held_out, "test": held_out}
    splits = {name: Split(name, (), _OUR_KEYS, count) for name, count in counts.items()}
    return DataSet(params.data_dir, splits, unused_settings=FOR_FILES)


def _identity(kind: str, *content: object) -> str:
    return f"{kind}:{copies.digest(ascii(content).encode()):016x}"


def from_manifest(folder: str, found: manifest.Manifest, unused: tuple[str, ...], account: Account) -> DataSet:
    splits = {}
    for name, split in found.splits.items():
        shards = [Shard(files.join(folder, entry.name), entry.bytes, entry.count) for entry in split.shards]
        for shard, size in zip(shards, record_files.sizes([shard.path for shard in shards]), strict=True):
            if size is None:
                raise UserError(f"{shard.path} is missing, though {manifest.FILE_NAME} lists it. Copy it again.")
            if size != shard.size:
                raise UserError(f"{shard.path} is damaged: it has {size:,} bytes, not {shard.size:,}. Copy it again.")
        identity = split.identity or _identity("shards", [entry.crc32 for entry in split.shards])
        splits[name] = Split(name, shards, _OUR_KEYS, split.count, all_jpeg=True, identity=identity)
    account.leave(_BAD, found.skipped)
    for text in found.warnings:
        console.warning(text)
    names = class_names.imagenet() if found.class_names == class_names.imagenet_synsets() else found.class_names
    digests = files.join(folder, manifest.DIGESTS)
    unused, lines = (*_FOR_RECORDS, *unused), tuple(account.lines())
    return DataSet(folder, splits, names, len(names), unused, lines, digests, found.tag_sets)


def _hold_out(split: Split, share: float) -> dict[str, Split]:
    """Holds out the first files, as Google's flowers tutorial does; or records, where files are too few."""
    whole_files = int(len(split.shards) * share + 1e-9)
    if whole_files:
        parts = {"train": split.shards[whole_files:], "validation": split.shards[:whole_files]}
    else:
        parts = {
            name: [dataclasses.replace(shard, held_share=share, held=name == "validation") for shard in split.shards]
            for name in ("train", "validation")
        }
    splits = {}
    for name, shards in parts.items():
        count = sum(shard.count or 0 for shard in shards)
        if not split.counted:
            count = round(split.count * (share if name == "validation" else 1 - share))
        if count:
            kept, identity = [s for s in shards if s.count != 0], _identity("part", split.identity, name, share)
            splits[name] = dataclasses.replace(split, name=name, shards=kept, count=count, identity=identity)
    return splits


def _trusted_count(name: str, sizes: Mapping[str, int], draft: Draft) -> int | None:
    """Returns a count that spares a long read: the user's, or ImageNet's for files named as ImageNet's are."""
    if sum(sizes.values()) <= _MOST_BYTES_TO_COUNT or name not in IMAGENET_COUNTS:
        return None
    shards = 1024 if name == "train" else 128
    if len(sizes) == shards and all(re.search(rf"{name}-\d{{5}}-of-0*{shards}$", path) for path in sizes):
        gigabytes = sum(sizes.values()) / 1e9
        if (130 < gigabytes < 160) if name == "train" else (6 < gigabytes < 8):
            return IMAGENET_COUNTS[name]
    given = draft.given.get("num_train_images" if name == "train" else "num_eval_images")
    return given if "num_label_classes" in draft.given | draft.kept | draft.offered else None


def _names_by_label(labels: Mapping[int, str], folder: str) -> tuple[tuple[str, ...], int]:
    """Returns the class names, if they are known, and the class count, from labels that start at 0."""
    count, synsets = max(labels, default=-1) + 1, class_names.imagenet_synsets()
    if files.exists(listed := files.join(folder, "label.labels.txt")):  # TensorFlow Datasets writes this.
        names = tuple(text_files.read_lines(listed))
        return (names, len(names)) if len(names) >= count else ((), count)
    is_scattered = len(labels) < count < len(synsets)  # A sample of ImageNet that kept its labels.
    if (is_scattered or count == len(synsets)) and all(synsets[label] == name for label, name in labels.items()):
        return class_names.imagenet(), len(synsets)
    names = tuple(labels.get(label, str(label)) for label in range(count))
    return (names if all(names) and len(set(names)) == count else ()), count


def from_record_files(location: str, paths: Sequence[str], draft: Draft, hold_out: bool = True) -> DataSet:
    params, groups = draft, record_files.by_split(paths)
    if record_files.UNSPLIT in groups and "train" in groups:
        raise UserError(f"{location} has train shards and others of no split, as {next(iter(groups['']))}. Use a glob.")
    splits, labels, classes_known = {}, dict[int, str](), True
    limit = draft.given.get("num_label_classes", _MOST_CLASSES)
    for group, sizes in groups.items():
        name, keys = group or "train", records.detect_keys(next(iter(sizes)), params.image_key, params.label_key)
        if params.label_offset is not None:
            keys = dataclasses.replace(keys, first_label=params.label_offset)
        if count := _trusted_count(name, sizes, draft):
            shards = [Shard(path, size, compression=keys.compression) for path, size in sizes.items()]
            splits[name] = Split(name, shards, keys, count, identity=_identity("sizes", list(sizes.values())))
            classes_known = False
            continue
        scans = dict(zip(sizes, record_scan.scan(list(sizes), keys), strict=True))
        if name == "test" and {label for scan in scans.values() for label in scan.labels} <= {-1}:
            keys = dataclasses.replace(keys, label=None)  # How TensorFlow Datasets withholds test labels.
        for path, scan in scans.items():
            for label, text in scan.labels.items() if keys.label else ():
                record_scan.check_label(path, label, keys, limit)
                labels[label - keys.first_label] = text
        shards = [Shard(path, sizes[path], scan.records, compression=keys.compression) for path, scan in scans.items()]
        identity = _identity("records", keys.first_label, [scan.checksum for scan in scans.values()])
        splits[name] = Split(name, shards, keys, sum(scan.records for scan in scans.values()), identity=identity)
    names, num_classes = _names_by_label(labels, files.dirname(paths[0])) if classes_known else ((), 0)
    # tensorflow/tpu's train shards are all trained on unless a share is asked for; other layouts expect a split.
    wanted = "train" in splits and (not splits["train"].keys.is_tpu or "validation_split" in draft.given)
    holds_out = hold_out and "validation" not in splits and params.validation_split > 0
    holds_out = holds_out and (wanted or record_files.UNSPLIT in groups)
    if holds_out:
        splits |= _hold_out(splits.pop("train"), params.validation_split)
    unused, keys = (*_FOR_IMAGES, *(() if holds_out else ("validation_split",))), next(iter(splits.values())).keys
    layout = f"TFRecords{f' ({keys.compression})' * bool(keys.compression)}: the image under {keys.image}"
    layout += f", and labels from {keys.first_label} under {keys.label}" if keys.label else ", and no label"
    return DataSet(location, splits, names, num_classes, unused, tuple(_account(location, paths, layout).lines()))


def _account(location: str, paths: Sequence[str], layout: str) -> Account:
    account = Account()
    account.notes.append(("Layout", layout))
    folders, used = {files.dirname(path) for path in paths}, {"label.labels.txt", manifest.FILE_NAME, manifest.DIGESTS}
    read = {*paths, *folders}
    for folder in sorted({location, *folders}) if files.is_dir(location) else ():
        beside = (name for name in files.list_dir(folder) if name not in used and not name.startswith("."))
        account.leave(_BESIDE, (name for name in beside if files.join(folder, name) not in read))
    return account


def _from_images(draft: Draft) -> DataSet:
    folder, found, listed = image_cache.converted(draft)
    data = from_manifest(folder, found, listed.unused_settings, listed.account)
    data = dataclasses.replace(data, location=draft.data_dir)
    return _with_fold_held_out(data, draft.fold) if draft.num_folds else data


def _with_fold_held_out(data: DataSet, number: int | None) -> DataSet:
    held = [f"{grouping.FOLD}{number}"] if number else []
    folds = {"train": [n for n in data.splits if n.startswith(grouping.FOLD) and n not in held], "validation": held}
    if not folds["train"] or not data.splits.keys() >= set(held):
        raise UserError(f"{data.location} has too few images that can be read for so many folds. Lower --num_folds.")

    def joined(name: str) -> Split:
        parts = [data.splits[fold] for fold in folds[name]]
        shards, count = [shard for part in parts for shard in part.shards], sum(part.count for part in parts)
        identity = _identity("images", [part.identity for part in parts])
        return dataclasses.replace(parts[0], name=name, shards=shards, count=count, identity=identity)

    splits = {name: joined(name) for name in folds if folds[name]}
    return dataclasses.replace(data, splits=splits | {n: s for n, s in data.splits.items() if n == "test"}, folds=folds)


def _converted(location: str, found: manifest.Manifest, draft: Draft) -> DataSet:
    paths = [files.join(location, shard.name) for shard in found.shards]
    data = from_manifest(location, found, _FOR_IMAGES, _account(location, paths, "TFRecords of our converter"))
    if "validation" in data.splits or "validation_split" not in draft.given:
        return dataclasses.replace(data, unused_settings=(*data.unused_settings, "validation_split"))
    held_out = _hold_out(data.split("train"), draft.validation_split)
    return dataclasses.replace(data, splits={**data.splits, **held_out})


def discover(draft: Draft) -> DataSet:
    data = _found(draft)
    if draft.corrections and "Corrected" not in dict(data.lines):
        raise UserError(
            f"corrections needs a folder of images, which {data.location} is not. Give the images themselves."
        )
    if data.folds or not draft.num_folds:
        return data
    raise UserError(f"num_folds needs a folder of images, which {data.location} is not. Give the images themselves.")


def _found(draft: Draft) -> DataSet:
    location = draft.data_dir
    if location in BUILT_IN_DATA:
        return _from_images(draft) if location in built_in.SETS else _fake(draft)
    is_folder = files.is_dir(location)
    if is_folder and files.exists(files.join(location, manifest.INCOMPLETE)):
        raise UserError(f"{location} is marked {manifest.INCOMPLETE}: its conversion or upload did not end. Repeat it.")
    if paths := record_files.find(location):
        found = manifest.read(location) if is_folder else None
        return _converted(location, found, draft) if found else from_record_files(location, paths, draft)
    if not is_folder:
        listing.refuse_archive(location)
        raise UserError(f"data_dir {location} is not a folder, and names no TFRecord files.")
    return _from_images(draft)
