import numpy as np
import tensorflow as tf
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays

from resnet.tasks import single_label


@given(arrays(np.float32, (6, 6), elements=st.sampled_from([-np.inf, -1, 0, 2, np.inf])), st.integers(1, 8))
def test_a_hit_is_a_place_among_the_first_k_with_ties_to_the_lower_class(logits, k):
    expected = [label in np.argsort(-row, kind="stable")[:k] for label, row in enumerate(logits)]
    assert single_label.top_k_hits(k)(tf.range(6), tf.constant(logits)).numpy().tolist() == expected


def test_an_output_that_is_not_a_number_is_never_right():
    assert single_label.top_k_hits(5)(tf.range(2), tf.fill([2, 2], np.nan)).numpy().tolist() == [0, 0]
