"""Writes Fashion-MNIST as TFRecords: `fashion_mnist.py --output_dir=FOLDER`.

The data set is Zalando Research's (Xiao, Rasul and Vollgraf, 2017). Its 10,000 test images are the test split, and the
last 2,000 of its training images are the validation split.
"""

import dataclasses
import gzip
import io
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
_VALIDATION_SHARE = 1 / 30


@dataclasses.dataclass(frozen=True)
class Flags(Group):
    input_dir: str = setting(
        "/usr/share/datasets/fashion-mnist", "The four *-ubyte.gz files. The default is Debian's place."
    )
    output_dir: str = setting("", "Where the records go.")


def read_idx(path: str) -> np.ndarray:
    try:
        data = gzip.decompress(files.read_bytes(path))
        shape = struct.unpack_from(f">{data[3]}I", data, 4)
        return np.frombuffer(data, np.uint8, offset=4 + 4 * len(shape)).reshape(shape)
    except (OSError, EOFError, IndexError, ValueError, struct.error, zlib.error) as error:
        raise UserError(f"Cannot read {path}: {error}. Debian's dataset-fashion-mnist has the files.") from None


def _write(folder: str, split: str, images: np.ndarray, labels: np.ndarray) -> None:
    tf = runtime.tensorflow()
    shards = np.array_split(np.arange(len(labels)), -(-len(labels) // _RECORDS_PER_SHARD))
    for number, rows in enumerate(shards):
        with tf.io.TFRecordWriter(files.join(folder, f"{split}-{number:05}-of-{len(shards):05}")) as writer:
            for row in rows:
                png, example = io.BytesIO(), tf.train.Example()
                Image.fromarray(images[row]).save(png, "PNG")  # JPEG's artefacts would matter at 28 px.
                features = example.features.feature
                features["image"].bytes_list.value.append(png.getvalue())
                features["label"].int64_list.value.append(int(labels[row]))
                features["image/class/text"].bytes_list.value.append(CLASSES[labels[row]].encode())
                writer.write(example.SerializeToString())


def run(arguments: Sequence[str]) -> None:
    flags = command_line.read_params(arguments, __doc__, Schema(Flags))
    if not flags.output_dir:
        raise UserError("--output_dir is required. See --help.")
    (images, labels), test = (
        [read_idx(files.join(flags.input_dir, f"{name}-{kind}-ubyte.gz")) for kind in ("images-idx3", "labels-idx1")]
        for name in ("train", "t10k")
    )
    files.require_writable(flags.output_dir, "output_dir")
    held = max(round(len(labels) * _VALIDATION_SHARE), 1)
    _write(flags.output_dir, "train", images[:-held], labels[:-held])
    _write(flags.output_dir, "validation", images[-held:], labels[-held:])
    _write(flags.output_dir, "test", *test)
    console.info(f"Wrote {len(labels) + len(test[1]):,} images to {flags.output_dir}.")


if __name__ == "__main__":
    run_command(lambda: run(sys.argv[1:]))
