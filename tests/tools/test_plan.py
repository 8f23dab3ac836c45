import importlib.util
import json
import os
import subprocess
import sys

import pytest
from hypothesis import given
from hypothesis import strategies as st

from resnet.common.base.errors import UserError
from resnet.settings.params import Params
from resnet.tools import cloud
from resnet.tools.cloud_tools import estimate, tpu_compiler, tpu_types
from resnet.tools.cloud_tools.estimate import Prices
from resnet.tools.cloud_tools.tpu_compiler import Needs
from tests import helpers

pytestmark = pytest.mark.isolated
SMALL = {"resnet_depth": 10, "width_multiplier": 0.125, "image_size": 32, "num_label_classes": 8}


def plan(capsys, *more, **values):
    cloud.run(["plan", "--json", *more, *helpers.flags(**values)])
    return json.loads(capsys.readouterr().out)


def test_a_small_network_goes_through_the_real_tpu_compiler_once(capsys, monkeypatch):
    if not importlib.util.find_spec("libtpu"):
        stop = pytest.skip if os.environ.get("RESNET_TESTS_WITHOUT_LIBTPU") else helpers.unavailable
        stop("libtpu is not installed")
    values = SMALL | {"tpu_type": "v2-8", "train_batch_size": 64, "dropout_rate": 0.1, "moving_average_decay": 0.9}
    found = plan(capsys, "--eval_step", eval_batch_size=64, **values)
    assert (found["compiled"], found["fits"], found["compile_error"], found["evaluation"]["fits"]) == (
        True,
        True,
        None,
        True,
    )
    counted = plan(capsys, "--nocompile", **values)
    assert found["estimate"]["flops_per_replica"] == pytest.approx(counted["estimate"]["flops_per_replica"], rel=0.5)
    monkeypatch.setattr(tpu_compiler.Compiler, "_run", None)
    larger = plan(capsys, **values | {"tpu_type": "v2-32", "train_batch_size": 256})
    assert larger["estimate"]["images_per_sec"] == pytest.approx(4 * found["estimate"]["images_per_sec"], rel=1e-3)


def test_the_steps_that_are_written_for_a_tpu_compile_for_a_cpu(capsys, monkeypatch):
    """It needs no libtpu, and catches an op or a dynamic shape that XLA refuses on any device."""
    script = (
        "import sys; from resnet.tools import stablehlo; function, inputs = stablehlo.as_function(sys.stdin.read());"
        "print(function.lower(*inputs).compile().cost_analysis()['flops'])"
    )
    counted = []

    def on_the_cpu(self, text, tpu):
        assert "xbf16>" in text
        options = {"env": os.environ | {"JAX_PLATFORMS": "cpu"}, "stdout": subprocess.PIPE, "text": True}
        counted.append(float(subprocess.run([sys.executable, "-c", script], input=text, check=True, **options).stdout))
        return Needs(True, 1, counted[-1], 1)

    monkeypatch.setattr(tpu_compiler, "_VERSIONS", "print('cpu')")
    monkeypatch.setattr(tpu_compiler.Compiler, "_run", on_the_cpu)
    values = SMALL | {"tpu_type": "v2-8", "train_batch_size": 64, "dropout_rate": 0.1, "moving_average_decay": 0.9}
    plan(capsys, "--eval_step", eval_batch_size=64, **values)
    training, evaluation = counted
    assert 2 < training / evaluation < 5


def test_a_batch_that_does_not_fit_gets_parts_that_the_compiler_has_passed(capsys, monkeypatch):
    def needs(self, params, tpu):
        gigabytes = params.train_batch_size / 8 / params.grad_accum_steps / 20
        if gigabytes < 7.48:
            return Needs(True, gigabytes * 2**30, 1e12, 1e10)
        return tpu_compiler.from_error(
            f"RESOURCE_EXHAUSTED: Ran out of memory in memory space hbm. Used {gigabytes}G of 7.48G hbm."
        )

    monkeypatch.setattr(tpu_compiler, "_VERSIONS", "print(1)")
    monkeypatch.setattr(tpu_compiler.Compiler, "needs", needs)
    found = plan(capsys, tpu_type="v2-8", train_batch_size=8192, **SMALL)
    assert (found["compiled"], found["fits"], found["memory_needed_bytes"]) == (True, False, round(51.2 * 2**30))
    assert (found["suggestion"]["grad_accum_steps"], found["suggestion"]["train_batch_size"]) == (8, 1024)


def test_without_the_extra_types_are_compared_by_arithmetic_at_the_users_prices(capsys, tmp_path, monkeypatch):
    monkeypatch.setattr(tpu_compiler, "_VERSIONS", "raise ImportError")
    prices = helpers.write(tmp_path / "prices.yaml", "v5e_spot: 1e-1")
    old, new = plan(capsys, tpu_type="v2-8,v5e-16", prices=prices, **SMALL)["plans"]
    assert (old["compiled"], new["tpu_type"], new["hosts"]) == (False, "v5litepod-16", 4)
    assert 'pip install ".[plan]"' in old["notes"][-1]
    assert old["estimate"]["dollars"]["on_demand"] == pytest.approx(4.5 * old["estimate"]["hours"])
    assert new["estimate"]["dollars"]["spot"] == pytest.approx(1.6 * new["estimate"]["hours"])
    cloud.run(["plan", "--tpu_type=v2-8", "--tpu_type=v6e-8", *helpers.flags(**SMALL)])
    assert capsys.readouterr().out.count("  arithmetic  yes") == 2


@pytest.mark.parametrize(("name", "flops", "traffic"), [("v2-8", 3.08e12, 34.1e9), ("v3-8", 3.08e12, 34.1e9)])
def test_resnet_50s_compiled_work_gives_the_published_rates(name, flops, traffic):
    rate = estimate.images_per_second(Needs(True, 0, flops, traffic), Params(), tpu_types.parse(name))
    assert rate == pytest.approx(estimate.PUBLISHED[name], rel=0.3)


@given(st.text("v23456elitpod-018 ", max_size=12) | st.from_regex(r"v(2|4|5e|5p|6e|5litepod)-\d{1,3}", fullmatch=True))
def test_a_tpu_type_is_refused_or_read_back_from_its_own_name(text):
    try:
        tpu = tpu_types.parse(text)
    except UserError:
        return
    assert tpu_types.parse(tpu.name) == tpu
    assert 1 <= tpu.hosts <= tpu.chips <= tpu.replicas


@pytest.mark.parametrize(
    ("text", "message"),
    [("v2: cheap", "must be a number"), ("v2: -1", "must be a number"), ("v2spot: 1", "Did you mean v2_spot")],
)
def test_a_mistake_in_the_prices_is_named(text, message, tmp_path):
    with pytest.raises(UserError, match=message):
        Prices(str(helpers.write(tmp_path / "prices.yaml", text)))
