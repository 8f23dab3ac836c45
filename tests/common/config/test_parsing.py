"""YAML, overrides and flags, as people write them."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from resnet.common.base.errors import UserError
from resnet.common.config import overrides, yaml_text
from resnet.resnet_main import read_flags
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


@pytest.mark.parametrize(
    ("argument", "message"),
    [
        ("--params_override=weight_deacy=0.1", "Did you mean weight_decay"),
        ("--weight_deacy=0.1", "Did you mean weight_decay"),
        ("--mode=trian", "Did you mean train"),
        ("--train_steps=1.5", "train_steps must be a whole number"),
        ("--train_batch_size=0", "at least 1"),
        ("--base_learning_rate=nan", "must be a number"),
        ("--resnet_depth=51", "one of 10, 14, 18"),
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


@given(st.text(alphabet="ab=,'\"[](){}:\\ \n-1*&!", max_size=25))
def test_any_override_is_parsed_or_refused(text):
    try:
        assert isinstance(SCHEMA.parse(overrides.parse(f"class_names={text}", "test")), dict)
        assert isinstance(overrides.parse(text, "test"), dict)
    except UserError as error:
        assert str(error)
