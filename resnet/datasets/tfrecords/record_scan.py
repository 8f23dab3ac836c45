"""Reads through shards that have no manifest, to count them; and through any, to find the one at fault."""

import collections
import contextlib
import dataclasses
import hashlib
import os
import zlib
from collections.abc import Iterator, Sequence

import numpy as np
import tensorflow as tf

from resnet.common.base import console, parallel, runtime
from resnet.common.base.errors import UserError
from resnet.common.estimator.specs import elements_of
from resnet.common.storage import files, text_files
from resnet.datasets.tfrecords import record_files
from resnet.datasets.tfrecords.keys import NO_LABEL, Keys, explained
from resnet.datasets.tfrecords.records import Shard, Split
from resnet.images import decoding

_CACHE_VERSION = 1
_BATCH_SIZE = 128


@dataclasses.dataclass
class Scan:
    """`labels` has every label seen in a shard, with its class's name where the records give one.

    `checksum` is of each record's label and the length of its image.
    """

    records: int = 0
    labels: dict[int, str] = dataclasses.field(default_factory=dict)
    checksum: int = 0

    def add(self, batch: dict[str, np.ndarray], keys: Keys) -> None:
        image_lengths = batch[keys.image]
        self.records += len(image_lengths)
        self.checksum = zlib.crc32(image_lengths.tobytes(), self.checksum)
        if not keys.label:
            return
        labels = batch[keys.label]
        self.checksum = zlib.crc32(labels.tobytes(), self.checksum)
        class_names = batch[keys.class_name].tolist() if keys.class_name else [b""] * len(labels)
        for label, name in zip(labels.tolist(), class_names, strict=True):
            self.labels[label] = name.decode(errors="replace")


@tf.autograph.experimental.do_not_convert
def _without_images(shards: Sequence[Shard], keys: Keys) -> tf.data.Dataset:
    """Returns batches of parsed records, each after its shard's index, with each image's length in its place.

    One pipeline for each shard would be slow to start.
    """

    def parse(records: tf.Tensor) -> dict[str, tf.Tensor]:
        parsed = tf.io.parse_example(records, keys.features(with_names=True))
        return parsed | {keys.image: tf.strings.length(parsed[keys.image])}

    def batches_of_shard(index: tf.Tensor, source: tf.data.Dataset) -> tf.data.Dataset:
        return source.batch(_BATCH_SIZE).map(lambda records: (index, parse(records)))

    return Split("", shards, keys, count=0).sources().enumerate().flat_map(batches_of_shard)


def _parsed_batches(
    shards: Sequence[Shard], keys: Keys, progress: console.Progress | None = None
) -> Iterator[tuple[int, dict[str, np.ndarray]]]:
    """Yields `_without_images` on the host. Raises UserError, naming the shard, if one is damaged."""
    shard_index = 0
    try:
        for index, parsed in elements_of(_without_images(shards, keys)):
            if progress:
                progress.advance(int(index) - shard_index)
            shard_index = int(index)
            yield shard_index, {key: values.numpy() for key, values in parsed.items()}
    except tf.errors.OpError as error:
        if len(shards) > 1:  # The error does not say which file it came from, so each that is left is read alone.
            for shard in shards[shard_index:]:
                for _ in _parsed_batches([shard], keys):
                    pass
        raise explained(shards[shard_index].path, error) from None


def _scan(paths: Sequence[str], keys: Keys, progress: console.Progress | None = None) -> list[Scan]:
    scans = [Scan() for _ in paths]
    shards = [Shard(path, size=0, compression=keys.compression) for path in paths]
    for index, batch in _parsed_batches(shards, keys, progress):
        scans[index].add(batch, keys)
    return scans


def _cache_path(paths: Sequence[str], keys: Keys) -> str:
    stats = parallel.ordered_map(files.stat, paths, record_files.REQUESTS_AT_ONCE)
    description = ascii((keys.image, keys.label, *zip(paths, stats, strict=True)))
    name = hashlib.sha256(description.encode()).hexdigest()[:32]
    return files.cache_dir("scans", f"{name}.json")


