"""Times whole commands from outside: the race to accuracy, the input lesson, start-up, and growth with the data."""

import dataclasses
import io
import json
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Sequence

import numpy as np
from PIL import Image

from resnet.common.base import console, runtime
from resnet.common.storage import files
from resnet.datasets.folders.listing import list_images
from resnet.datasets.splits.splitting import SplitRule
from resnet.settings import precedence
from resnet.tools.benchmarks import turns

_LIGHT = ("--resnet_depth=10", "--width_multiplier=0.125", "--image_size=32", "--train_batch_size=64")
_HEAVY = ("--resnet_depth=50", "--image_size=224", "--train_batch_size=16")
_SCALE_IMAGES, _SCALE_CLASSES, _SCALE_SHARDS = 3000, 100, 100


@dataclasses.dataclass(frozen=True)
class Timed:
    seconds: float
    to_first_step: float | None
    gigabytes: float


def timed(module: str, flags: Sequence[str], cache: str) -> Timed:
    environment = turns.ENVIRONMENT | {"PYTHONPATH": turns.ROOT, "RESNET_CACHE_DIR": cache}
    command, started, first = [sys.executable, "-m", f"resnet.{module}", *flags], time.perf_counter(), None
    with subprocess.Popen(command, env=environment, stdout=subprocess.PIPE, text=True) as process:
        for line in process.stdout or ():
            if first is None and line.startswith("Training: 1/"):
                first = time.perf_counter() - started
        _, status, usage = os.wait4(process.pid, 0)
    if status:
        raise ChildProcessError(f"This failed: {' '.join(command)}")
    return Timed(
        time.perf_counter() - started, first, usage.ru_maxrss * (1 if sys.platform == "darwin" else 1024) / 1e9
    )


def _peers_race(images: str, python: str, seed: int, folder: str) -> tuple[float, float]:
    listing = list_images(images, SplitRule())
    splits = {
        split: [(os.path.join(listing.root, path), listing.class_names.index(name)) for path, name in found.items()]
        for split, found in listing.splits.items()
    }
    files.write_text(f"{folder}/splits.json", json.dumps(splits))
    command = [python, turns.PEERS, "fine_tune", f"--images={folder}/splits.json", f"--seed={seed}"]
    started = time.perf_counter()
    console.info(output := subprocess.check_output(command, env=turns.ENVIRONMENT, text=True).strip())
    return time.perf_counter() - started, float(output.split()[-1])


def race(images: str, recipe: str, peer_python: str | None, rounds: int) -> str:
    """A recipe against timm's loop to 90%, on one split. Our cache is empty, so our time includes the conversion."""
    lines, ratios, recipe = [], [], recipe or precedence.recipe_path("finetune_fast")
    for seed in range(rounds):
        with tempfile.TemporaryDirectory() as folder:
            flags = [f"--config_file={recipe}", f"--data_dir={images}", f"--model_dir={folder}/run", f"--seed={seed}"]
            seconds = timed("resnet_main", flags, folder).seconds
            accuracy = json.loads(files.read_bytes(f"{folder}/run/eval_results.json"))["top_1_accuracy"]
            lines.append(f"ours: {accuracy:.1%} in {seconds:.0f} s")
            if peer_python:
                peer_seconds, accuracy = _peers_race(images, peer_python, seed, folder)
                lines.append(f"timm: {accuracy:.1%} in {peer_seconds:.0f} s")
                ratios.append(seconds / peer_seconds)
    return "\n".join(lines + ([f"our time / timm's: {turns.spread(ratios)}"] if ratios else []))


