"""tensorflow/tpu's recipe files as users have them, and ours."""

import json
import math

import pytest
import yaml

from resnet import resnet_main
from resnet.settings import checks
from resnet.settings.params import SCHEMA
from tests import helpers
from tests.reference_data import TPU

CONFIGS = helpers.ROOT / "configs"
OURS = sorted(str(path.relative_to(CONFIGS)) for path in CONFIGS.rglob("*.yaml"))
SCALED_DOWN = helpers.TINIEST | {
    "train_steps": 1,
    "eval_batch_size": 8,
    "bn_refresh_batches": 0,
    "precision": "float32",
}
# The recipes that differ only in these, or in numbers that were scaled down, run the same code.
_ONLY_NUMBERS = {*SCALED_DOWN, "num_cores", "iterations_per_loop", "randaug_magnitude", "dropout_rate"}
_KINDS = {json.dumps({k: v for k, v in r.items() if k not in _ONLY_NUMBERS}): n for n, r in TPU["recipes"].items()}


def settings_of(path, *flags):
    given = resnet_main.read_flags([f"--config_file={path}", *flags])
    params = SCHEMA.build(given)
    checks.refuse_unsupported(params)
    checks.refuse_conflicts(params, given)
    return params


def as_users_have_it(name, folder):
    return helpers.write(folder / "recipe.yaml", yaml.safe_dump(TPU["recipes"][name]))


@pytest.mark.parametrize("name", TPU["recipes"])
def test_each_of_tensorflow_tpus_recipes_loads_and_we_ship_its_values(name, tmp_path):
    theirs = settings_of(as_users_have_it(name, tmp_path))
    ours = settings_of(CONFIGS / name.replace("configs/", ""))
    names = TPU["recipes"][name].keys() - {"iterations_per_loop", "skip_host_call"}
    assert {key: getattr(ours, key) for key in names} == {key: TPU["recipes"][name][key] for key in names}
    assert all(getattr(theirs, key) == value for key, value in TPU["recipes"][name].items())


@pytest.mark.parametrize("name", [*_KINDS.values(), "strikes_back/a1.yaml", "scratch_small.yaml"])
@pytest.mark.usefixtures("without_report_batch")
def test_each_kind_of_recipe_trains_a_step(name, photos, tmp_path):
    recipe = as_users_have_it(name, tmp_path) if name in TPU["recipes"] else CONFIGS / name
    helpers.run(config_file=recipe, data_dir=photos, model_dir=tmp_path / "run", mode="train", **SCALED_DOWN)
    [row] = helpers.log_rows(tmp_path / "run")
    assert math.isfinite(row["loss"])
    kept = {key.rpartition("/")[2] for key in helpers.weights(tmp_path / "run")}
    assert ("lars_velocity" in kept) == settings_of(recipe).enable_lars
    assert ("average_updates" in kept) == ("resnetrs" in name)


@pytest.mark.parametrize("name", OURS)
def test_each_of_our_recipes_loads_and_says_how_to_run_it_and_what_to_expect(name):
    text = (CONFIGS / name).read_text()
    assert settings_of(CONFIGS / name, *["--teacher=run"] * ("--teacher=run" in text)).trains
    assert text.startswith("# python resnet/resnet_main.py")
    assert name == "demo.yaml" or f"--config_file=configs/{name}" in text
    assert "never been run to its end" in text or "Expect" in text
