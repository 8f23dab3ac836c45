"""Reads through shards that have no manifest, to count them; and through any, to find the one at fault."""

import collections
import contextlib
import dataclasses
import hashlib
import itertools
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from resnet import image_decoding, record_files, records
from resnet.common import console, files, parallel, runtime, text_files
from resnet.common.errors import UserError
from resnet.common.specs import until_the_end
from resnet.records import Layout, Shard, Split

_CACHE_VERSION, _BATCH = 1, 128


@dataclasses.dataclass(frozen=True)
class Scan:
    """`labels` has every label seen, with its class's name where the records give one."""

    records: int
    labels: dict[int, str]


@tf.autograph.experimental.do_not_convert
def _without_images(shards: Sequence[Shard], layout: Layout) -> tf.data.Dataset:
    """Batches of parsed records, each with its shard's index. One pipeline for each shard would be slow to start."""

    def parse(batch: tf.Tensor) -> dict[str, tf.Tensor]:
        parsed = tf.io.parse_example(batch, layout.features(names=True))
        return parsed | {layout.image: tf.strings.length(parsed[layout.image])}

    sources = Split("", shards, layout, 0).sources().enumerate()
    return sources.flat_map(lambda index, source: source.batch(_BATCH).map(lambda batch: (index, parse(batch))))


def _parsed_batches(
    shards: Sequence[Shard], layout: Layout, progress: console.Progress | None = None
) -> Iterator[tuple[int, dict[str, np.ndarray]]]:
    reached = 0
    try:
        for index, parsed in until_the_end(_without_images(shards, layout)):
            if progress:
                progress.advance(int(index) - reached)
            reached = int(index)
            yield reached, {key: values.numpy() for key, values in parsed.items()}
    except tf.errors.OpError as error:
        if len(shards) > 1:  # The error does not say which file it came from.
            for shard in shards[reached:]:
                collections.deque(_parsed_batches([shard], layout), 0)
        raise records.damaged(shards[reached].path, error) from None


def _scan(paths: Sequence[str], layout: Layout, progress: console.Progress | None = None) -> list[Scan]:
    counts, labels = [0] * len(paths), [dict[int, str]() for _ in paths]
    for index, parsed in _parsed_batches([Shard(path, 0) for path in paths], layout, progress):
        counts[index] += len(parsed[layout.image])
        if layout.label:
            names = parsed[layout.class_name] if layout.class_name else itertools.repeat(b"")
            for label, name in zip(parsed[layout.label].tolist(), names, strict=False):
                labels[index][label] = name.decode(errors="replace")
    return list(map(Scan, counts, labels))


def scan(paths: Sequence[str], layout: Layout) -> list[Scan]:
    """Scans each file. The result is kept in the cache until a file changes."""
    stats = parallel.ordered_map(files.stat, paths, record_files.REQUESTS_AT_ONCE)
    key = hashlib.sha256(ascii(list(zip(paths, stats, strict=True))).encode()).hexdigest()[:32]
    cached = files.cache_dir("scans", f"{key}.json")
    with contextlib.suppress(OSError, UserError):
        entries = text_files.read_json(cached, _CACHE_VERSION)["shards"]
        return [Scan(count, dict(labels)) for count, labels in entries]
    with console.Progress("Counting records", len(paths), "shards") as progress:
        scans = _scan(paths, layout, progress)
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
        for index, parsed in _parsed_batches(split.shards, layout, progress):
            found = collections.Counter(parsed[layout.label or ""].tolist())
            for label in found:
                check_label(split.shards[index].path, label, layout, classes)
            counts += found
    return collections.Counter({label - layout.first_label: count for label, count in counts.items()})


def _find_fault(splits: Sequence[Split], classes: int, decode: bool) -> None:
    for split in splits:
        for shard in split.shards:
            layout = split.layout
            for label in _scan([shard.path], layout)[0].labels if not decode else ():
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
