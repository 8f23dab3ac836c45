"""Writes Fashion-MNIST as TFRecords: `fashion_mnist.py --output_dir=FOLDER`.

The data set is Zalando Research's (Xiao, Rasul and Vollgraf, 2017). Its 10,000 test images are the test split, and the
last 2,000 of its training images are the validation split.
"""

import dataclasses
import gzip
import io
import math
import os
import struct
import sys
import zlib
from collections.abc import Sequence

if not __package__:  # Run as a script.
    sys.path[0] = os.path.dirname(os.path.dirname(os.path.dirname(os.path.realpath(__file__))))

import numpy as np
from PIL import Image

from resnet.common.base import console, runtime
from resnet.common.base.errors import UserError, run_command
from resnet.common.config import command_line
from resnet.common.config.schema import Group, Schema, setting
from resnet.common.storage import files

CLASSES = ("T-shirt/top", "Trouser", "Pullover", "Dress", "Coat", "Sandal", "Shirt", "Sneaker", "Bag", "Ankle boot")
_RECORDS_PER_SHARD = 4000
_VALIDATION_FRACTION = 1 / 30


@dataclasses.dataclass(frozen=True)
class FashionMnistFlags(Group):
    input_dir: str = setting(
        "/usr/share/datasets/fashion-mnist", "The four *-ubyte.gz files. The default is Debian's place."
    )
    output_dir: str = setting("", "Where the records go.")


def _read_idx(path: str) -> np.ndarray:
    """Returns the bytes of a gzipped IDX file as an array. Raises UserError if it is missing or damaged."""
    try:
        data = gzip.decompress(files.read_bytes(path))
        rank = data[3]
        shape = struct.unpack_from(f">{rank}I", data, offset=4)
        return np.frombuffer(data, np.uint8, offset=4 + 4 * rank).reshape(shape)
    except (OSError, EOFError, IndexError, ValueError, struct.error, zlib.error) as error:
        raise UserError(f"Cannot read {path}: {error}. Debian's dataset-fashion-mnist has the files.") from None


def _read_images_and_labels(folder: str, prefix: str) -> tuple[np.ndarray, np.ndarray]:
    images = _read_idx(files.join(folder, f"{prefix}-images-idx3-ubyte.gz"))
    labels = _read_idx(files.join(folder, f"{prefix}-labels-idx1-ubyte.gz"))
    return images, labels


def _serialized_example(image: np.ndarray, label: int) -> bytes:
    png = io.BytesIO()
    Image.fromarray(image).save(png, "PNG")  # JPEG's artefacts would matter at 28 px.
    example = runtime.tensorflow().train.Example()
    features = example.features.feature
    features["image"].bytes_list.value.append(png.getvalue())
    features["label"].int64_list.value.append(label)
    features["image/class/text"].bytes_list.value.append(CLASSES[label].encode())
    return example.SerializeToString()


def _write_split(folder: str, split: str, images: np.ndarray, labels: np.ndarray) -> None:
    tf = runtime.tensorflow()
    num_shards = math.ceil(len(labels) / _RECORDS_PER_SHARD)
    rows_by_shard = np.array_split(np.arange(len(labels)), num_shards)
    for shard, rows in enumerate(rows_by_shard):
        with tf.io.TFRecordWriter(files.join(folder, f"{split}-{shard:05}-of-{num_shards:05}")) as writer:
            for row in rows:
                writer.write(_serialized_example(images[row], int(labels[row])))


def run(arguments: Sequence[str]) -> None:
    flags = command_line.read_params(arguments, __doc__, Schema(FashionMnistFlags))
    if not flags.output_dir:
        raise UserError("--output_dir is required. See --help.")
    images, labels = _read_images_and_labels(flags.input_dir, "train")
    test_images, test_labels = _read_images_and_labels(flags.input_dir, "t10k")
    files.require_writable(flags.output_dir, "output_dir")
    num_validation = max(round(len(labels) * _VALIDATION_FRACTION), 1)
    _write_split(flags.output_dir, "train", images[:-num_validation], labels[:-num_validation])
    _write_split(flags.output_dir, "validation", images[-num_validation:], labels[-num_validation:])
    _write_split(flags.output_dir, "test", test_images, test_labels)
    console.info(f"Wrote {len(labels) + len(test_labels):,} images to {flags.output_dir}.")


if __name__ == "__main__":
    run_command(lambda: run(sys.argv[1:]))