def scan(paths: Sequence[str], keys: Keys) -> list[Scan]:
    """Returns a scan of each file. They are kept in the cache until a file changes."""
    cache_path = _cache_path(paths, keys)
    with contextlib.suppress(OSError, UserError):
        entries = text_files.read_json(cache_path, _CACHE_VERSION, dict)["shards"]
        os.utime(cache_path)  # What nothing has used for long is removed.
        return [Scan(count, dict(labels), checksum) for count, labels, checksum in entries]
    with console.Progress("Counting records", len(paths), "shards") as progress:
        scans = _scan(paths, keys, progress)
    with contextlib.suppress(OSError):  # Without a cache, the next run counts again.
        files.make_dirs(files.dirname(cache_path))
        entries = [(shard.records, list(shard.labels.items()), shard.checksum) for shard in scans]
        text_files.write_json(cache_path, _CACHE_VERSION, {"shards": entries})
    return scans


def check_label(path: str, label: int, keys: Keys, class_count: int) -> None:
    """Raises UserError for a stored label that is missing or out of range."""
    if label == NO_LABEL:
        raise UserError(f"{path} has a record without a label.")
    if label < keys.first_label:
        hint = f" If its labels start at {label}, pass --label_offset={label}." if label >= 0 else ""
        raise UserError(f"{path} has the label {label}, but labels start at {keys.first_label}.{hint}")
    last_label = keys.first_label + class_count - 1
    if label > last_label:
        raise UserError(
            f"{path} has the label {label}, outside {keys.first_label} to {last_label}. "
            "Check num_label_classes, class_names and label_offset."
        )


def _label_batches(split: Split, progress: console.Progress) -> Iterator[tuple[Shard, np.ndarray]]:
    if split.is_stream:  # Its records are not tf.train.Examples, and it has no file to be damaged.
        [shard] = split.shards
        labels = shard.read().map(tf.autograph.experimental.do_not_convert(lambda record: split.parse(record)[1]))
        for batch in elements_of(labels.batch(_BATCH_SIZE)):
            yield shard, batch.numpy()
        return
    for index, parsed in _parsed_batches(split.shards, split.keys, progress):
        yield split.shards[index], parsed[split.keys.label or ""]


def count_labels(split: Split) -> collections.Counter[int]:
    """Returns the number of records with each label, counted from 0. It reads the whole split."""
    counts = collections.Counter[int]()
    with console.Progress("Counting each class", len(split.shards), "shards") as progress:
        for shard, labels in _label_batches(split, progress):
            for label, count in collections.Counter(labels.tolist()).items():
                check_label(shard.path, label, split.keys, len(split.classes))
                counts[label - split.keys.first_label] += count
    return counts


def _check_labels(shard: Shard, split: Split) -> None:
    [shard_scan] = _scan([shard.path], split.keys)
    for label in shard_scan.labels:
        check_label(shard.path, label, split.keys, len(split.classes))


def _check_images(shard: Shard, split: Split) -> None:
    try:
        for record in tf.data.TFRecordDataset(shard.path, split.keys.compression):
            image, _ = split.parse(record)
            decoding.decode(image)
    except tf.errors.OpError as error:
        raise explained(shard.path, error) from None


@contextlib.contextmanager
def naming_bad_shards(splits: Sequence[Split]) -> Iterator[None]:
    """tf.data does not say which file a bad record came from, so after such a failure this looks for it."""
    try:
        yield
    except (tf.errors.DataLossError, tf.errors.InvalidArgumentError, tf.errors.NotFoundError) as error:
        splits_in_files = [split for split in splits if not split.is_stream]
        if not splits_in_files or "Iterator" not in str(error.message):
            raise
        console.notice("The input failed. Looking for the shard at fault...")
        with runtime.on_this_cpu():
            for check in (_check_labels, _check_images):  # The quick one first.
                for split in splits_in_files:
                    for shard in split.shards:
                        check(shard, split)
        raise
