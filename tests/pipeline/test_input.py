"""The order and batching of examples."""

import dataclasses

import numpy as np
import pytest
import tensorflow as tf
from hypothesis import given, settings
from hypothesis import strategies as st

from resnet.common.base.machine import MemoryBudget
from resnet.common.estimator import specs
from resnet.common.estimator.specs import InputContext
from resnet.datasets import discovery
from resnet.datasets.tfrecords.keys import Keys
from resnet.datasets.tfrecords.records import Shard, Split
from resnet.imagenet_input import ImageNetInput
from resnet.pipeline import data_order
from resnet.pipeline.features import IMAGES, TRANSPOSED_IMAGES
from resnet.settings.params import Params
from tests import helpers
from tests.helpers import encoded, picture, write_records

LAYOUT = Keys("image", "class")
quick = settings(max_examples=12)


def numbered_stream(sizes, context, count, seed=0, parallel=False, shard_bytes=1000, repeats=1):
    """The (position, example) pairs of one host, with each example standing as its own number."""
    shards = [Shard(str(sum(sizes[:index])), shard_bytes, size) for index, size in enumerate(sizes)]

    def read(split):
        spans = np.array([(int(shard.path), int(shard.path) + shard.records) for shard in split.shards])
        return tf.data.Dataset.from_tensor_slices(spans).map(lambda span: tf.data.Dataset.range(span[0], span[1]))

    split = Split("train", shards, LAYOUT, sum(sizes))
    stream = data_order.training_stream(split, read, seed, context, parallel, repeats)
    return [(int(position), int(example)) for position, example in stream.take(count).as_numpy_iterator()]


@quick
@given(st.lists(st.integers(1, 9), min_size=1, max_size=20), st.integers(0, 150), st.integers(0, 9))
def test_each_epoch_has_every_example_once_and_any_position_resumes(sizes, start, seed):
    total = sum(sizes)
    whole = numbered_stream(sizes, InputContext(4), start + 2 * total, seed)
    for epoch in (whole[:total], whole[total : 2 * total]):
        assert sorted(example for _, example in epoch) == list(range(total))
    assert numbered_stream(sizes, InputContext(4, examples_seen=start), 2 * total, seed, parallel=True) == whole[start:]


@quick
@given(st.integers(2, 4), st.integers(0, 40))
def test_repeated_augmentation_repeats_each_example_under_new_positions(repeats, start):
    plain = [example for _, example in numbered_stream([4, 5], InputContext(4), 60)]
    expected = list(enumerate(np.repeat(plain, repeats).tolist()))[start : start + 20]
    assert numbered_stream([4, 5], InputContext(4, examples_seen=start), 20, repeats=repeats) == expected


def test_epochs_and_seeds_differ():
    first, other = (numbered_stream([20, 20], InputContext(4), 80, seed) for seed in (0, 1))
    assert first != other
    assert [example for _, example in first[:40]] != [example for _, example in first[40:]]


def test_hosts_share_a_small_set_as_slices_of_the_same_global_batches():
    one = numbered_stream([11], InputContext(6, examples_seen=5), 24)
    two = [numbered_stream([11], InputContext(3, 2, host, 2, examples_seen=5), 12) for host in (0, 1)]
    assert [pair for start in range(0, 12, 3) for host in two for pair in host[start : start + 3]] == one


