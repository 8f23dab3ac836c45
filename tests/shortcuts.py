"""What pytest's processes, and those that they fork, do to trace less. A process that a test starts afresh does not."""

import tensorflow as tf

from resnet.images import decoding
from resnet.report.reporter import Reporter
from tests import small_network


def _leave_the_small_networks_batch_out_of_reports():
    """Those pictures take a second input pipeline, which is a fifth of such a run. A ResNet's report keeps them."""
    add_training_images = Reporter.add_training_images

    def unless_small(reporter, phase):
        if reporter._params.backbone != small_network.NAME:
            add_training_images(reporter, phase)

    Reporter.add_training_images = unless_small


def _trace_the_decoder_once():
    """Every prediction and SavedModel has the same branches for five formats and for EXIF data."""
    decoding.decode_upright = tf.function(decoding.decode_upright, autograph=False)


def take():
    small_network.register()
    _leave_the_small_networks_batch_out_of_reports()
    _trace_the_decoder_once()
