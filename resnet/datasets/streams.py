"""The Dataset of an `input_fn` as a split. Its images stay as they come, and nothing is written."""

import collections
import dataclasses
from collections.abc import Callable, Iterator, Mapping
from typing import Any, ClassVar

import numpy as np
import tensorflow as tf

from resnet.common.base import console
from resnet.common.base.errors import UserError
from resnet.common.devices.faults import first_line
from resnet.common.estimator.specs import elements_of
from resnet.datasets.convert import copies
from resnet.datasets.data_set import SETTINGS_FOR_FILES, DataSet
from resnet.datasets.labels import names, values
from resnet.datasets.tfrecords.keys import Keys
from resnet.datasets.tfrecords.records import Example, Shard, Split, on_the_host
from resnet.settings.draft import Draft

InputFn = Callable[[dict[str, Any]], tf.data.Dataset]
_IMAGE = "image"
_LABEL = "label"
_WANTED = "an unbatched tf.data.Dataset of (image, label)"
_MOST_CLASSES = 1_000_000
_UNSEEN_LABEL = 2**30  # Beyond the classes, so the pipeline fails on it.
_HASH_BUCKETS = 2**62
_SCAN_BATCH_SIZE = 256


@dataclasses.dataclass(frozen=True, kw_only=True)
class _StreamShard(Shard):
    dataset: tf.data.Dataset

    def read_alike(self, path: str | tf.Tensor) -> tf.data.Dataset:
        return self.dataset


@dataclasses.dataclass(frozen=True)
class _StreamSplit(Split):
    """Its records are dicts of an image, encoded or as an array, and a label's number."""

    is_stream: ClassVar[bool] = True

    def parse(self, record: Any) -> tuple[tf.Tensor, tf.Tensor]:
        return record[_IMAGE], record[_LABEL]

    def _fetch(self, make_records: Callable[[], tf.data.Dataset]) -> Iterator[Any]:
        return on_the_host(make_records)  # One at a time, since arrays of different sizes make no batch.

    def _example(self, record: Any) -> Example:
        return Example(record[_IMAGE].numpy(), self.classes_of(int(record[_LABEL].numpy())))


def _check_image(image: tf.TensorSpec) -> None:
    is_encoded = image.dtype == tf.string and image.shape.rank == 0
    is_array = image.dtype == tf.uint8 and image.shape.rank in (2, 3, None)
    has_odd_channels = image.shape.rank == 3 and image.shape[2] not in (1, 2, 3, 4, None)
    if not (is_encoded or is_array) or has_odd_channels:
        raise UserError(
            f"input_fn must return {_WANTED}. An image is encoded bytes, or uint8 [height, width, channels], but these "
            f"are {image.dtype.name} {image.shape}. The trainer resizes, normalises and batches them itself."
        )


def _with_numbers_as_rows(dataset: tf.data.Dataset) -> tf.data.Dataset:
    _, label = dataset.element_spec
    if label.dtype == tf.string or label.shape.rank not in (0, 1):
        raise UserError(f"With regression, a label is a number or a row of them, not {label.dtype.name} {label.shape}.")
    return dataset.map(lambda image, label: (image, tf.reshape(tf.cast(label, tf.float64), [-1])))


def _check_label(label: tf.TensorSpec, has_label_rows: bool) -> None:
    is_one_class = label.shape.rank == 0 and (label.dtype.is_integer or label.dtype == tf.string)
    is_row_of_tags = label.shape.rank == 1 and label.dtype != tf.string
    if not (is_one_class or (has_label_rows and is_row_of_tags)):
        raise UserError(
            "A label of input_fn must be one whole number or one name; or with multi_label, a row with 0 or 1 for each "
            f"tag. These are {label.dtype.name} {label.shape}."
        )


def _one_pass(input_fn: InputFn, split: str, draft: Draft) -> tf.data.Dataset:
    """Returns the input_fn's Dataset, cut to the length that the user gave. Raises UserError if it is of no use."""
    if not callable(input_fn):
        raise UserError(
            f"input_fn must be a function of params that returns {_WANTED}, as in `lambda params: dataset`."
        )
    dataset = input_fn(draft.as_dict())
    if not isinstance(dataset, tf.data.Dataset):
        raise UserError(f"input_fn must return {_WANTED}, not {type(dataset).__name__}.")
    spec = dataset.element_spec
    if not (isinstance(spec, tuple) and len(spec) == 2 and all(isinstance(part, tf.TensorSpec) for part in spec)):
        raise UserError(f"input_fn must return {_WANTED}, but its elements are {spec}.")
    image_spec, label_spec = spec
    _check_image(image_spec)
    if draft.task.has_classes:
        _check_label(label_spec, draft.task.has_label_rows)
    else:
        dataset = tf.autograph.experimental.do_not_convert(_with_numbers_as_rows)(dataset)
    length_setting = "num_train_images" if split == "train" else "num_eval_images"
    if length_setting in draft.given:
        return dataset.take(draft.given[length_setting])
    if dataset.cardinality() == tf.data.INFINITE_CARDINALITY:
        raise UserError(
            f"input_fn's Dataset never ends. Drop its repeat(), or give the length of one pass as {length_setting}."
        )
    return dataset


