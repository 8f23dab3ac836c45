"""Inspection images: the brighter, the worse. Those of the line `b` have noisy labels."""

import shutil

import numpy as np
import pytest

from tests import helpers
from tests.search.conftest import dinov2  # noqa: F401 - it is a fixture

RECIPE = {
    "train_steps": 60,
    "steps_per_eval": 60,
    "optimizer": "adamw",
    "base_learning_rate": 0.5,
    "random_crop": False,
}
RECIPE |= {"bn_refresh_batches": 2}


def write_parts(root, count, seed):
    """Writes class folders, and parts.csv with each image's class, line, and two numbers."""
    random = np.random.default_rng(seed)
    rows = ["file;label;line;price;wear"]
    for number in range(count):
        wear = random.uniform()
        line = "ab"[number % 3 == 0]
        label = "bad" if wear + random.normal(0, 1.0 if line == "b" else 0.05) > 0.5 else "good"
        colour = (40 + 170 * wear, 120, 210 - 170 * wear)
        helpers.write(
            root / label / f"{number}.jpg", helpers.encoded(helpers.picture(colour, [seed, number], (20, 20)))
        )
        numbers = f"{5e6 - 3e6 * wear:.2f};{wear:.4f}".replace(".", ",")
        rows.append(f"{label}/{number}.jpg;{label};{line};{numbers}")
    helpers.write(root / "parts.csv", "\n".join(rows))


@pytest.fixture(scope="session")
def parts(built_once):
    return built_once("parts", lambda root: write_parts(root, 400, seed=0))


@pytest.fixture(scope="session")
def hold_out(built_once):
    return built_once("hold_out", lambda root: write_parts(root, 150, seed=1))


@pytest.fixture(scope="session")
def inspector(parts, built_once):
    """A finished run on `parts`, with half of them held out for validation."""

    def train(root):
        helpers.train_small(parts, root / "run", validation_split=0.5, slice_column="line", **RECIPE)

    return built_once("inspector", train) / "run"


@pytest.fixture
def run_dir(inspector, tmp_path):
    return shutil.copytree(inspector, tmp_path / "run")
