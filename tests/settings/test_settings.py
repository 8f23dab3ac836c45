import pytest
from hypothesis import given
from hypothesis import strategies as st

from resnet.common.base.errors import UserError
from resnet.common.config import overrides, yaml_text
from resnet.common.devices.facts import Devices
from resnet.resnet_main import read_flags
from resnet.settings import model_folder
from resnet.settings.draft import DataFacts
from resnet.settings.params import SCHEMA
from tests import helpers


def params(*arguments):
    return SCHEMA.build(read_flags(arguments))


def override(text):
    return params(f"--params_override={text}")


@pytest.mark.parametrize("text", ["weight_decay=1e-3", "weight_decay: 1e-3", '{"weight_decay": 1e-3}'])
def test_exponents_are_floats(text):
    assert override(text).weight_decay == 0.001


def test_words_follow_the_settings_type():
    found = override("use_cache=no,random_flip=False,se_ratio=null,augment_name=None,freeze=none,train_steps=1e3")
    assert (found.use_cache, found.random_flip, found.se_ratio, found.augment_name) == (False, False, None, None)
    assert (found.freeze, found.train_steps) == ("none", 1000)
    assert override("class_names: [no, 1, null, 1e-4]").class_names == ("no", "1", "null", "1e-4")
    assert params("--data_dir=null").data_dir == "null"
    assert (params("--nouse_cache").use_cache, params("--use_cache=no", "--use_cache").use_cache) == (False, True)


def test_lists_quotes_and_bucket_paths():
    found = override("class_names=['a,b',it's],mean_rgb=(0.1,0.2,0.3),dropblock_groups=3,4,data_dir=gs://b/x=1,seed=3")
    assert (found.class_names, found.mean_rgb) == (("a,b", "it's"), (0.1, 0.2, 0.3))
    assert (found.dropblock_groups, found.data_dir, found.seed) == ((3, 4), "gs://b/x=1", 3)
    assert override('dropblock_groups="3,4",model_name="a,b=c"').model_name == "a,b=c"
    assert override("dropblock_groups: '3,4'").dropblock_groups == (3, 4)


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
    assert override(second).seed == 2


@pytest.mark.parametrize(
    ("argument", "message"),
    [
        ("--params_override=weight_deacy=0.1", "Did you mean weight_decay"),
        ("--weight_deacy=0.1", "Did you mean weight_decay"),
        ("--mode=trian", "Did you mean train"),
        ("--train_steps=1.5", "train_steps must be a whole number"),
        ("--train_batch_size=0", "at least 1"),
        ("--base_learning_rate=nan", "must be a number"),
        ("--resnet_depth=51", "one of 10, 18, 34"),
        ("--mean_rgb=1,2", "needs 3 values"),
        ("--params_override=train_steps=1,train_epochs=1", "not both"),
        ("--params_override=class_names=[a,b", "closing ]"),
        ("--params_override=missing.yaml", "Cannot read missing.yaml"),
        ("--params_override=nonsense", "is not `a=1,b=2`"),
        ("--params_override={seed: 1, seed: 2}", "given twice"),
        ("--params_override=seed: !!python/object/apply:os.getcwd []", "not allowed"),
        ("--class_names=a,b,a", "more than once: a"),
        ("photos", "Unexpected argument"),
    ],
)
def test_mistakes_are_named(argument, message):
    with pytest.raises(UserError, match=message):
        read_flags([argument])


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("#" * (yaml_text.MAX_BYTES + 1), "8 MiB"),
        ("seed: " + "[" * 30 + "]" * 30, "nested deeper"),
        ("seed: " + "[" * 1_000_000, "nest"),
        ("a0: &a0 [x, x]\n" + "".join(f"a{i + 1}: &a{i + 1} [*a{i}, *a{i}]\n" for i in range(60)), "500,000 values"),
        ("seed: &a [*a]", "no earlier anchor"),
        ("- seed", "name: value"),
        ("seed: 1\n\tmomentum: 2", "line 2"),
    ],
    ids=["size", "depth", "great depth", "aliases", "cycle", "list", "tab"],
)
def test_yaml_limits(text, message, tmp_path):
    with pytest.raises(UserError, match=message):
        params(f"--config_file={helpers.write(tmp_path / 'c.yaml', text)}")


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "cp1252"])
def test_files_from_windows(encoding, tmp_path):
    names = helpers.write(tmp_path / "names.txt", "café\r\n\r\nthé \r\n".encode(encoding))
    config = helpers.write(tmp_path / "c.yaml", f"---\r\nclass_names: {names}\r\n".encode(encoding))
    assert params(f"--config_file={config}").class_names == ("café", "thé")


@given(st.lists(st.text(), min_size=2, max_size=5, unique=True), st.floats(1e-12, 1e6), st.text())
def test_saved_settings_come_back_exactly(tmp_path_factory, names, rate, text):
    folder = tmp_path_factory.getbasetemp()
    given_values = {"class_names": tuple(names), "base_learning_rate": rate, "resnet_checkpoint": text}
    saved = model_folder.Saved(given_values, {"train_batch_size": 16, "train_epochs": 2.5, "freeze": "stage3"}, {})
    model_folder.write(str(folder), saved)
    assert params(f"--config_file={folder / 'params.yaml'}") == SCHEMA.build(saved.in_force)


@given(st.text(alphabet="ab=,'\"[](){}:\\ \n-1*&!", max_size=25))
def test_any_override_is_parsed_or_refused(text):
    try:
        assert isinstance(SCHEMA.parse(overrides.parse(f"class_names={text}", "test")), dict)
        assert isinstance(overrides.parse(text, "test"), dict)
    except UserError as error:
        assert str(error)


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
    assert helpers.resolved(values, Devices("CPU", 1, 2**34)).notices == (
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