def _label_key(label: tf.Tensor, has_classes: bool) -> tf.Tensor:
    """Returns one string that a graph can look up: a class's name or number, those of a row's tags, or its numbers."""
    if not has_classes:
        return tf.strings.reduce_join(tf.strings.as_string(label, precision=16, scientific=True), separator=" ")
    if label.dtype == tf.string:
        return label
    is_row = label.shape.rank == 1
    numbers = tf.where(tf.cast(label, tf.float32) > 0)[:, 0] if is_row else label[None]
    return tf.strings.reduce_join(tf.strings.as_string(numbers), separator=" ")


@dataclasses.dataclass(frozen=True)
class _Scan:
    """`label_counts` is by `_label_key`. `row_length` is that of the rows of tags, or 0."""

    label_counts: collections.Counter[str]
    image_bytes: int
    has_names: bool
    row_length: int
    digests: np.ndarray


def _scan(dataset: tf.data.Dataset, has_classes: bool) -> _Scan:
    def measure(image: tf.Tensor, label: tf.Tensor) -> dict[str, tf.Tensor]:
        row = tf.cast(label, tf.float32) if label.shape.rank else tf.zeros([0])
        return {
            "key": _label_key(label, has_classes),
            "digest": tf.bitcast(tf.fingerprint(tf.reshape(image, [1, -1]))[0], tf.int64),
            "image_bytes": tf.strings.length(image) if image.dtype == tf.string else tf.size(image),
            "row_length": tf.size(row),
            "is_binary": tf.reduce_all(tf.equal(row, 0.0) | tf.equal(row, 1.0)),
        }

    label_counts = collections.Counter[str]()
    digests = []
    image_bytes = 0
    row_lengths: set[int] = set()
    with console.Progress("Counting input_fn's examples", None, "images") as progress:
        try:
            for batch in elements_of(dataset.map(measure).batch(_SCAN_BATCH_SIZE)):
                label_counts.update(key.decode(errors="backslashreplace") for key in batch["key"].numpy())
                image_bytes += int(np.sum(batch["image_bytes"], dtype=np.int64))
                row_lengths.update(batch["row_length"].numpy().tolist())
                digests.append(batch["digest"].numpy().view(np.uint64))
                if len(row_lengths) > 1 or (has_classes and not np.all(batch["is_binary"])):
                    raise UserError("Each label of input_fn must be a row of one length; for tags, of 0 and 1.")
                progress.advance(len(batch["key"]))
        except tf.errors.OpError as error:
            raise UserError(f"input_fn's Dataset failed: {first_line(error)}") from error
    if not label_counts:
        raise UserError("input_fn's Dataset is empty.")
    _, label_spec = dataset.element_spec
    has_names = label_spec.dtype == tf.string
    return _Scan(label_counts, image_bytes, has_names, row_lengths.pop(), np.concatenate(digests))


def _with_channel_axis(image: tf.Tensor) -> tf.Tensor:
    """Returns an array as [height, width, channels], and encoded bytes as they are."""
    if image.dtype == tf.string:
        return image
    if image.shape.rank == 2:
        return image[..., None]
    return tf.ensure_shape(image, [None, None, None])


def _as_records(
    dataset: tf.data.Dataset, numbers: Mapping[str, int], workers: int, has_classes: bool
) -> tf.data.Dataset:
    """Returns the records of a _StreamSplit. `numbers` has the number for each `_label_key`."""
    key_hashes = tf.strings.to_hash_bucket_fast(list(numbers), _HASH_BUCKETS).numpy()
    order = key_hashes.argsort()
    # The last entry is above every hash, so that a search never runs past the end.
    sorted_hashes = np.append(key_hashes[order], _HASH_BUCKETS)
    sorted_numbers = np.append(np.array(list(numbers.values()), np.int64)[order], _UNSEEN_LABEL)

    def record(image: tf.Tensor, label: tf.Tensor) -> dict[str, tf.Tensor]:
        key_hash = tf.strings.to_hash_bucket_fast(_label_key(label, has_classes), _HASH_BUCKETS)
        index = tf.searchsorted(sorted_hashes, key_hash[None])[0]
        was_seen = tf.equal(tf.gather(sorted_hashes, index), key_hash)
        number = tf.where(was_seen, tf.gather(sorted_numbers, index), _UNSEEN_LABEL)
        return {_IMAGE: _with_channel_axis(image), _LABEL: number}

    return dataset.map(record, workers, deterministic=True)


