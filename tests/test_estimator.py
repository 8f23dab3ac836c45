import dataclasses
import os
import re
import signal
import sys
from pathlib import Path

import numpy as np
import pytest
import tensorflow as tf
from PIL import Image

from resnet.api import BadImageError, Estimator, Hook, UserError
from resnet.predictor import Predictor
from tests import helpers

EXAMPLES = re.findall(r"```python\n(.*?)```", (helpers.ROOT / "docs" / "python.md").read_text(), re.DOTALL)
IMAGES = np.random.default_rng(0).integers(0, 256, (12, 9, 14, 3), np.uint8)


def pairs(images=IMAGES, labels=(0, 1, 2) * 4):
    return lambda params: tf.data.Dataset.from_tensor_slices((images, np.array(labels)))


@pytest.mark.usefixtures("with_grappler")
def test_the_manuals_examples_run_and_leave_the_process_as_it_was(photos, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "argv", ["program", "--no_such_flag"])
    (tmp_path / "photos").symlink_to(photos)
    handlers, names = [signal.getsignal(number) for number in (signal.SIGINT, signal.SIGTERM)], {}
    for code in EXAMPLES:
        if "mlflow" not in code:
            exec(code, names)
    assert handlers == [signal.getsignal(number) for number in (signal.SIGINT, signal.SIGTERM)]
    first, own, metrics = names["estimator"], names["own"], names["metrics"]
    assert metrics["global_step"] in range(5, 100, 5) and metrics["worst_recall"] == 1
    assert {"format_version": 1, **metrics} == helpers.read_json(tmp_path / "own" / "eval_results.json")
    assert [one.class_name for one in own.predict(names["input_fn"])][:4] == ["dark", "light"] * 2

    path = photos / "test" / "red" / "0.jpg"
    found = list(first.predict([path, path.read_bytes(), Image.open(path), np.asarray(Image.open(path))]))
    exported = Predictor(tmp_path / "run" / "export" / "1").predict(path)
    np.testing.assert_allclose([one.probabilities for one in found], [exported.probabilities] * 4, atol=1e-3)
    assert [one.class_name for one in first.predict(photos / "test")] == sorted(first.class_names * 2)
    with pytest.raises(BadImageError):
        list(first.predict(b"no image"))
    assert "&lt;summary&gt;The confusion matrix" in first._repr_html_()
    assert names["table"]["class_name"].tolist() == names["new"]["label"].tolist()


def test_the_manuals_hook_logs_to_mlflow(photos, tmp_path):
    """MLflow's pins conflict with cloud-tpu-client's, so it comes from an environment of its own."""
    python = os.environ.get("RESNET_TEST_MLFLOW_PYTHON")
    if not python:
        helpers.unavailable("RESNET_TEST_MLFLOW_PYTHON names no Python with MLflow")
    [packages] = Path(python).parent.parent.glob("lib/*/site-packages")
    [example] = [code for code in EXAMPLES if "mlflow" in code]
    example = example.replace('"resnet_depth": 10, "width_multiplier": 0.125', '"backbone": small_network.NAME')
    (tmp_path / "photos").symlink_to(photos)
    program = f"""
import sys
from resnet.api import Estimator, Hook
sys.path.insert(0, {str(packages)!r})
for name in [name for name in sys.modules if name.startswith("cachetools")]:  # Ours is too old for it.
    del sys.modules[name]
from tests import small_network
small_network.register()
{example}
logged = mlflow.MlflowClient().get_metric_history
print([one.step for one in logged(run.info.run_id, "loss")], logged(run.info.run_id, "eval_top_1_accuracy")[-1].value)
"""
    variables = {"MLFLOW_TRACKING_URI": "sqlite:///mlflow.db", "MLFLOW_DISABLE_TELEMETRY": "true"}
    result = helpers.python("-c", program, cwd=tmp_path, env=os.environ | variables | {"PYTHONPATH": str(helpers.ROOT)})
    accuracy = (
        helpers.read_json(tmp_path / "logged/eval_results.json")["top_1_accuracy"] if not result.returncode else 0
    )
    assert result.stdout.endswith(f"[10, 20] {accuracy}\n"), result.stderr


