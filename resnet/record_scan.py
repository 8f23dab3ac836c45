"""Reads through shards that have no manifest, to count them; and through any, to find the one at fault."""

import collections
import contextlib
import dataclasses
import hashlib
from collections.abc import Iterator, Sequence
from typing import Any

import tensorflow as tf

from resnet import image_decoding, records
from resnet.common import console, files, runtime, text_files
from resnet.common.errors import UserError
from resnet.common.specs import untuned
from resnet.records import Layout, Split

_CACHE_VERSION = 1


@dataclasses.dataclass(frozen=True)
class Scan:
    """`labels` has every label seen, with its class's name where the records give one."""

    records: int
    labels: dict[int, str]


def _scan(path: str, layout: Layout) -> Scan:
    features = layout.features(names=True)
    count, labels = 0, dict[int, str]()
    try:
        batches = iter(untuned(tf.data.TFRecordDataset(path).batch(128)))
        # Not a for loop: beside a remote worker, TensorFlow prints the end of each dataset as an error.
        while (found := batches.get_next_as_optional()).has_value():
            batch = found.get_value()
            count += len(batch)
            parsed = tf.io.parse_example(batch, features)
            if layout.label:
                names = parsed[layout.class_name].numpy() if layout.class_name else [b""] * len(batch)
                numbers = parsed[layout.label].numpy().tolist()
                labels |= {label: name.decode(errors="replace") for label, name in zip(numbers, names, strict=True)}
    except tf.errors.OpError as error:
        raise records.damaged(path, error) from None
    return Scan(count, labels)


def scan(paths: Sequence[str], layout: Layout) -> list[Scan]:
    """Scans each file. The result is kept in the cache until a file changes."""
    key = hashlib.sha256(ascii([(path, files.stat(path)) for path in paths]).encode()).hexdigest()[:32]
    cached = files.cache_dir("scans", f"{key}.json")
    with contextlib.suppress(OSError, UserError):
        entries = text_files.read_json(cached, _CACHE_VERSION)["shards"]
        return [Scan(count, dict(labels)) for count, labels in entries]
    scans = []
    with console.Progress("Counting records", len(paths), "shards") as progress:
        for path in paths:
            scans.append(_scan(path, layout))
            progress.advance(1)
    with contextlib.suppress(OSError):  # Without a cache, the next run counts again.
        files.make_dirs(files.dirname(cached))
        entries = [(found.records, list(found.labels.items())) for found in scans]
        text_files.write_json(cached, _CACHE_VERSION, {"shards": entries})
    return scans


def check_label(path: str, label: int, layout: Layout, classes: int | None) -> None:
    if label == records.NO_LABEL:
        raise UserError(f"{path} has a record without a label.")
    if label < layout.first_label:
        hint = f" If its labels start at {label}, pass --label_offset={label}." if label >= 0 else ""
        raise UserError(f"{path} has the label {label}, but labels start at {layout.first_label}.{hint}")
    if classes is not None and label >= layout.first_label + classes:
        raise UserError(
            f"{path} has the label {label}, outside {layout.first_label} to {layout.first_label + classes - 1}. "
            "Check num_label_classes, class_names and label_offset."
        )


def count_labels(split: Split, classes: int) -> collections.Counter[int]:
    """The number of records with each label, counted from 0. It reads the whole split."""
    layout, counts = split.layout, collections.Counter[int]()
    with console.Progress("Counting each class", len(split.shards), "shards") as progress:
        for shard in split.shards:
            try:
                batches = iter(untuned(shard.read().batch(128)))
                while (found := batches.get_next_as_optional()).has_value():
                    counts.update(
                        tf.io.parse_example(found.get_value(), layout.features())[layout.label].numpy().tolist()
                    )
            except tf.errors.OpError as error:
                raise records.damaged(shard.path, error) from None
            for label in counts:
                check_label(shard.path, label, layout, classes)
            progress.advance(1)
    return collections.Counter({label - layout.first_label: count for label, count in counts.items()})


def _find_fault(splits: Sequence[Split], classes: int, decode: bool) -> None:
    for split in splits:
        for shard in split.shards:
            layout = split.layout
            for label in _scan(shard.path, layout).labels if not decode else ():
                check_label(shard.path, label, layout, classes)
            try:
                for record in tf.data.TFRecordDataset(shard.path) if decode else ():
                    image_decoding.decode(tf.io.parse_single_example(record, layout.features())[layout.image])
            except tf.errors.OpError as error:
                raise records.damaged(shard.path, error) from None


@contextlib.contextmanager
def naming_bad_shards(splits: Sequence[Split], classes: int) -> Iterator[Any]:
    """tf.data does not say which file a bad record came from, so after such a failure this looks for it."""
    try:
        yield
    except (tf.errors.DataLossError, tf.errors.InvalidArgumentError, tf.errors.NotFoundError) as error:
        if not splits or "Iterator" not in str(error.message):
            raise
        console.notice("The input failed. Looking for the shard at fault...")
        with runtime.on_this_cpu():
            _find_fault(splits, classes, decode=False)
            _find_fault(splits, classes, decode=True)
        raise