def _split(name: str, records: tf.data.Dataset, scan: _Scan, numbers: Mapping[str, int]) -> Split:
    count = scan.label_counts.total()
    shard = _StreamShard(path="", size=scan.image_bytes, records=count, dataset=records)
    labels_digest = copies.digest(ascii(sorted(scan.label_counts.items())).encode())
    identity = f"stream:{labels_digest:016x}"
    labels = [numbers[key] for key in scan.label_counts]
    return _StreamSplit(name, [shard], Keys(_IMAGE, _LABEL), count, identity=identity, labels=labels)


def _warn_of_leaks(datasets: Mapping[str, tf.data.Dataset], scans: Mapping[str, _Scan], has_classes: bool) -> None:
    """Two parts of one shuffled Dataset may not overlap in one pass, and yet trade images from pass to pass."""
    for name in scans.keys() - {"train"} if "train" in scans else ():
        digests = scans[name].digests
        shared = int(np.isin(digests, scans["train"].digests).sum())
        shared = shared or int(np.isin(_scan(datasets[name], has_classes).digests, scans["train"].digests).sum())
        if shared:
            console.warning(
                f"{shared:,} of the {len(digests):,} {name} images are training images too, so the {name} score will "
                "be too high. If both Datasets are taken from one shuffle(), give it reshuffle_each_iteration=False."
            )


def _with_numbers(data: DataSet, numbers: Mapping[str, int], scan: _Scan) -> DataSet:
    """Returns the data with what each label stands for, and with their statistics in `scan`."""
    value_rows = [tuple(map(float, key.split())) for key in numbers]
    if not np.isfinite(value_rows).all():
        raise UserError("input_fn gives a label that is NaN or infinite. Filter those examples out.")
    mean, stddev = values.statistics(value_rows, [numbers[key] for key in scan.label_counts.elements()])
    return dataclasses.replace(data, value_rows=value_rows, mean=mean, stddev=stddev)


@tf.autograph.experimental.do_not_convert
def _data_set(datasets: Mapping[str, tf.data.Dataset], workers: int, has_classes: bool) -> DataSet:
    scans = {name: _scan(dataset, has_classes) for name, dataset in datasets.items()}
    _warn_of_leaks(datasets, scans, has_classes)
    label_forms = {(scan.has_names, scan.row_length) for scan in scans.values()}
    if len(label_forms) > 1:
        raise UserError("The input_fns give labels of different kinds or lengths.")
    [(has_names, row_length)] = label_forms
    keys = names.natural_order(key for scan in scans.values() for key in scan.label_counts)
    if has_names or row_length:
        numbers = {key: index for index, key in enumerate(keys)}
    else:
        numbers = {key: int(key) for key in keys}
    for key, number in numbers.items():
        if has_classes and not 0 <= number < _MOST_CLASSES:
            raise UserError(f"input_fn gives the label {key}. Classes count from 0, up to {_MOST_CLASSES:,}.")
    splits = {
        name: _split(name, _as_records(datasets[name], numbers, workers, has_classes), scan, numbers)
        for name, scan in scans.items()
    }
    data = DataSet(
        location="input_fn",
        splits=splits,
        class_names=tuple(keys) if has_names else (),
        num_classes=row_length or max(numbers.values()) + 1,
        unused_settings=SETTINGS_FOR_FILES,
        tag_sets=[tuple(map(int, key.split())) for key in keys] if row_length and has_classes else [],
        stream_digests={name: scan.digests for name, scan in scans.items()},
    )
    return data if has_classes else _with_numbers(data, numbers, next(iter(scans.values())))


def discover(input_fns: Mapping[str, InputFn], draft: Draft) -> DataSet:
    """`input_fns` is by split. Each Dataset is read once, for its length and its classes."""
    datasets = {name: _one_pass(input_fn, name, draft) for name, input_fn in input_fns.items()}
    return _data_set(datasets, draft.num_parallel_calls, draft.task.has_classes)