@pytest.mark.slow
def test_a_dataset_resumes_exactly_and_hooks_see_each_step(tmp_path):
    class Watcher(Hook):
        def __init__(self):
            self.losses = {}

        def after_step(self, step, metrics):
            self.losses[step] = metrics["loss"]

    rows = np.eye(3)[[0, 1, 2] * 4] + np.eye(3)[[0, 0, 1] * 4] > 0
    encoded = [helpers.encoded(Image.fromarray(image), "PNG") for image in IMAGES]
    settings = helpers.SMALL | {"train_steps": 4, "multi_label": True}
    whole, parts = Watcher(), Watcher()
    Estimator(tmp_path / "whole", **settings).train(pairs(IMAGES, rows), hooks=[whole])
    estimator = Estimator(tmp_path / "parts", **settings).train(pairs(encoded, rows), steps=3, hooks=[parts])
    assert list(parts.losses) == [1, 2, 3]
    estimator.train(pairs(encoded, rows), max_steps=4, hooks=[parts])
    assert parts.losses == whole.losses
    assert not helpers.changed(helpers.weights(tmp_path / "whole"), helpers.weights(tmp_path / "parts"))
    with pytest.raises(UserError, match="was trained from an input_fn"):
        estimator.evaluate()


@pytest.mark.slow
def test_a_users_metric_picks_the_best_checkpoint_and_stops_the_run(tmp_path):
    scores, seen = iter([0.5, 0.2, 0.3, 0.4, 0.2]), []

    class Watcher(Hook):
        def after_evaluation(self, step, metrics):
            seen.append((step, metrics["own_error"]))

    def model_fn(spec):
        return dataclasses.replace(spec, whole_set_metrics={"own_error": lambda labels, shares: next(scores)})

    settings = helpers.SMALL | {"train_steps": 9, "steps_per_eval": 1}
    estimator = Estimator(
        tmp_path, None, model_fn, early_stopping_metric="own_error", early_stopping_patience=2, **settings
    )
    named = pairs(labels=("b", "c", "a") * 4)
    assert estimator.train_and_evaluate(named, named, [Watcher()])["global_step"] == 2
    assert seen == [(1, 0.5), (2, 0.2), (3, 0.3), (4, 0.4)]
    assert helpers.saved_params(tmp_path).class_names == ("a", "b", "c")


def test_a_metric_of_the_wrong_kind_or_name_is_told(small_dir):
    def model_fn(spec):
        mean = {"mean": lambda labels, logits: tf.reduce_mean(logits)}
        return dataclasses.replace(spec, eval_metrics={**spec.eval_metrics, **mean})

    with pytest.raises(UserError, match=r"The metric mean must give one value for each example.* a single number"):
        Estimator(small_dir, model_fn=model_fn).evaluate()
    with pytest.raises(UserError, match="Did you mean macro_f1"):
        Estimator(small_dir, early_stopping_metric="macro-f1").train_and_evaluate()


@pytest.mark.parametrize(
    ("input_fn", "message"),
    [
        (lambda params: pairs()(params).batch(2), "unbatched"),
        (lambda params: pairs()(params).repeat(), "never ends"),
        (lambda params: pairs()(params).take(0), "is empty"),
        (lambda params: [], "not list"),
        (pairs(IMAGES / 255), "float64"),
        (pairs(labels=[-1, 0] * 6), "the label -1"),
        (pairs(labels=np.eye(12)), "with multi_label"),
    ],
)
def test_a_dataset_that_cannot_be_read_rightly_is_refused(tmp_path, input_fn, message):
    with pytest.raises(UserError, match=message):
        Estimator(tmp_path, **helpers.TINIEST).train(input_fn)


@pytest.mark.parametrize(
    ("settings", "message"), [({"mode": "eval"}, "command line"), ({"imagesize": 8}, "image_size")]
)
def test_a_bad_setting_is_an_exception(tmp_path, settings, message):
    with pytest.raises(UserError, match=message):
        Estimator(tmp_path, **settings)
