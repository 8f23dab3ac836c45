"""Which example comes when, and on which host: a function of the seed and the position, and of nothing else."""

from collections.abc import Callable

import tensorflow as tf

from resnet.common.estimator.specs import InputContext
from resnet.datasets.tfrecords.records import Split

# These decide the order, so a change to one changes the batches of every resumed run.
_SHARDS_AT_ONCE = 16
_SHUFFLE_BYTES, _MOST_SHUFFLED = 128 * 2**20, 10_000
MOST_BYTES_READ_BY_EVERY_HOST = 2**30

Reader = Callable[[Split], tf.data.Dataset]  # Gives a dataset for each shard, as Split.sources does.


def in_file_order(split: Split) -> tf.data.Dataset:
    return split.sources().flat_map(lambda source: source)


def _epochs(split: Split, read: Reader, seed: int, start: int, parallel: bool) -> tf.data.Dataset:
    """Yields the records from the `start`-th on, without end. Each epoch has every record once."""
    sources = read(split)
    buffer = max(min(_SHUFFLE_BYTES * split.count // max(split.size, 1), _MOST_SHUFFLED), 16)

    def epoch(number: tf.Tensor) -> tf.data.Dataset:
        seeds = tf.random.stateless_uniform([2], tf.stack([seed, number]), 1, 2**31 - 1, tf.int64, alg="philox")
        records = sources.shuffle(len(split.shards), seeds[0], reshuffle_each_iteration=False).interleave(
            lambda source: source,
            cycle_length=_SHARDS_AT_ONCE,
            num_parallel_calls=_SHARDS_AT_ONCE if parallel else None,
            deterministic=True if parallel else None,
        )
        if not split.counted:  # The count was taken on trust, and positions depend on it.
            records = records.repeat().take(split.count)
        return records.shuffle(buffer, seeds[1], reshuffle_each_iteration=False)

    # Earlier epochs are never opened, and the rest is skipped before anything is parsed or decoded.
    first, skipped = divmod(start, split.count)
    return tf.data.Dataset.range(first, 2**62).flat_map(epoch).skip(skipped)


def first_epoch(split: Split, seed: int) -> tf.data.Dataset:
    return _epochs(split, Split.sources, seed, 0, parallel=False).take(split.count)


def _stream(split: Split, read: Reader, seed: int, start: int, parallel: bool, repeats: int) -> tf.data.Dataset:
    """Yields (position, record) from `start` on, with each record `repeats` times in a row."""
    records = _epochs(split, read, seed, start // repeats, parallel)
    if repeats > 1:
        records = records.flat_map(lambda record: tf.data.Dataset.from_tensors(record).repeat(repeats))
    return records.skip(start % repeats).enumerate(start)


def training_stream(
    split: Split, read: Reader, seed: int, context: InputContext, parallel: bool, repeats: int = 1
) -> tf.data.Dataset:
    """Yields one host's (position, record) pairs.

    With a large data set, each host reads its own files. With a small one, or fewer files than hosts, each takes its
    slice of the one global stream, so the batches are those that a single host would see.
    """
    host, hosts, start = context.host, context.hosts, context.examples_seen
    if hosts == 1:
        return _stream(split, read, seed, start, parallel, repeats)
    if len(split.shards) < hosts or split.size <= MOST_BYTES_READ_BY_EVERY_HOST:
        stream = _stream(split, read, seed, start, parallel, repeats)
        return stream.filter(lambda position, _: tf.equal((position - start) // context.host_batch_size % hosts, host))
    shards = split.shards[host::hosts]
    count = sum(shard.count or 0 for shard in shards) if split.counted else split.count // hosts
    own = Split(split.name, shards, split.keys, count)
    stream = _stream(own, read, seed, start // hosts, parallel, repeats)
    return stream.map(lambda position, record: (position * hosts + host, record))


def evaluation_stream(records: tf.data.Dataset, context: InputContext) -> tf.data.Dataset:
    """Yields one host's (record, weight) pairs. With static shapes, weight 0 pads the last global batch."""
    if not context.static_shapes:
        return records.map(lambda record: (record, 1.0))

    def own_slice(batch: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
        rows = context.host * context.host_batch_size + tf.range(context.host_batch_size)
        count = tf.shape(batch)[0]
        return tf.gather(batch, tf.minimum(rows, count - 1)), tf.cast(rows < count, tf.float32)

    return records.batch(context.batch_size * context.replicas).map(own_slice).unbatch()
