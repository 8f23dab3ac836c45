import numpy as np
import pytest
import tensorflow as tf
import tf_keras
from hypothesis import given
from hypothesis import strategies as st

from resnet.common.optim import rules
from resnet.common.optim.optimizers import Optimizer
from resnet.common.optim.rules import AdamW, Lamb, Lars, Nesterov
from resnet.common.optim.schedules import Schedule
from resnet.settings.params import Params
from resnet.training import optimization
from tests import helpers
from tests.reference_data import TIMM_METHODS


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


def test_lamb_with_clipping_equals_timm():
    random = np.random.RandomState(0)

    def draw(scale):
        return [tf.constant(scale * random.standard_normal(shape), tf.float32) for shape in ((2, 3), 3)]

    variables = dict(zip(("kernel", "bias"), map(tf.Variable, draw(1)), strict=True))
    optimizer = Optimizer(Lamb(0.9, 0.02), variables, {"kernel"}, clip_norm=1.0)
    for scale in (3, 0.1, 1, 0.2, 2):
        apply(optimizer, draw(scale), 0.05)
    for name, variable in variables.items():
        np.testing.assert_allclose(variable, TIMM_METHODS["lamb"][name], atol=1e-5)


def test_lars_follows_the_paper_and_spares_what_is_not_decayed():
    expected = {"kernel": np.array([3.0, -4.0]), "bias": np.array([1.0, 2.0])}
    variables = {name: tf.Variable(value, dtype=tf.float32) for name, value in expected.items()}
    optimizer, velocity = Optimizer(Lars(0.9, 0.01), variables, {"kernel"}), dict.fromkeys(expected, 0.0)
    for rate, gradient in zip((1.0, 5.0, 2.0), np.random.default_rng(0).normal(size=(3, 2)), strict=True):
        apply(optimizer, [tf.constant(gradient, tf.float32)] * 2, rate)
        size = np.linalg.norm(expected["kernel"])
        local_rate = 0.001 * size / (np.linalg.norm(gradient) + 0.01 * size)
        steps = {"kernel": local_rate * (gradient + 0.01 * expected["kernel"]), "bias": gradient}
        velocity = {name: 0.9 * velocity[name] + rate * steps[name] for name in steps}
        expected = {name: expected[name] - velocity[name] for name in steps}
    for name in expected:
        np.testing.assert_allclose(variables[name], expected[name], rtol=1e-5)


@pytest.mark.parametrize(("optimizer", "names"), [("momentum", {"a/kernel", "a/bias"}), ("lars", {"a/kernel"})])
def test_what_takes_weight_decay(optimizer, names):
    variables = {"a/kernel": tf.zeros([2, 2])} | {f"a/{kind}": tf.zeros([2]) for kind in ("bias", "gamma", "beta", "v")}
    assert optimization.decayed(Params(optimizer=optimizer), variables) == names


@pytest.mark.parametrize(
    ("batch", "poly_rate", "peak", "epochs"),
    [(8192, 0, 10, 5), (16384, 0, 25, 5), (32768, 0, 32, 14), (65536, 0, 35.6, 40), (32768, 29, 29, 14)],
)
def test_the_lars_schedule_is_tensorflow_tpus(batch, poly_rate, peak, epochs):
    steps, warmup = 91 * 1281167 // batch, epochs * 1281167 // batch
    params = Params(
        optimizer="lars", lr_schedule="poly", train_batch_size=batch, train_steps=steps, poly_rate=poly_rate
    )
    decay = tf_keras.optimizers.schedules.PolynomialDecay(float(peak), steps - warmup + 1, 1e-4, power=2)
    for step in (0, 7, warmup - 1, warmup + 1, steps // 2, steps - 1):
        expected = peak * step * batch / 1281167 / epochs if step <= warmup else float(decay(step - warmup))
        assert float(optimization.schedule(params)(step)) == pytest.approx(expected, rel=1e-5, abs=1.1e-4)


def test_ramp_hold_and_exponential_decay():
    schedule = Schedule("exponential", 4e-4, 200, 10, 5, start=1e-5, floor=2e-5, hold_epochs=2, decay_per_epoch=0.8)
    for epoch in range(20):
        rising, falling = 1e-5 + (4e-4 - 1e-5) * epoch / 5, 2e-5 + (4e-4 - 2e-5) * 0.8 ** (epoch - 7)
        assert float(schedule(10 * epoch)) == pytest.approx(rising if epoch < 5 else 4e-4 if epoch < 7 else falling)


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


@given(st.sampled_from(["step", "cosine", "poly"]), st.integers(1, 400), st.floats(0.05, 3000))
def test_any_run_reaches_a_useful_rate_and_never_exceeds_the_peak(kind, steps, steps_per_epoch):
    rates = Schedule(kind, 1.0, steps, steps_per_epoch)(tf.range(steps)).numpy()
    assert 0.5 < rates.max() <= 1.0
    assert (rates[1:] > 0).all()


def test_the_schedules_settings_reach_it():
    values = {"lr_schedule": "exponential", "lr_decay_per_epoch": 0.5, "warmup_epochs": 1, "base_learning_rate": 0.5}
    values |= {"start_learning_rate": 0.1, "min_learning_rate": 0.2, "train_batch_size": 256, "num_train_images": 2560}
    schedule = optimization.schedule(Params(**values))
    assert [float(schedule(step)) for step in (0, 10, 20, 900)] == pytest.approx([0.1, 0.5, 0.35, 0.2])


def test_an_optimizer_is_one_row(photos, tmp_path, monkeypatch):
    class Sign(rules.Rule):
        slots, default_weight_decay, default_schedule = (), 0.0, "step"

        def update(self, variable, gradient, slots, step):
            variable.assign_sub(step.rate * tf.sign(gradient))

    monkeypatch.setitem(rules.RULES, "sign", Sign)
    helpers.train_small(photos, tmp_path, optimizer="sign", train_steps=1, mode="train", warmup_epochs=0)
    assert (helpers.saved_params(tmp_path).lr_schedule, helpers.saved_params(tmp_path).weight_decay) == ("step", 0)
    assert np.abs(helpers.weights(tmp_path)["logits/bias"]) == pytest.approx([0.1 * 8 / 256] * 3)


def test_clip_gradient_norm_bounds_a_step(small_trained, photos, tmp_path):
    values = {"momentum": 0, "weight_decay": 0, "warmup_epochs": 0, "base_learning_rate": 32, "train_batch_size": 8}
    values |= {"train_steps": 1, "mode": "train", "freeze": "backbone", "clip_gradient_norm": 1e-3}
    helpers.run(data_dir=photos, model_dir=tmp_path, resnet_checkpoint=small_trained, **values)
    before, after = helpers.weights(small_trained), helpers.weights(tmp_path)
    moves = np.concatenate([(after[name] - before[name]).ravel() for name in helpers.changed(before, after)])
    assert np.linalg.norm(moves) == pytest.approx(1e-3, rel=0.01)
