"""The rate of each stage of a TPU host's input that more cores would not speed up, at 224 px for 8 replicas."""

import contextlib
import dataclasses
import math
import statistics
import time
from collections.abc import Iterator
from typing import Any
from unittest import mock

import tensorflow as tf

from resnet.common.base.machine import MemoryBudget
from resnet.common.estimator.specs import InputContext, without_autotuning
from resnet.datasets import discovery
from resnet.imagenet_input import ImageNetInput
from resnet.pipeline import data_order, preprocessing
from resnet.settings.draft import Facts
from resnet.settings.params import Given, Params
from resnet.settings.resolution import make_draft

_CONTEXT = InputContext(batch_size=128, replicas=8, static_shapes=True)
_BATCHES = 200
_RECORDS_IN_AN_EPOCH = 10_000
_IMAGE_SIZE = 224


def _images_per_second(batches: Iterator[Any], batch_size: int, rounds: int) -> float:
    """Returns the median over the rounds, after one more that fills the cache."""
    rates = []
    for _ in range(rounds + 1):
        started = time.perf_counter()
        for _ in range(_BATCHES):
            next(batches)
        rates.append(_BATCHES * batch_size / (time.perf_counter() - started))
    return statistics.median(rates[1:])


def _pipeline_without_decoding(records: str, image_size: int, read_records: bool = True) -> tf.data.Dataset:
    """Returns the real pipeline, with constants in place of parsing and cropping, which are parallel.

    Without `read_records`, the records are constants too.
    """
    draft = make_draft(Given({"data_dir": records}), Facts())
    data = discovery.discover(draft)
    split = data.split("train")
    repeats = math.ceil(_RECORDS_IN_AN_EPOCH / split.count)  # A sample's epochs would time little but their own starts.
    split = dataclasses.replace(
        split, shards=list(split.shards) * repeats, count=split.count * repeats, classes=range(data.num_classes)
    )

    def constant_parse(*_: Any) -> tuple[bytes, tf.Tensor]:
        return b"", tf.constant(split.keys.first_label, tf.int64)

    def constant_crop(*_: Any) -> tf.Tensor:
        return tf.ones([image_size, image_size, 3], tf.uint8)

    def constant_stream(*_: Any) -> tf.data.Dataset:
        return tf.data.Dataset.from_tensors((tf.constant(0, tf.int64), b"")).repeat()

    stream = data_order.training_stream if read_records else constant_stream
    with (
        mock.patch.object(type(split), "parse", constant_parse),
        mock.patch.object(preprocessing, "for_training", constant_crop),
        mock.patch.object(data_order, "training_stream", stream),
    ):
        params = Params(image_size=image_size, transpose_input=False, num_parallel_calls=64)
        return ImageNetInput(split, params, MemoryBudget(2**32)).training(_CONTEXT)


def _jax_feed_rate(records: str, rounds: int) -> float:
    import jax

    from resnet.common.engines.jax_engine import engine, replicas

    with contextlib.suppress(RuntimeError):  # JAX has started already.
        jax.config.update("jax_num_cpu_devices", _CONTEXT.replicas)
    devices = jax.devices("cpu")
    batch = next(iter(_pipeline_without_decoding(records, _IMAGE_SIZE)))
    batches = without_autotuning(tf.data.Dataset.from_tensors(batch).repeat())
    feed = engine.feed(batches, replicas.Replicas(devices))
    return _images_per_second(feed, _CONTEXT.batch_size * len(devices), rounds)


def _pipeline_rate(records: str, rounds: int, *, image_size: int, read_records: bool) -> float:
    batches = iter(_pipeline_without_decoding(records, image_size, read_records))
    return _images_per_second(batches, _CONTEXT.batch_size, rounds)


def measure(records: str, rounds: int) -> str:
    """Returns a line for each stage, with its rate."""
    reading_rate = _pipeline_rate(records, rounds, image_size=1, read_records=True)
    batching_rate = _pipeline_rate(records, rounds, image_size=_IMAGE_SIZE, read_records=False)
    rates = {
        "interleaving and shuffling the records": reading_rate,
        f"gathering {_IMAGE_SIZE} px crops into batches": batching_rate,
        "the JAX engine's feed, to CPU devices": _jax_feed_rate(records, rounds),
    }
    return "\n".join(f"{name:<56}{rate:>10,.0f} images/s" for name, rate in rates.items())
