"""The wheel, and the demo run from it."""

import os
import re
import shutil
import subprocess
import sys
import zipfile

import pytest

from tests import helpers

SOURCE_FOLDERS = ("resnet", "common", "tools", "configs")
TIME_LIMIT = re.compile(r"--time_limit=\w+")


def files_to_ship(source):
    """Returns the names that a checkout's files should have in the wheel."""
    names = set()
    for folder in SOURCE_FOLDERS:
        for path in (source / folder).rglob("*.*"):
            if not path.is_relative_to(source / "tools" / "benchmarks"):
                root = source / "resnet" if folder == "resnet" else source
                names.add(f"resnet/{path.relative_to(root)}")
    return names


@pytest.fixture(scope="module")
def installed(tmp_path_factory):
    """Returns the folder into which a new wheel was unpacked, and the names that it should hold."""
    folder = tmp_path_factory.mktemp("wheel")
    junk = shutil.ignore_patterns(".*", "__pycache__", "build", "dist", "runs", "*.egg-info")
    source = shutil.copytree(helpers.ROOT, folder / "source", symlinks=True, ignore=junk)
    expected = files_to_ship(source)
    built = helpers.python("-m", "build", "--wheel", "--no-isolation", "--outdir", folder, source)
    assert built.returncode == 0, built.stderr
    shutil.rmtree(source)
    [wheel_path] = folder.glob("resnet_trainer-*.whl")
    with zipfile.ZipFile(wheel_path) as wheel:
        wheel.extractall(folder / "site", [name for name in wheel.namelist() if ".dist-info" not in name])
    return folder / "site", expected


@pytest.mark.slow
def test_the_wheel_has_every_file_but_the_benchmarks_and_imports_none_of_those(installed):
    site, expected = installed
    assert {str(path.relative_to(site)) for path in site.rglob("*.*") if path.suffix != ".pyc"} == expected
    assert not (site / "resnet" / "tools" / "benchmarks").exists()
    imports_them = re.compile(r"tools\.benchmarks|import .*\bbenchmarks\b")
    assert [path for path in site.rglob("*.py") if imports_them.search(path.read_text())] == []


@pytest.mark.slow
def test_the_demo_runs_from_a_wheel_outside_the_checkout(installed, tmp_path):
    """RESNET_TEST_OLDEST_PYTHON may be of another TensorFlow, so that one demo tries both that and the wheel."""
    site, _ = installed
    with (site / "resnet" / "configs" / "demo.yaml").open("a") as recipe:
        recipe.write("width_multiplier: 0.25\n")  # It learns as well, with a sixteenth of the arithmetic.
    environment = {name: value for name, value in os.environ.items() if not name.startswith("TF_")}
    environment["PYTHONPATH"] = str(site)
    command = [os.environ.get("RESNET_TEST_OLDEST_PYTHON", sys.executable), "-m", "resnet.tools.demo"]
    demo = subprocess.run(command, cwd=tmp_path, env=environment, capture_output=True, text=True, timeout=400)
    assert (demo.returncode, demo.stderr) == (0, "")
    assert float(re.search(r"Accuracy: ([\d.]+)%", demo.stdout).group(1)) > 90
    assert "Its outputs are in runs/demo" in demo.stdout
    assert (tmp_path / "runs" / "demo" / "export" / "1" / "saved_model.pb").exists()

    readme = (helpers.ROOT / "README.md").read_text()
    assert TIME_LIMIT.search(demo.stdout).group() == TIME_LIMIT.search(readme).group()


def test_requirements_cover_the_wheels_dependencies():
    requirements = set((helpers.ROOT / "requirements.txt").read_text().splitlines())
    pyproject = (helpers.ROOT / "pyproject.toml").read_text()
    dependencies = re.search(r"\ndependencies = \[(.*?)\n\]", pyproject, re.DOTALL).group(1)
    assert set(re.findall(r'"(.+)"', dependencies)) <= requirements


def test_a_checkout_without_symlinks_works(tmp_path):
    links = shutil.ignore_patterns("common", "tools", "configs")
    for name in SOURCE_FOLDERS:
        shutil.copytree(helpers.ROOT / name, tmp_path / name, ignore=links)
    for script in (
        "resnet/resnet_main.py",
        "tools/benchmarks/compare.py",
        "tools/datasets/imagenet_to_gcs.py",
        "tools/demo.py",
        "tools/cloud.py",
        "tools/serve.py",
        "tools/report.py",
    ):
        assert "--" in helpers.python(script, "--help", cwd=tmp_path).stdout
