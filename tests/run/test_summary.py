"""The first lines of a run, and the preview."""

import dataclasses
import re

import pytest
import tensorflow as tf

from resnet import resnet_main
from resnet.report import rendering
from tests import helpers


def test_a_model_fns_learning_rate_is_the_one_shown(photos, tmp_path, capsys, monkeypatch):
    def model_fn(spec):
        return dataclasses.replace(
            spec, learning_rate=lambda step: tf.where(step < tf.constant(2, step.dtype), 0.25, 0.125)
        )

    pages, page = [], rendering.page
    monkeypatch.setattr(rendering, "page", lambda runs: pages.append(runs[0]) or page(runs))
    arguments = helpers.flags(data_dir=photos, model_dir=tmp_path, train_steps=4, mode="train", **helpers.SMALL)
    for more in (["--preview"], []):
        resnet_main.run(arguments + more, model_fn=model_fn)
        assert re.search(r"Optimizer: momentum, peak rate 0\.25, from the model_fn", capsys.readouterr().out)
    assert pages[0].schedule == [(0, 0.25), (1, 0.25), (2, 0.125), (3, 0.125)]
    assert "peak rate 0.25" in (tmp_path / "preview.html").read_text()
    assert [row["learning_rate"] for row in helpers.log_rows(tmp_path)] == pytest.approx([0.25, 0.25, 0.125, 0.125])
