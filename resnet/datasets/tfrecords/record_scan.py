"""Reads through shards that have no manifest, to count them; and through any, to find the one at fault."""

import collections
import contextlib
import dataclasses
import hashlib
import itertools
import os
import zlib
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from resnet.common.base import console, parallel, runtime
from resnet.common.base.errors import UserError
from resnet.common.estimator.specs import until_the_end
from resnet.common.storage import files, text_files
from resnet.datasets.tfrecords import record_files, records
from resnet.datasets.tfrecords.records import Keys, Shard, Split
from resnet.images import decoding

_CACHE_VERSION, _BATCH = 1, 128


@dataclasses.dataclass(frozen=True)
class Scan:
    """`labels` has every label seen, with its class's name where the records give one.

    `checksum` is of each record's label and the length of its image.
    """

    records: int
    labels: dict[int, str]
    checksum: int


@tf.autograph.experimental.do_not_convert
def _without_images(shards: Sequence[Shard], keys: Keys) -> tf.data.Dataset:
    """Batches of parsed records, each with its shard's index. One pipeline for each shard would be slow to start."""

    def parse(batch: tf.Tensor) -> dict[str, tf.Tensor]:
        parsed = tf.io.parse_example(batch, keys.features(names=True))
        return parsed | {keys.image: tf.strings.length(parsed[keys.image])}

    sources = Split("", shards, keys, 0).sources().enumerate()
    return sources.flat_map(lambda index, source: source.batch(_BATCH).map(lambda batch: (index, parse(batch))))


def _parsed_batches(
    shards: Sequence[Shard], keys: Keys, progress: console.Progress | None = None
) -> Iterator[tuple[int, dict[str, np.ndarray]]]:
    reached = 0
    try:
        for index, parsed in until_the_end(_without_images(shards, keys)):
            if progress:
                progress.advance(int(index) - reached)
            reached = int(index)
            yield reached, {key: values.numpy() for key, values in parsed.items()}
    except tf.errors.OpError as error:
        if len(shards) > 1:  # The error does not say which file it came from.
            for shard in shards[reached:]:
                collections.deque(_parsed_batches([shard], keys), 0)
        raise records.damaged(shards[reached].path, error) from None


def _scan(paths: Sequence[str], keys: Keys, progress: console.Progress | None = None) -> list[Scan]:
    counts, checksums, labels = [0] * len(paths), [0] * len(paths), [dict[int, str]() for _ in paths]
    shards = [Shard(path, 0, compression=keys.compression) for path in paths]
    for index, parsed in _parsed_batches(shards, keys, progress):
        counts[index] += len(parsed[keys.image])
        for key in filter(None, (keys.image, keys.label)):
            checksums[index] = zlib.crc32(parsed[key].tobytes(), checksums[index])
        if keys.label:
            names = parsed[keys.class_name] if keys.class_name else itertools.repeat(b"")
            for label, name in zip(parsed[keys.label].tolist(), names, strict=False):
                labels[index][label] = name.decode(errors="replace")
    return list(map(Scan, counts, labels, checksums))


def scan(paths: Sequence[str], keys: Keys) -> list[Scan]:
    """Scans each file. The result is kept in the cache until a file changes."""
    stats = parallel.ordered_map(files.stat, paths, record_files.REQUESTS_AT_ONCE)
    key = hashlib.sha256(ascii((keys.image, keys.label, *zip(paths, stats, strict=True))).encode()).hexdigest()[:32]
    cached = files.cache_dir("scans", f"{key}.json")
    with contextlib.suppress(OSError, UserError):
        entries = text_files.read_json(cached, _CACHE_VERSION, dict)["shards"]
        os.utime(cached)  # What nothing has used for long is removed.
        return [Scan(count, dict(labels), checksum) for count, labels, checksum in entries]
    with console.Progress("Counting records", len(paths), "shards") as progress:
        scans = _scan(paths, keys, progress)
    with contextlib.suppress(OSError):  # Without a cache, the next run counts again.
        files.make_dirs(files.dirname(cached))
        entries = [(found.records, list(found.labels.items()), found.checksum) for found in scans]
        text_files.write_json(cached, _CACHE_VERSION, {"shards": entries})
    return scans


def check_label(path: str, label: int, keys: Keys, classes: int | None) -> None:
    if label == records.NO_LABEL:
        raise UserError(f"{path} has a record without a label.")
    if label < keys.first_label:
        hint = f" If its labels start at {label}, pass --label_offset={label}." if label >= 0 else ""
        raise UserError(f"{path} has the label {label}, but labels start at {keys.first_label}.{hint}")
    if classes is not None and label >= keys.first_label + classes:
        raise UserError(
            f"{path} has the label {label}, outside {keys.first_label} to {keys.first_label + classes - 1}. "
            "Check num_label_classes, class_names and label_offset."
        )


def count_labels(split: Split) -> collections.Counter[int]:
    """The number of records with each label, counted from 0. It reads the whole split."""
    keys, counts = split.keys, collections.Counter[int]()
    with console.Progress("Counting each class", len(split.shards), "shards") as progress:
        for index, parsed in _parsed_batches(split.shards, keys, progress):
            found = collections.Counter(parsed[keys.label or ""].tolist())
            for label in found:
                check_label(split.shards[index].path, label, keys, len(split.classes))
            counts += found
    return collections.Counter({label - keys.first_label: count for label, count in counts.items()})


def _find_fault(splits: Sequence[Split], decode: bool) -> None:
    for split in splits:
        for shard in split.shards:
            keys = split.keys
            for label in _scan([shard.path], keys)[0].labels if not decode else ():
                check_label(shard.path, label, keys, len(split.classes))
            try:
                for record in tf.data.TFRecordDataset(shard.path, keys.compression) if decode else ():
                    decoding.decode(tf.io.parse_single_example(record, keys.features())[keys.image])
            except tf.errors.OpError as error:
                raise records.damaged(shard.path, error) from None


@contextlib.contextmanager
def naming_bad_shards(splits: Sequence[Split]) -> Iterator[Any]:
    """tf.data does not say which file a bad record came from, so after such a failure this looks for it."""
    try:
        yield
    except (tf.errors.DataLossError, tf.errors.InvalidArgumentError, tf.errors.NotFoundError) as error:
        if not splits or "Iterator" not in str(error.message):
            raise
        console.notice("The input failed. Looking for the shard at fault...")
        with runtime.on_this_cpu():
            _find_fault(splits, decode=False)
            _find_fault(splits, decode=True)
        raise
