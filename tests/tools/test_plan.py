import importlib.util
import json
import os
import shutil

import jax
import pytest
from hypothesis import given
from hypothesis import strategies as st

from resnet.common.base.errors import UserError
from resnet.settings.params import Params
from resnet.tools import cloud
from resnet.tools.cloud_tools import estimate, tpu_compiler, tpu_types
from resnet.tools.cloud_tools.prices import Prices
from resnet.tools.cloud_tools.tpu_compiler import StepCost
from tests import helpers

SMALL = {"resnet_depth": 10, "width_multiplier": 0.125, "image_size": 32, "num_label_classes": 8}


def plan(capsys, *more, **values):
    cloud.run(["plan", "--json", *more, *helpers.flags(**values)])
    return json.loads(capsys.readouterr().out)


def test_a_small_network_goes_through_the_real_tpu_compiler_once(capsys, monkeypatch):
    if not importlib.util.find_spec("libtpu"):
        pytest.skip("libtpu is not installed: it is in the extra `plan`")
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
    monkeypatch.setattr(tpu_compiler.TpuCompiler, "_compile", None)
    larger = plan(capsys, **values | {"tpu_type": "v2-32", "train_batch_size": 256})
    assert larger["estimate"]["images_per_sec"] == pytest.approx(4 * found["estimate"]["images_per_sec"], rel=1e-3)


@pytest.mark.slow
def test_the_steps_that_are_written_for_a_tpu_compile_for_a_cpu(capsys, monkeypatch):
    """It needs no libtpu, and catches an op or a dynamic shape that XLA refuses on any device."""
    monkeypatch.setattr(os, "environ", dict(os.environ))
    from resnet.tools.cloud_tools import compile_step

    counted = []

    def on_the_cpu(self, program, tpu):
        assert ("xbf16>" in program.text, "all_reduce" in program.text) == (True, not counted)
        found = compile_step.compile_and_measure(program, jax.devices())
        counted.append(found["flops"])
        return StepCost(True, **found)

    monkeypatch.setattr(tpu_compiler, "_PRINT_VERSIONS", "print('cpu')")
    monkeypatch.setattr(tpu_compiler.TpuCompiler, "_compile", on_the_cpu)
    values = SMALL | {"tpu_type": "v2-8", "train_batch_size": 64, "dropout_rate": 0.1, "moving_average_decay": 0.9}
    plan(capsys, "--eval_step", eval_batch_size=64, **values)
    training, evaluation = counted
    assert 2 < training / evaluation < 5


def test_a_batch_that_does_not_fit_gets_parts_that_the_compiler_has_passed(capsys, monkeypatch):
    def cost(self, params, tpu):
        gigabytes = params.train_batch_size / 8 / params.grad_accum_steps / 20
        if gigabytes < 7.48:
            return StepCost(True, gigabytes * 2**30, 1e12, 1e10)
        return tpu_compiler.cost_from_error(
            f"RESOURCE_EXHAUSTED: Ran out of memory in memory space hbm. Used {gigabytes}G of 7.48G hbm."
        )

    monkeypatch.setattr(tpu_compiler, "_PRINT_VERSIONS", "print(1)")
    monkeypatch.setattr(tpu_compiler.TpuCompiler, "cost", cost)
    found = plan(capsys, tpu_type="v2-8", train_batch_size=8192, **SMALL)
    assert (found["compiled"], found["fits"], found["memory_needed_bytes"]) == (True, False, round(51.2 * 2**30))
    assert (found["suggestion"]["grad_accum_steps"], found["suggestion"]["train_batch_size"]) == (8, 1024)


def test_without_the_extra_types_are_compared_by_arithmetic_at_the_users_prices(capsys, tmp_path, monkeypatch):
    monkeypatch.setattr(tpu_compiler, "_PRINT_VERSIONS", "raise ImportError")
    prices = helpers.write(tmp_path / "prices.yaml", "v5e_spot: 1e-1")
    old, new = plan(capsys, tpu_type="v2-8,v5e-16", prices=prices, **SMALL)["plans"]
    assert (old["compiled"], new["tpu_type"], new["hosts"]) == (False, "v5litepod-16", 4)
    assert 'pip install ".[plan]"' in old["notes"][-1]
    assert old["estimate"]["dollars"]["on_demand"] == pytest.approx(4.5 * old["estimate"]["hours"])
    assert new["estimate"]["dollars"]["spot"] == pytest.approx(1.6 * new["estimate"]["hours"])
    cloud.run(["plan", "--tpu_type=v2-8", "--tpu_type=v6e-8", *helpers.flags(**SMALL)])
    assert capsys.readouterr().out.count("  arithmetic  yes") == 2


def test_a_steps_time_is_its_arithmetic_plus_its_traffic():
    """On one of a v2 chip's two cores, each of these takes a second."""
    rate = estimate.images_per_second(StepCost(True, 0, 22.5e12, 300e9), Params(), tpu_types.parse("v2-8"))
    assert rate == pytest.approx(1024 / (1.32 * 2))


@pytest.mark.slow
def test_our_own_count_of_resnet_50_gives_the_compilers_work_and_a_rate_that_it_was_not_fitted_to():
    """libtpu 0.0.42.1 gave the first two. The estimate's factor is from the v2-8; Flax published the v3-8's 8,100."""
    tpu = tpu_types.parse("v3-8")
    needs = tpu_compiler.cost_by_arithmetic(Params(), tpu)
    assert (needs.flops, needs.traffic) == pytest.approx((3.08e12, 34.1e9), rel=0.05)
    assert 0.7 < estimate.images_per_second(needs, Params(), tpu) / 8100 < 0.85


def test_a_change_in_any_package_outdates_the_cached_plans(tmp_path):
    for name in ("resnet", "common", "tools"):
        shutil.copytree(helpers.ROOT / name, tmp_path / name, symlinks=True, ignore=shutil.ignore_patterns("*.pyc"))
    script = "from resnet.tools.cloud_tools import tpu_compiler; print(tpu_compiler._source_digest())"
    digests = [helpers.python("-c", script, cwd=tmp_path).stdout]
    for file in ("resnet/models/layers.py", "common/estimator/step.py"):
        helpers.write(tmp_path / file, (tmp_path / file).read_text() + "\n")
        digests.append(helpers.python("-c", script, cwd=tmp_path).stdout)
    assert len(set(filter(None, digests))) == 3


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
