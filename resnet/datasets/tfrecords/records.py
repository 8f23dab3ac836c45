"""TFRecord shards and the keys of their examples."""

import dataclasses
import functools
import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import tensorflow as tf

from resnet.common.base import runtime
from resnet.common.base.errors import UserError, some
from resnet.common.devices.faults import first_line
from resnet.common.estimator.specs import until_the_end
from resnet.common.storage import files
from resnet.datasets.tfrecords.manifest import DamagedError

NO_LABEL = -(2**40)
_REMOTE_READ_BYTES = 8 * 2**20


@dataclasses.dataclass(frozen=True)
class Keys:
    """The keys of an example. `first_label` is the label of class 0."""

    image: str
    label: str | None
    first_label: int = 0
    class_name: str | None = None
    file_name: str | None = None
    compression: str = ""
    found: tuple[str, ...] = ()  # All the keys of the first record, for messages.

    def features(self, names: bool = False) -> dict[str, Any]:
        features = {self.image: tf.io.FixedLenFeature([], tf.string)}
        if self.label:
            features[self.label] = tf.io.FixedLenFeature([], tf.int64, NO_LABEL)
        for key in (self.class_name, self.file_name) if names else ():
            if key:
                features[key] = tf.io.FixedLenFeature([], tf.string, "")
        return features

    def parse(self, record: bytes) -> tuple[bytes, str, int]:
        """The image, the file's name if there is one, and the label counted from 0, or -1."""
        found = tf.train.Example.FromString(record).features.feature
        image, name = (next(iter(found[key or ""].bytes_list.value), b"") for key in (self.image, self.file_name))
        label = next(iter(found[self.label or ""].int64_list.value), self.first_label - 1)
        return image, name.decode(errors="replace"), label - self.first_label

    @property
    def is_tpu(self) -> bool:
        return self.image == "image/encoded"


_ONLY_IMAGE = Keys("image/encoded", None)


@dataclasses.dataclass(frozen=True)
class Shard:
    """A file with `records` records, if they were counted.

    Where files are too few to hold some out whole, `held_share` picks evenly spaced records, and `held` says whether
    this shard is those or the rest. One of ours that has no labels gives bare JPEG files in place of records.
    """

    path: str
    size: int
    records: int | None = None
    held_share: float = 0.0
    held: bool = False
    compression: str = ""
    has_labels: bool = True

    @property
    def count(self) -> int | None:
        if self.records is None:
            return None
        held = math.floor(self.records * self.held_share)
        return held if self.held else self.records - held

    def read(self) -> tf.data.Dataset:
        return self.read_alike(self.path)

    def read_alike(self, path: str | tf.Tensor) -> tf.data.Dataset:
        """Reads another file of the same split."""
        records = tf.data.TFRecordDataset(
            path, self.compression, _REMOTE_READ_BYTES if files.is_remote(self.path) else None
        )
        if not self.has_labels:
            return records.map(lambda one: tf.io.parse_single_example(one, _ONLY_IMAGE.features())[_ONLY_IMAGE.image])
        if not self.held_share:
            return records

        def wanted(index: tf.Tensor, record: tf.Tensor) -> tf.Tensor:
            at = tf.cast(index, tf.float64)
            return tf.equal(tf.floor((at + 1) * self.held_share) > tf.floor(at * self.held_share), self.held)

        return records.enumerate().filter(wanted).map(lambda index, record: record)


@dataclasses.dataclass(frozen=True)
class Split:
    """`count` is exact where the shards were counted. `all_jpeg` is known only of our own conversions.

    `classes` has the model's class for each label, counted from 0. `identity` changes with the content, as KIND:HASH.
    """

    name: str
    shards: Sequence[Shard]
    keys: Keys
    count: int
    all_jpeg: bool = False
    classes: Sequence[int] = ()
    identity: str = ""
    tag_sets: Sequence[Sequence[int]] = ()  # Where a label stands for several classes, or none: those, in place of one.
    is_stream: bool = False  # Each pass may give other pixels, so none is cached.

    def classes_of(self, label: int) -> tuple[int, ...] | None:
        """None for a label that the model has no class for."""
        if not 0 <= label < len(self.classes):
            return None
        return tuple(self.tag_sets[label]) if self.tag_sets else (self.classes[label],)

    @property
    def counted(self) -> bool:
        return all(shard.records is not None for shard in self.shards)

    @property
    def size(self) -> int:
        return sum(shard.size for shard in self.shards)

    def sources(self) -> tf.data.Dataset:
        """A dataset for each shard. They are made inside the graph, whose size then does not grow with the shards."""
        kinds = [list(shards) for _, shards in itertools.groupby(self.shards, lambda shard: shard.has_labels)]
        parts = (tf.data.Dataset.from_tensor_slices([s.path for s in one]).map(one[0].read_alike) for one in kinds)
        return functools.reduce(tf.data.Dataset.concatenate, parts)


def damaged(path: str, error: tf.errors.OpError) -> Exception:
    """Explains a failure to read one shard."""
    if isinstance(error, tf.errors.DataLossError):
        return DamagedError(path)
    if isinstance(error, tf.errors.InvalidArgumentError):
        return UserError(f"{path} has a record that cannot be used: {first_line(error)}")
    return error


def one_by_one(make: Callable[[], tf.data.Dataset]) -> Iterator[bytes]:
    """The records of a dataset, read on this machine. No device scope is held while the caller has one."""
    with runtime.on_this_cpu():
        batches = until_the_end(make().batch(16))
    while True:
        with runtime.on_this_cpu():
            batch = next(batches, None)
        if batch is None:
            return
        yield from batch.numpy()


def _first_record(path: str) -> tuple[bytes, str]:
    """With the file's compression."""
    for compression in ("", "GZIP", "ZLIB"):
        try:
            return next(iter(tf.data.TFRecordDataset(path, compression))).numpy(), compression
        except (tf.errors.DataLossError, StopIteration):
            continue
        except tf.errors.OpError as error:
            raise damaged(path, error) from None
    raise DamagedError(path)


def detect_keys(path: str, image_key: str = "", label_key: str = "") -> Keys:
    """Tells the keys that are not given from a file's first record."""
    record, compression = _first_record(path)
    try:
        found = tf.train.Example.FromString(record).features.feature
    except Exception:  # protobuf's error types differ between its builds.
        raise UserError(f"{path} does not hold tf.train.Example records.") from None

    def first(kind: str, *keys: str) -> str | None:
        return next((key for key in keys if key in found and len(getattr(found[key], kind).value) == 1), None)

    images = [image_key] if image_key else ["image/encoded", "image", "image_raw"]
    if (image := first("bytes_list", *images)) is None:
        raise UserError(
            f"{path} has no image under {' or '.join(images)}. Its keys are {some(sorted(found), 12)}. "
            "Name the image's as --image_key, and the label's as --label_key."
        )
    label = first("int64_list", *([label_key] if label_key else ["image/class/label", "class", "label", "target"]))
    return Keys(
        image,
        label,
        first_label=1 if label == "image/class/label" else 0,
        class_name=first("bytes_list", "image/class/synset", "image/class/text", "label"),
        file_name=first("bytes_list", "image/filename", "id", "file_name", "image_name"),
        compression=compression,
        found=tuple(sorted(found)),
    )
