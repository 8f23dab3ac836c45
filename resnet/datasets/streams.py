"""The Dataset of an `input_fn` as a split: each (image, label) becomes a record on its way, and nothing is written."""

import collections
import dataclasses
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import tensorflow as tf

from resnet.common.base import console
from resnet.common.base.errors import UserError
from resnet.common.devices.faults import first_line
from resnet.common.estimator.specs import until_the_end
from resnet.datasets import discovery
from resnet.datasets.convert import copies
from resnet.datasets.discovery import DataSet
from resnet.datasets.splits import splitting
from resnet.datasets.tfrecords.records import Keys, Shard, Split
from resnet.settings.draft import Draft

InputFn = Callable[[dict[str, Any]], tf.data.Dataset]
_KEYS, _BYTES = Keys("image", "label"), [bytes([value]) for value in range(256)]
_MOST_CLASSES, _WANTED = 1_000_000, "an unbatched tf.data.Dataset of (image, label)"


@dataclasses.dataclass(frozen=True)
class _Stream(Shard):
    make: Callable[[], tf.data.Dataset] | None = None

    def read_alike(self, path: str | tf.Tensor) -> tf.data.Dataset:
        assert self.make is not None
        return self.make()


def _varint(number: tf.Tensor) -> tf.Tensor:
    """Always five bytes, which protocol buffers allow."""
    digits = tf.cast(number, tf.int32) // [1, 2**7, 2**14, 2**21, 2**28] % 128
    return tf.strings.reduce_join(tf.gather(_BYTES, digits + ([128] * 4 + [0])))


def _field(number: int, content: tf.Tensor) -> tf.Tensor:
    return tf.strings.join([_BYTES[number << 3 | 2], _varint(tf.strings.length(content)), content])


def _record(encoded: tf.Tensor, label: tf.Tensor) -> tf.Tensor:
    """A tf.train.Example, for which TensorFlow has no op."""
    values = {b"\n\5image": _field(1, _field(1, encoded)), b"\n\5label": _field(3, _field(1, _varint(label)))}
    return _field(1, tf.strings.join([_field(1, key + _field(2, value)) for key, value in values.items()]))


def _encoded(image: tf.Tensor) -> tf.Tensor:
    if image.dtype == tf.string:
        return image
    return tf.io.encode_png(image[..., None] if image.shape.rank == 2 else image, compression=0)


def _as_text(label: tf.Tensor) -> tf.Tensor:
    """A class's name or number; or the numbers of the tags, from a row of zeros and ones."""
    if label.dtype == tf.string:
        return label
    numbers = tf.where(tf.cast(label, tf.float32) > 0)[:, 0] if label.shape.rank else label[None]
    return tf.strings.reduce_join(tf.strings.as_string(numbers), separator=" ")


def _checked(dataset: object, multi_label: bool) -> tf.data.Dataset:
    if not isinstance(dataset, tf.data.Dataset):
        raise UserError(f"input_fn must return {_WANTED}, not {type(dataset).__name__}.")
    spec = dataset.element_spec
    if not (isinstance(spec, tuple) and len(spec) == 2 and all(isinstance(one, tf.TensorSpec) for one in spec)):
        raise UserError(f"input_fn must return {_WANTED}, but its elements are {spec}.")
    image, label = spec
    if (image.dtype, image.shape.rank) not in ((tf.string, 0), (tf.uint8, 2), (tf.uint8, 3), (tf.uint8, None)):
        raise UserError(
            f"input_fn must return {_WANTED}. An image is encoded bytes, or uint8 [height, width, channels], but these "
            f"are {image.dtype.name} {image.shape}. The trainer resizes, normalises and batches them itself."
        )
    is_one = label.shape.rank == 0 and (label.dtype.is_integer or label.dtype == tf.string)
    if not (is_one or (multi_label and label.shape.rank == 1 and label.dtype != tf.string)):
        raise UserError(
            "A label of input_fn must be one whole number or one name; or with multi_label, a row with 0 or 1 for each "
            f"tag. These are {label.dtype.name} {label.shape}."
        )
    return dataset


@dataclasses.dataclass(frozen=True)
class _Scan:
    """`width` is the length of the rows of tags, or 0."""

    labels: collections.Counter[str]
    size: int
    width: int


