"""Under which keys a file's tf.train.Examples hold the image, the label and the names."""

import dataclasses
from collections.abc import Sequence
from typing import Any

import tensorflow as tf

from resnet.common.base.errors import UserError, short_list
from resnet.common.devices.faults import first_line
from resnet.datasets.tfrecords.manifest import DamagedError

NO_LABEL = -(2**40)
_TPU_IMAGE = "image/encoded"
_TPU_LABEL = "image/class/label"
# Each in the order of preference.
_IMAGE_KEYS = (_TPU_IMAGE, "image", "image_raw")
_LABEL_KEYS = (_TPU_LABEL, "class", "label", "target")
_CLASS_NAME_KEYS = ("image/class/synset", "image/class/text", "label")
_FILE_NAME_KEYS = ("image/filename", "id", "file_name", "image_name")


@dataclasses.dataclass(frozen=True)
class Keys:
    """The keys of an example. `first_label` is the label of class 0."""

    image: str
    label: str | None
    first_label: int = 0
    class_name: str | None = None
    file_name: str | None = None
    compression: str = ""
    all_keys: tuple[str, ...] = ()  # Those of the first record, for messages.

    def features(self, with_names: bool = False) -> dict[str, Any]:
        """Returns what TensorFlow's parsers take. A record without a label gets NO_LABEL."""
        features = {self.image: tf.io.FixedLenFeature([], tf.string)}
        if self.label:
            features[self.label] = tf.io.FixedLenFeature([], tf.int64, NO_LABEL)
        if with_names:
            for key in (self.class_name, self.file_name):
                if key:
                    features[key] = tf.io.FixedLenFeature([], tf.string, "")
        return features

    @property
    def are_tensorflow_tpus(self) -> bool:
        return self.image == _TPU_IMAGE


OUR_KEYS = Keys(_TPU_IMAGE, _TPU_LABEL, first_label=1, class_name="image/class/text", file_name="image/filename")


def explained(path: str, error: tf.errors.OpError) -> Exception:
    """Returns the exception to raise for a failure to read one shard: a UserError if the shard is at fault."""
    if isinstance(error, tf.errors.DataLossError):
        return DamagedError(path)
    if isinstance(error, tf.errors.InvalidArgumentError):
        return UserError(f"{path} has a record that cannot be used: {first_line(error)}")
    return error


def _first_record(path: str) -> tuple[bytes, str]:
    """Returns the file's first record, and its compression."""
    for compression in ("", "GZIP", "ZLIB"):
        try:
            record = next(iter(tf.data.TFRecordDataset(path, compression)))
        except (tf.errors.DataLossError, StopIteration):
            continue
        except tf.errors.OpError as error:
            raise explained(path, error) from None
        return record.numpy(), compression
    raise DamagedError(path)


def detect_keys(path: str, image_key: str = "", label_key: str = "") -> Keys:
    """Tells the keys that are not given from a file's first record. Raises UserError if it has no image."""
    record, compression = _first_record(path)
    try:
        features = tf.train.Example.FromString(record).features.feature
    except Exception:  # protobuf's error types differ between its builds.
        raise UserError(f"{path} does not hold tf.train.Example records.") from None

    def first_with_one_value(candidates: Sequence[str], value_type: str) -> str | None:
        for key in candidates:
            if key in features and len(getattr(features[key], value_type).value) == 1:
                return key
        return None

    image_keys = [image_key] if image_key else _IMAGE_KEYS
    image = first_with_one_value(image_keys, "bytes_list")
    if image is None:
        raise UserError(
            f"{path} has no image under {' or '.join(image_keys)}. Its keys are {short_list(sorted(features), 12)}. "
            "Name the image's as --image_key, and the label's as --label_key."
        )
    label = first_with_one_value([label_key] if label_key else _LABEL_KEYS, "int64_list")
    return Keys(
        image=image,
        label=label,
        first_label=1 if label == _TPU_LABEL else 0,
        class_name=first_with_one_value(_CLASS_NAME_KEYS, "bytes_list"),
        file_name=first_with_one_value(_FILE_NAME_KEYS, "bytes_list"),
        compression=compression,
        all_keys=tuple(sorted(features)),
    )