def lesson(records: str, steps: int | None) -> str:
    """What the trainer's verdict says of each pipeline, under a light network and a heavy one."""
    cases = (
        ("a light network", _LIGHT, "basic", 80),
        ("a light network", _LIGHT, "optimized", 200),
        ("ResNet-50", _HEAVY, "basic", 8),
        ("ResNet-50", _HEAVY, "optimized", 8),
    )
    lines = [f"{'':<28}{'images/s':>9}{'waits':>8}   verdict"]
    for name, network, pipeline, own_steps in cases:
        with tempfile.TemporaryDirectory() as folder:
            flags = [*network, f"--input_pipeline={pipeline}", f"--train_steps={steps or own_steps}", "--mode=train"]
            flags += [f"--data_dir={records}", f"--model_dir={folder}", "--min_crop_area=0.08"]
            flags += ["--bn_refresh_batches=0"]
            console.info(f"Training {name} on the {pipeline} pipeline.")
            timed("resnet_main", flags, folder)
            found = json.loads(files.read_bytes(f"{folder}/verdict.json"))
        figures = f"{found['images_per_sec']:>9,.1f}{found['input_wait_fraction']:>8.2%}"
        lines.append(f"{f'{name}, {pipeline}':<28}{figures}   {found['advice']}")
    return "\n".join(lines)


def startup(rounds: int) -> str:
    seconds: dict[str, list[float]] = {"the first run, which draws and converts the images": [], "a later run": []}
    for _ in range(rounds):
        with tempfile.TemporaryDirectory() as folder:
            for number, found in enumerate(seconds.values()):
                flags = ["--data_dir=demo", f"--model_dir={folder}/{number}", "--mode=train", "--train_steps=1"]
                found.append(timed("resnet_main", [*flags, "--bn_refresh_batches=0"], folder).to_first_step or 0)
    return "\n".join(f"{name}: the first step ends after {turns.spread(found)} s" for name, found in seconds.items())


def _write_images(root: str, count: int, classes: int) -> None:
    noise, picture = np.random.default_rng(0).integers(0, 256, (64, 64, 3), np.uint8), io.BytesIO()
    Image.fromarray(noise).save(picture, "JPEG")
    for index in range(count):
        folder = os.path.join(root, f"class{index % classes}")
        os.makedirs(folder, exist_ok=True)
        with open(os.path.join(folder, f"{index}.jpg"), "wb") as file:
            file.write(picture.getvalue() + str(index).encode())  # No two alike.


def _split_shards(records: str, folder: str, count: int) -> str:
    """The same training records in `count` files, with no manifest, as other converters leave them."""
    tf, paths = runtime.tensorflow(), [os.path.join(records, name) for name in os.listdir(records) if "train-" in name]
    examples = list(tf.data.TFRecordDataset(paths).as_numpy_iterator())
    os.makedirs(folder)
    for index in range(count):
        with tf.io.TFRecordWriter(os.path.join(folder, f"train-{index:05d}-of-{count:05d}")) as writer:
            for example in examples[index::count]:
                writer.write(example)
    return folder


def scale(images: int = _SCALE_IMAGES) -> str:
    lines = [f"{'':<34}{'conversion':>12}{'to step 1':>12}{'peak':>10}"]
    with tempfile.TemporaryDirectory() as folder:

        def add(name: str, records: str, conversion: float | None) -> None:
            flags = [f"--data_dir={records}", f"--model_dir={records}-run", "--mode=train", "--train_steps=10"]
            run = timed("resnet_main", [*flags, "--resnet_depth=18", "--image_size=32"], folder)
            converted = f"{conversion:.1f} s" if conversion else ""
            lines.append(f"{name:<34}{converted:>12}{run.to_first_step:>10.1f} s{run.gigabytes:>7.2f} GB")

        sizes = ((images, _SCALE_CLASSES), (10 * images, _SCALE_CLASSES), (images, 10 * _SCALE_CLASSES))
        for number, (count, classes) in enumerate(sizes):
            source, records = f"{folder}/images{number}", f"{folder}/records{number}"
            _write_images(source, count, classes)
            flags = [f"--raw_data_dir={source}", f"--local_scratch_dir={records}"]
            conversion = timed("tools.datasets.imagenet_to_gcs", flags, folder)
            add(f"{count:,} images, {classes:,} classes", records, conversion.seconds)
        for shards in (_SCALE_SHARDS, 10 * _SCALE_SHARDS):
            records = _split_shards(f"{folder}/records0", f"{folder}/in{shards}", shards)
            add(f"{shards:,} shards, not yet counted", records, None)
    return "\n".join(lines)
