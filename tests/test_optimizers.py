import numpy as np
import pytest
import tensorflow as tf
import tf_keras
from hypothesis import given
from hypothesis import strategies as st

from resnet.common.optimizers import AdamW, Nesterov, Optimizer
from resnet.common.schedules import Schedule


def apply(optimizer, gradients, rate):
    tf.distribute.get_strategy().run(optimizer.apply, args=(gradients, tf.constant(rate)))


def test_adamw_equals_keras_and_spares_what_is_not_decayed():
    ours, theirs = ({name: tf.Variable([1.0, -2.0]) for name in ("kernel", "gamma")} for _ in range(2))
    optimizer = Optimizer(AdamW(0.9, 0.1), ours, {"kernel"})
    reference = tf_keras.optimizers.AdamW(0.01, weight_decay=0.1, epsilon=1e-8)
    reference.exclude_from_weight_decay([theirs["gamma"]])
    for gradient in np.random.default_rng(0).normal(size=(5, 2)).astype(np.float32):
        apply(optimizer, [tf.constant(gradient)] * 2, 0.01)
        reference.apply_gradients((tf.constant(gradient), variable) for variable in theirs.values())
    for name in ours:
        np.testing.assert_allclose(ours[name], theirs[name], rtol=1e-5)
    assert not np.allclose(ours["kernel"], ours["gamma"])


def test_an_overflow_moves_no_weight_and_halves_the_loss_scale():
    variable = tf.Variable([1.0])
    optimizer = Optimizer(Nesterov(0.0, 0.0), {"kernel": variable}, (), scales_loss=True)
    scale = float(optimizer.loss_scale)
    apply(optimizer, [tf.constant([np.inf])], 0.5)
    assert (variable.numpy()[0], float(optimizer.loss_scale)) == (1.0, scale / 2)
    apply(optimizer, [tf.constant([scale / 2])], 0.5)
    assert variable.numpy()[0] == 0.5


def test_cosine_warms_up_then_falls_to_zero():
    schedule = Schedule("cosine", 2.0, total_steps=110, steps_per_epoch=10, warmup_epochs=1)
    assert [float(schedule(step)) for step in (4, 10, 60, 110)] == pytest.approx([1.0, 2.0, 1.0, 0.0], abs=1e-6)


@given(st.sampled_from(["step", "cosine"]), st.integers(1, 400), st.floats(0.05, 3000))
def test_any_run_reaches_a_useful_rate_and_never_exceeds_the_peak(kind, steps, steps_per_epoch):
    rates = Schedule(kind, 1.0, steps, steps_per_epoch)(tf.range(steps)).numpy()
    assert 0.5 < rates.max() <= 1.0
    assert (rates[1:] > 0).all()
