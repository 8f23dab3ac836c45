"""The wheel, and the demo run from it."""

import os
import re
import shutil
import subprocess
import sys
import zipfile

import pytest

from tests import helpers


@pytest.mark.slow
def test_the_demo_runs_from_a_wheel_outside_the_checkout(tmp_path):
    """RESNET_TEST_OLDEST_PYTHON may be of another TensorFlow, so that one demo tries both that and the wheel."""
    junk = shutil.ignore_patterns(".*", "__pycache__", "build", "dist", "runs", "*.egg-info")
    source = shutil.copytree(helpers.ROOT, tmp_path / "source", symlinks=True, ignore=junk)
    built = helpers.python("-m", "build", "--wheel", "--no-isolation", "--outdir", tmp_path, source)
    assert built.returncode == 0, built.stderr
    with zipfile.ZipFile(next(tmp_path.glob("resnet_trainer-*.whl"))) as wheel:
        assert {name.partition("/")[0] for name in wheel.namelist() if ".dist-info" not in name} == {"resnet"}
        packaged = {name for name in wheel.namelist() if ".dist-info" not in name}
        wheel.extractall(tmp_path / "site")
    wanted = (path for name in ("resnet", "common", "tools", "configs") for path in (source / name).rglob("*.*"))
    assert packaged == {f"resnet/{path.relative_to(source)}".replace("resnet/resnet/", "resnet/") for path in wanted}
    shutil.rmtree(source)
    environment = {name: value for name, value in os.environ.items() if not name.startswith("TF_")}
    command = [os.environ.get("RESNET_TEST_OLDEST_PYTHON", sys.executable), "-m", "resnet.tools.demo"]
    environment["PYTHONPATH"] = str(tmp_path / "site")
    demo = subprocess.run(command, cwd=tmp_path, env=environment, capture_output=True, text=True, timeout=400)
    assert (demo.returncode, demo.stderr) == (0, "")
    assert float(re.search(r"Accuracy: ([\d.]+)%", demo.stdout).group(1)) > 90
    assert "Its outputs are in runs/demo" in demo.stdout
    assert (tmp_path / "runs" / "demo" / "export" / "1" / "saved_model.pb").exists()


def test_requirements_cover_the_wheels_dependencies():
    listed = set((helpers.ROOT / "requirements.txt").read_text().splitlines())
    block = re.search(r"\ndependencies = \[(.*?)\n\]", (helpers.ROOT / "pyproject.toml").read_text(), re.DOTALL).group(
        1
    )
    assert set(re.findall(r'"(.+)"', block)) <= listed


def test_a_checkout_without_symlinks_works(tmp_path):
    for name in ("resnet", "common", "tools", "configs"):
        links = shutil.ignore_patterns("common", "tools", "configs")
        shutil.copytree(helpers.ROOT / name, tmp_path / name, ignore=links)
    for script in (
        "resnet/resnet_main.py",
        "tools/datasets/imagenet_to_gcs.py",
        "tools/demo.py",
        "tools/cloud.py",
        "tools/serve.py",
        "tools/report.py",
    ):
        assert "--" in helpers.python(script, "--help", cwd=tmp_path).stdout
