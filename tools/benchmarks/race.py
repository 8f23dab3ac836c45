"""Time to accuracy: one of our recipes against timm's fine-tuning loop, each as a whole command on the same split."""

import importlib
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Mapping, Sequence

from resnet import image_folders
from resnet.common import console
from resnet.common.errors import UserError
from resnet.tools.benchmarks import turns

PEER_TARGET = 0.9


def _timed(command: Sequence[str], environment: Mapping[str, str]) -> tuple[float, str]:
    started = time.perf_counter()
    result = subprocess.run(command, env=environment, capture_output=True, text=True, check=False)
    if result.returncode:
        raise UserError(f"This failed: {' '.join(command)}\n{result.stderr[-2000:]}")
    return time.perf_counter() - started, result.stdout


def _ours(images: str, recipe: str, seed: int, environment: Mapping[str, str]) -> tuple[float, float]:
    """The cache is empty, so the time includes converting the images."""
    with tempfile.TemporaryDirectory() as folder:
        environment = {**environment, "RESNET_CACHE_DIR": os.path.join(folder, "cache"), "PYTHONPATH": turns.ROOT}
        flags = [f"--config_file={recipe}", f"--data_dir={images}", f"--model_dir={folder}/run", f"--seed={seed}"]
        seconds, _ = _timed([sys.executable, "-m", "resnet.resnet_main", *flags], environment)
        with open(os.path.join(folder, "run", "eval_results.json")) as file:
            return seconds, json.load(file)["top_1_accuracy"]


def _peer(images: str, python: str, seed: int, environment: Mapping[str, str]) -> tuple[float, float]:
    listing = image_folders.list_images(images, image_folders.SplitRule(0.1, 0.1, 0))
    splits = {
        split: [(os.path.join(listing.root, path), listing.class_names.index(name)) for path, name in found.items()]
        for split, found in listing.splits.items()
    }
    with tempfile.NamedTemporaryFile("w", suffix=".json") as file:
        json.dump(splits, file)
        file.flush()
        script = os.path.join(os.path.dirname(__file__), "peer_fine_tuning.py")
        seconds, output = _timed([python, script, file.name, str(PEER_TARGET), str(seed)], environment)
    console.info(output.strip())
    return seconds, float(output.split()[-1])


def run(images: str, recipe: str, peer_python: str | None, rounds: int, environment: Mapping[str, str]) -> str:
    """Returns the verdict. Start weights should be in the hub's cache already, or the first round downloads them."""
    recipe = recipe or os.path.join(
        next(iter(importlib.import_module("resnet.configs").__path__)), "finetune_fast.yaml"
    )
    lines, ratios = [], []
    for seed in range(rounds):
        seconds, accuracy = _ours(images, recipe, seed, environment)
        lines.append(f"ours: {accuracy:.1%} in {seconds:.0f} s")
        if peer_python:
            peer_seconds, peer_accuracy = _peer(images, peer_python, seed, environment)
            short = "" if peer_accuracy >= PEER_TARGET else f", short of {PEER_TARGET:.0%}"
            lines.append(f"timm: {peer_accuracy:.1%} in {peer_seconds:.0f} s{short}")
            ratios.append(seconds / peer_seconds)
    if ratios:
        lines.append(f"our time / timm's: {statistics.median(ratios):.2f} ({min(ratios):.2f} to {max(ratios):.2f})")
    return "\n".join(lines)
