"""What pytest's processes, and those that they fork, do to save time. A process that a test starts afresh does not."""

import functools

import tensorflow as tf
from tensorflow.python.framework import ops

from resnet.common.estimator import specs
from resnet.images import decoding
from resnet.pipeline import augment_policies
from resnet.report.reporter import Reporter
from tests import small_network


def _leave_the_small_networks_batch_out_of_reports():
    """Those pictures take a second input pipeline, which is a fifth of such a run. A ResNet's report keeps them."""
    add_training_images = Reporter.add_training_images

    def unless_small(reporter, phase):
        if reporter._params.backbone != small_network.NAME:
            add_training_images(reporter, phase)

    Reporter.add_training_images = unless_small


def _trace_decoding_and_augmentation_once():
    """Every pipeline would trace their many branches again. As functions of their own, they keep their graphs."""
    decoding.decode = tf.function(decoding.decode, autograph=False)
    decoding.decode_upright = tf.function(decoding.decode_upright, autograph=False)
    augment_policies.operate = tf.function(augment_policies.operate, autograph=False)


def _record_no_stacks():
    """TensorFlow notes where each op was made, for its errors. Under pytest's frames that is 7% of a run."""
    ops._create_c_op = functools.partial(ops._create_c_op, extract_traceback=False)


def use_grappler(is_on):
    tf.config.optimizer.set_experimental_options({"disable_meta_optimizer": not is_on})


def _optimise_no_graph():
    """A test runs each graph a few times, so optimising it takes longer than it saves."""
    use_grappler(False)
    without_autotuning = specs.without_autotuning
    options = tf.data.Options()
    options.experimental_optimization.apply_default_optimizations = False
    options.experimental_optimization.inject_prefetch = False
    specs.without_autotuning = lambda dataset: without_autotuning(dataset).with_options(options)


def take():
    small_network.register()
    _leave_the_small_networks_batch_out_of_reports()
    _trace_decoding_and_augmentation_once()
    _record_no_stacks()
    _optimise_no_graph()
