import pytest
from hypothesis import given
from hypothesis import strategies as st

from resnet.common.base.errors import UserError
from resnet.common.devices.facts import Devices
from resnet.resnet_main import read_flags
from resnet.settings import model_folder
from resnet.settings.draft import DataFacts
from resnet.settings.params import SCHEMA
from tests import helpers


def test_precedence_and_older_spellings(tmp_path):
    first = helpers.write(tmp_path / "a.yaml", "seed: 1\nmomentum: 0.1\nimage_size: 11\ntrain_steps: 5\nbn_momentum: 0")
    second = helpers.write(tmp_path / "b.yaml", "seed: 2\n")
    found = read_flags(
        [
            *("--image_size=33", "--param_overrides=image_size=22,momentum=0.2", "--hparams=train_epochs=2"),
            *(f"--default_hparams_file={first}", f"--hparams_file={second}", "--resnet_size=34"),
        ]
    )
    expected = {"seed": 2, "momentum": 0.2, "image_size": 33, "bn_momentum": 0, "resnet_depth": 34}
    assert found == expected | {"train_epochs": 2, "train_steps": None}
    assert read_flags([f"--params_override={second}"])["seed"] == 2


@given(st.lists(st.text(), min_size=2, max_size=5, unique=True), st.floats(1e-12, 1e6), st.text())
def test_saved_settings_come_back_exactly(tmp_path_factory, names, rate, text):
    folder = tmp_path_factory.getbasetemp()
    given_values = {"class_names": tuple(names), "base_learning_rate": rate, "resnet_checkpoint": text}
    saved = model_folder.Saved(given_values, {"train_batch_size": 16, "train_epochs": 2.5, "freeze": "stage3"}, {})
    model_folder.write(str(folder), saved)
    assert SCHEMA.build(read_flags([f"--config_file={folder / 'params.yaml'}"])) == SCHEMA.build(saved.in_force)


def test_a_folder_passes_on_its_recipe_but_not_its_device():
    saved = model_folder.Saved(
        given={"precision": "bfloat16", "train_steps": 9, "seed": 4},
        derived={"optimizer": "adamw", "base_learning_rate": 0.5, "train_batch_size": 16, "num_cores": 8},
        defaults={"momentum": 0.8},
    )
    given_values = read_flags(["--model_dir=x", "--train_epochs=3", "--optimizer=momentum"])
    data = DataFacts({"train": 160}, ("a", "b"), 2)
    found = helpers.resolved(given_values, Devices("CPU", 1, 2**34), saved=saved, data=data).params
    assert (found.seed, found.train_batch_size, found.momentum) == (4, 16, 0.8)
    assert (found.precision, found.num_cores, found.train_steps, found.base_learning_rate) == ("float32", 1, 30, 0.1)


def test_a_setting_without_effect_says_so():
    values = read_flags(["--mode=predict", "--eval_master=x", "--train_epochs=3", "--poly_rate=0"])
    assert tuple(notice.text for notice in helpers.resolved(values, Devices("CPU", 1, 2**34)).notices) == (
        "eval_master has no effect here, as in tensorflow/tpu.",
        "train_epochs has no effect with --mode=predict.",
    )


@pytest.mark.parametrize(
    ("arguments", "status", "text"),
    [
        (["--help"], 0, "--train_epochs"),
        (["--list_backbones"], 0, "--backbone=Xception"),
        (["--backbone=Xcepton"], 1, "Did you mean Xception"),
        (["--head_layers=dense:many"], 1, "dense:UNITS"),
        (["--weight_deacy=1"], 1, "weight_decay"),
        (["--model_dir=run", "--data_dir=flower"], 1, "Did you mean flowers"),
        (["--model_dir=run", "--mode=eval"], 1, "no checkpoint"),
    ],
)
def test_help_and_mistakes_need_no_tensorflow(arguments, status, text, tmp_path):
    result = helpers.python("-X", "importtime", helpers.MAIN, *arguments, cwd=tmp_path)
    assert (result.returncode, text in result.stdout + result.stderr) == (status, True)
    assert "tensorflow" not in result.stderr
    assert "Traceback" not in result.stderr
    assert not list(tmp_path.iterdir())


def test_tensorflow_tpus_repeated_flag_adds_up_and_its_bigtable_flags_are_explained():
    found = read_flags(["--inference_batch_sizes=1", "--inference_batch_sizes", "[8,16]"])
    assert found == {"inference_batch_sizes": (1, 8, 16)}
    with pytest.raises(UserError, match=r"--bigtable_instance is not supported.*TFRecords"):
        read_flags(["--bigtable_instance=a"])


def test_an_empty_class_list_or_recipe_does_not_pass_in_silence(tmp_path, capsys):
    empty = helpers.write(tmp_path / "empty", "")
    with pytest.raises(UserError, match=r"at least two names, one a line, but .*empty has 0"):
        read_flags([f"--class_names={empty}"])
    assert (read_flags([f"--config_file={empty}"]), "has no settings" in capsys.readouterr().err) == ({}, True)