def _scan(dataset: tf.data.Dataset) -> _Scan:
    def facts(image: tf.Tensor, label: tf.Tensor) -> tuple[tf.Tensor, ...]:
        row = tf.cast(label, tf.float32) if label.shape.rank else tf.zeros([0])
        size = tf.strings.length(image) if image.dtype == tf.string else tf.size(image)
        return _as_text(label), size, tf.size(row), tf.reduce_all(tf.equal(row, 0.0) | tf.equal(row, 1.0))

    labels, size, widths = collections.Counter[str](), 0, set[int]()
    with console.Progress("Counting input_fn's examples", None, "images") as progress:
        try:
            for texts, sizes, lengths, are_flags in until_the_end(dataset.map(facts).batch(256)):
                labels.update(text.decode(errors="backslashreplace") for text in texts.numpy())
                size, widths = size + int(np.sum(sizes, dtype=np.int64)), widths | set(lengths.numpy().tolist())
                if len(widths) > 1 or not np.all(are_flags):
                    raise UserError("Each label of input_fn must be a row of one length, with 0 or 1 for each tag.")
                progress.advance(len(texts))
        except tf.errors.OpError as error:
            raise UserError(f"input_fn's Dataset failed: {first_line(error)}") from error
    if not labels:
        raise UserError("input_fn's Dataset is empty.")
    return _Scan(labels, size, widths.pop())


def _as_records(dataset: tf.data.Dataset, numbers: Mapping[str, int], workers: int) -> tf.data.Dataset:
    """A label that the count did not see gets a number beyond the classes, on which the pipeline fails."""
    hashes = tf.strings.to_hash_bucket_fast(list(numbers), 2**62).numpy()
    known, values = np.append(np.sort(hashes), 2**62), np.append(np.array([*numbers.values()])[hashes.argsort()], 2**30)

    def record(image: tf.Tensor, label: tf.Tensor) -> tf.Tensor:
        own = tf.strings.to_hash_bucket_fast(_as_text(label), 2**62)
        place = tf.searchsorted(known, own[None])[0]
        return _record(
            _encoded(image), tf.where(tf.equal(tf.gather(known, place), own), tf.gather(values, place), 2**30)
        )

    return dataset.map(record, workers, deterministic=True)


def _one_pass(input_fn: InputFn, split: str, draft: Draft) -> tf.data.Dataset:
    params, name = draft, "num_train_images" if split == "train" else "num_eval_images"
    if not callable(input_fn):
        raise UserError(
            f"input_fn must be a function of params that returns {_WANTED}, as in `lambda params: dataset`."
        )
    dataset = _checked(input_fn(params.as_dict()), params.task.has_label_rows)
    if name in draft.given:
        return dataset.take(draft.given[name])
    if dataset.cardinality() == tf.data.INFINITE_CARDINALITY:
        raise UserError(f"input_fn's Dataset never ends. Drop its repeat(), or give the length of one pass as {name}.")
    return dataset


@tf.autograph.experimental.do_not_convert
def _data_set(datasets: Mapping[str, tf.data.Dataset], workers: int) -> DataSet:
    scans = {name: _scan(dataset) for name, dataset in datasets.items()}
    kinds = {(one.element_spec[1].dtype == tf.string, scans[name].width) for name, one in datasets.items()}
    if len(kinds) > 1:
        raise UserError("The input_fns give labels of different kinds or lengths.")
    [(is_named, width)] = kinds
    seen = splitting.natural_order(label for scan in scans.values() for label in scan.labels)
    numbers = {label: index if is_named or width else int(label) for index, label in enumerate(seen)}
    if odd := [label for label, number in numbers.items() if not 0 <= number < _MOST_CLASSES]:
        raise UserError(f"input_fn gives the label {odd[0]}. Classes count from 0, up to {_MOST_CLASSES:,}.")
    splits = {}
    for name, scan in scans.items():
        records, count = _as_records(datasets[name], numbers, workers), scan.labels.total()
        shard = _Stream("", scan.size, count, make=lambda records=records: records)  # type: ignore[misc]
        identity = f"stream:{copies.digest(ascii(sorted(scan.labels.items())).encode()):016x}"
        splits[name] = Split(name, [shard], _KEYS, count, identity=identity, is_stream=True)
    tag_sets = [tuple(map(int, label.split())) for label in seen] if width else []
    names, count = tuple(seen) * is_named, width or max(numbers.values()) + 1
    return DataSet("input_fn", splits, names, count, discovery.FOR_FILES, tag_sets=tag_sets)


def discover(input_fns: Mapping[str, InputFn], draft: Draft) -> DataSet:
    """`input_fns` is by split. Each Dataset is read once, for its length and its classes."""
    if draft.num_folds:
        raise UserError("num_folds needs a folder of images as data_dir, and cannot go with an input_fn.")
    datasets = {name: _one_pass(input_fn, name, draft) for name, input_fn in input_fns.items()}
    return _data_set(datasets, draft.num_parallel_calls)
