import dataclasses

import pytest

from resnet.report import bottleneck, verdict
from resnet.settings.params import Params
from tests import helpers


def test_a_run_leaves_a_verdict_that_accounts_for_its_time(trained, model_dir, capsys):
    found = helpers.read_json(trained / "verdict.json")
    assert {"start-up", "compilation", "training steps", "evaluation", "checkpoints"} <= found["seconds"].keys()
    assert found["seconds"]["batch-norm statistics"] > 0
    assert min(found["seconds"].values()) >= 0
    assert found["images_per_sec"] * (found["seconds"]["training steps"] + found["seconds"]["waiting for input"]) == (
        pytest.approx(30 * 8, rel=0.2)
    )
    assert found["flops_utilization"] == found["flops_per_sec"] / found["peak_flops_per_sec"] > 0
    assert found["peak_host_memory_bytes"] > 1e8
    helpers.run(model_dir=model_dir)
    assert helpers.read_json(model_dir / "verdict.json") == found
    helpers.run(model_dir=model_dir, mode="eval", eval_batch_size=8)
    assert "images/s, waiting" in capsys.readouterr().out


BUSY = verdict.Figures(9, "TPU", 8, {"training steps": 90.0, "start-up": 10.0}, 3000.0, 0.001, 8e13, 2e14, "", 1, None)
PERIODIC = {"train_steps": 1000, "steps_per_eval": 100, "train_epochs": 9.0}
SLOW_STATISTICS = {"seconds": {"training steps": 5, "batch-norm statistics": 5, "checkpoints": 0.1}}


@pytest.mark.parametrize(
    ("figures", "settings", "name", "advice"),
    [
        ({}, {}, "compute", "The TPU is the limit"),
        ({}, {"precision": "float32"}, "compute", "--precision=bfloat16"),
        ({"flops_per_sec": 1e13}, {"train_batch_size": 64}, "compute", "Raise --train_batch_size"),
        (
            {"input_wait_fraction": 0.95},
            {"input_pipeline": "basic"},
            "input",
            "95% of its training time. Use --input_pipeline=optimized",
        ),
        (
            {"input_wait_fraction": 0.4},
            {"num_parallel_calls": 999, "data_dir": "gs://b/d"},
            "input",
            "--max_short_side=256",
        ),
        (
            {"seconds": {"training steps": 5, "evaluation": 5}},
            {},
            "evaluation",
            "50% of the time. Raise --steps_per_eval",
        ),
        ({"seconds": {"training steps": 5, "checkpoints": 5}}, {}, "checkpoints", "--use_async_checkpointing"),
        (SLOW_STATISTICS, {"bn_refresh_batches": 8}, "batch-norm statistics", "--steps_per_eval or lower --bn_refresh"),
        ({"seconds": {"training steps": 1, "compilation": 9}}, {}, "start-up", "90%"),
        ({"input_wait_fraction": None}, {}, "none", "too few steps"),
    ],
)
def test_the_advice_follows_the_bottleneck(figures, settings, name, advice):
    found = bottleneck.judge(dataclasses.replace(BUSY, **figures), Params(**PERIODIC | settings), saves=10)
    assert found.bottleneck == name
    assert advice in found.advice


@pytest.mark.parametrize("activity", ["checkpoints", "evaluation", "batch-norm statistics"])
def test_no_setting_is_advised_that_could_not_shorten_this_run(activity):
    once = Params(train_steps=30, steps_per_eval=1000, bn_refresh_batches=2, num_eval_images=20)
    figures = dataclasses.replace(BUSY, seconds={"training steps": 4, activity: 6})
    assert "--" not in bottleneck.judge(figures, once, saves=1).advice