def test_hosts_read_their_own_files_of_a_large_set():
    hosts = [numbered_stream([5] * 4, InputContext(2, 2, host, 2), 10, shard_bytes=2**30) for host in (0, 1)]
    assert [{example // 5 for _, example in host} for host in hosts] == [{0, 2}, {1, 3}]
    assert sorted(position for host in hosts for position, _ in host) == list(range(20))


@quick
@given(st.integers(1, 40), st.integers(1, 5), st.integers(1, 3), st.integers(1, 2))
def test_evaluation_weighs_every_example_once_in_equal_steps(count, batch, hosts, replicas_per_host):
    contexts = [
        InputContext(batch, hosts * replicas_per_host, host, hosts, static_shapes=True) for host in range(hosts)
    ]
    streams = [
        list(data_order.evaluation_stream(tf.data.Dataset.range(count), c).as_numpy_iterator()) for c in contexts
    ]
    assert sorted(example for stream in streams for example, weight in stream if weight) == list(range(count))
    assert {len(stream) for stream in streams} == {
        -(-count // (batch * hosts * replicas_per_host)) * batch * replicas_per_host
    }


@pytest.fixture
def split(tmp_path):
    shards = []
    for index in range(3):
        examples = [{"image": encoded(picture((99, 99, 99), label)), "class": label} for label in range(index, 21, 3)]
        path = write_records(tmp_path / f"{index}.tfrec", examples)
        shards.append(Shard(str(path), path.stat().st_size, 7))
    return Split("train", shards, LAYOUT, 21)


def pipeline(split, budget=0, **values):
    params = Params(image_size=16, transpose_input=False, num_parallel_calls=2, **values)
    budget = budget if isinstance(budget, MemoryBudget) else MemoryBudget(budget)
    return ImageNetInput(dataclasses.replace(split, classes=range(21)), params, budget)


def batches(source, count, **context):
    found = list(source.training(InputContext(5, **context)).take(count).as_numpy_iterator())
    return np.concatenate([features[IMAGES] for features, _ in found]), np.concatenate([labels for _, labels in found])


def test_caching_resuming_and_the_pipeline_leave_the_batches_alone(split):
    images, labels = batches(pipeline(split), 12)
    for budget in (split.shards[0].size, 2**30):
        np.testing.assert_array_equal(batches(pipeline(split, budget), 12)[0], images)
    np.testing.assert_array_equal(batches(pipeline(split), 3, examples_seen=45)[0], images[45:])
    np.testing.assert_array_equal(batches(pipeline(split, input_pipeline="basic"), 12)[1], labels)


def test_the_cache_holds_what_fits_its_budget_and_no_more(split, tmp_path):
    whole, part = pipeline(split, 2**30), pipeline(split, budget := MemoryBudget(split.size - 1))
    _, labels = batches(whole, 9)
    batches(part, 9)
    assert 0 <= budget.left < split.shards[-1].size
    (tmp_path / "2.tfrec").unlink()
    np.testing.assert_array_equal(batches(whole, 9)[1], labels)
    with pytest.raises(tf.errors.NotFoundError):
        batches(part, 9)


def test_resuming_decodes_nothing_that_it_skips(split, tmp_path):
    _, labels = batches(pipeline(split), 4)
    for index in range(3):
        examples = [
            {"image": b"not an image" if label in labels[:10] else encoded(picture((9, 9, 9))), "class": label}
            for label in range(index, 21, 3)
        ]
        write_records(tmp_path / f"{index}.tfrec", examples)
    np.testing.assert_array_equal(batches(pipeline(split), 2, examples_seen=10)[1], labels[10:])


def test_no_input_runs_the_autotuner_whose_sleep_would_hold_up_its_release():
    dataset = specs.host_input(lambda context: tf.data.Dataset.range(3), specs.RunConfig(1, 1), 1, replicas=1)
    assert dataset.options().autotune.enabled is False


@pytest.mark.parametrize("kind", ["training", "evaluation"])
def test_a_tpus_batches_are_transposed_on_two_threads_for_each_replica(kind, photos, monkeypatch):
    data, calls, stock = discovery.discover(helpers.resolved({"data_dir": str(photos)}).draft), [], tf.data.Dataset.map

    def noting(dataset, function, parallel=None, **options):
        mapped = stock(dataset, function, parallel, **options)
        if isinstance(mapped.element_spec, tuple) and isinstance(mapped.element_spec[0], dict):
            calls.append(parallel)
        return mapped

    monkeypatch.setattr(tf.data.Dataset, "map", noting)
    source = ImageNetInput(dataclasses.replace(data.split("train"), classes=range(3)), Params(image_size=8))
    features = next(iter(getattr(source, kind)(InputContext(4, replicas=8, static_shapes=True))))[0]
    assert (features[TRANSPOSED_IMAGES].shape, calls) == ((8, 8, 3, 4), [16])
