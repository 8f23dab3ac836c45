"""The rate of each stage of a TPU host's input that more cores would not speed up, at 224 px for 8 replicas."""

import contextlib
import dataclasses
import statistics
import time
from collections.abc import Callable, Iterator
from typing import Any
from unittest import mock

import tensorflow as tf

from resnet.common.base.machine import MemoryBudget
from resnet.common.estimator.specs import InputContext, untuned
from resnet.datasets import discovery
from resnet.imagenet_input import ImageNetInput
from resnet.pipeline import data_order, preprocessing
from resnet.settings.draft import Facts
from resnet.settings.params import Given, Params
from resnet.settings.resolution import make_draft

_CONTEXT = InputContext(batch_size=128, replicas=8, static_shapes=True)
_BATCHES, _RECORDS_IN_AN_EPOCH = 200, 10_000


def _rate(take: Callable[[], object], images: int, rounds: int) -> float:
    rates = []
    for _ in range(rounds + 1):  # The first fills the cache.
        started = time.perf_counter()
        for _ in range(_BATCHES):
            take()
        rates.append(_BATCHES * images / (time.perf_counter() - started))
    return statistics.median(rates[1:])


def _without_decoding(records: str, side: int, reads: bool = True) -> tf.data.Dataset:
    """The real pipeline, with constants for parsing and cropping, which are parallel; and for the records too."""
    data = discovery.discover(make_draft(Given({"data_dir": records}), Facts()))
    split = data.split("train")
    times = -(-_RECORDS_IN_AN_EPOCH // split.count)  # A sample's epochs would time little but their own starts.
    shards, classes = [*split.shards] * times, range(data.num_classes)
    split = dataclasses.replace(split, shards=shards, count=split.count * times, classes=classes)
    same = tf.data.Dataset.from_tensors((tf.constant(0, tf.int64), b"")).repeat()
    with (
        mock.patch.object(type(split), "parse", lambda *_: (b"", tf.constant(split.keys.first_label, tf.int64))),
        mock.patch.object(preprocessing, "for_training", lambda *_: tf.ones([side, side, 3], tf.uint8)),
        mock.patch.object(data_order, "training_stream", data_order.training_stream if reads else lambda *_: same),
    ):
        params = Params(image_size=side, transpose_input=False, num_parallel_calls=64)
        return ImageNetInput(split, params, MemoryBudget(2**32)).training(_CONTEXT)


def _stages(records: str) -> Iterator[tuple[str, Iterator[Any], int]]:
    size = _CONTEXT.batch_size
    yield "interleaving and shuffling the records", iter(_without_decoding(records, 1)), size
    yield "gathering 224 px crops into batches", iter(_without_decoding(records, 224, reads=False)), size
    import jax

    from resnet.common.engines.jax_engine import engine, replicas

    with contextlib.suppress(RuntimeError):  # JAX has started already.
        jax.config.update("jax_num_cpu_devices", _CONTEXT.replicas)
    batches = untuned(tf.data.Dataset.from_tensors(next(iter(_without_decoding(records, 224)))).repeat())
    feed = engine.feed(batches, replicas.Replicas(jax.devices("cpu")))
    yield "the JAX engine's feed, to CPU devices", feed, size * len(jax.devices("cpu"))


def measure(records: str, rounds: int) -> str:
    rates = {name: _rate(batches.__next__, images, rounds) for name, batches, images in _stages(records)}
    return "\n".join(f"{name:<56}{rate:>10,.0f} images/s" for name, rate in rates.items())
