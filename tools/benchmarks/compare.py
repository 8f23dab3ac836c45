"""Runs the trainer and its peers in turn, each in a new process, and prints their ratios.

  python tools/benchmarks/compare.py --work=train --images=PHOTOS

The peers come from `pip install ".[peers]"`, here or in the environment of --peer_python.
"""

import ctypes.util
import dataclasses
import json
import os
import statistics
import subprocess
import sys
import tempfile
from collections.abc import Mapping, Sequence

if not __package__:  # Run as a script.
    sys.path[0] = os.path.dirname(os.path.dirname(os.path.dirname(os.path.realpath(__file__))))

import resnet
from resnet import conversion, image_folders
from resnet.common import command_line, console, files, machine
from resnet.common.errors import UserError, run_command
from resnet.common.settings import Schema, Scope, setting

_ANY = Scope.COMMAND


@dataclasses.dataclass(frozen=True)
class Flags:
    work: str = setting(
        "train",
        _ANY,
        "Training against timm, the input pipeline against torchvision, or peak memory at two data sizes.",
        choices=("train", "input", "memory"),
    )
    images: str = setting("", _ANY, "JPEG files in class folders, or with a labels.csv.")
    resnet_depth: int = setting(50, _ANY, "Layers.", choices=(18, 34, 50, 101, 152))
    image_size: int = setting(224, _ANY, "Side of the network's input.", at_least=8)
    batch_size: int = setting(16, _ANY, "Images per step.", at_least=2)
    steps: int | None = setting(None, _ANY, "Measured steps or batches in each run.", auto="from the work", at_least=1)
    rounds: int = setting(3, _ANY, "Runs of each contender.", at_least=1)
    peers: bool = setting(True, _ANY, "Run the peers too.")
    peer_python: str = setting("", _ANY, "The Python that has the peers.", auto="this one")


@dataclasses.dataclass(frozen=True)
class Contender:
    command: Sequence[str]
    environment: Mapping[str, str] = dataclasses.field(default_factory=dict)

    def measure(self) -> float:
        environment = {**_ENVIRONMENT, **self.environment}
        result = subprocess.run(self.command, env=environment, capture_output=True, text=True, check=False)
        if result.returncode:
            raise UserError(f"{' '.join(self.command)} failed:\n{result.stderr[-1500:]}")
        return float(json.loads(result.stdout.splitlines()[-1]))


_ENVIRONMENT = dict(os.environ)  # Before this process tunes TensorFlow for itself.


def _ours(flags: Flags, warmup: int, steps: int, data_dir: str, *more: str) -> Contender:
    command = [sys.executable, "-m", "resnet.tools.benchmarks.ours", flags.work, str(warmup), str(steps)]
    command += [f"--data_dir={data_dir}", f"--resnet_depth={flags.resnet_depth}", f"--image_size={flags.image_size}"]
    command += [f"--train_batch_size={flags.batch_size}", "--min_crop_area=0.08", *more]
    return Contender(command, {"PYTHONPATH": os.path.dirname(os.path.dirname(resnet.__file__))})


def _peer(flags: Flags, mode: str, warmup: int, steps: int, **environment: str) -> Contender:
    values = {"depth": flags.resnet_depth, "size": flags.image_size, "batch": flags.batch_size}
    values |= {"warmup": warmup, "steps": steps, "workers": machine.cores()}
    script = os.path.join(os.path.dirname(__file__), "peers.py")
    arguments = [mode, f"--images={flags.images}", *(f"--{name}={value}" for name, value in values.items())]
    return Contender([flags.peer_python or sys.executable, script, *arguments], environment)


def _linked_copies(records: str, folder: str, copies: int) -> str:
    """A data set `copies` times as large, made of links to the same shards."""
    os.makedirs(folder)
    for name in filter(conversion.SHARD_NAME.fullmatch, os.listdir(records)):
        for copy in range(copies):
            os.link(os.path.join(records, name), os.path.join(folder, f"{name}-copy{copy}.tfrec"))
    return folder


def _contenders(flags: Flags, records: str, scratch: str) -> dict[str, Contender]:
    if flags.work == "memory":
        more = ("--nouse_cache", "--num_eval_images=256", "--steps_per_eval=1000000")
        folders = {f"data x{n}": _linked_copies(records, os.path.join(scratch, f"x{n}"), n) for n in (1, 10)}
        run_dir = f"--model_dir={os.path.join(scratch, 'run')}"
        return {name: _ours(flags, 0, flags.steps or 30, folder, run_dir, *more) for name, folder in folders.items()}
    if flags.work == "input":
        warmup, steps = 256 // flags.batch_size + 1, flags.steps or 6000 // flags.batch_size
        basic = _ours(flags, warmup, steps // 3 + 1, records, "--mode=train", "--input_pipeline=basic")
        ours = {"optimized": _ours(flags, warmup, steps, records, "--mode=train"), "basic": basic}
        return ours | ({"torchvision": _peer(flags, "loader", warmup, steps // 2 + 1)} if flags.peers else {})
    warmup, steps = 2, flags.steps or 7
    peers = {f"timm {mode}": _peer(flags, mode, warmup, steps) for mode in ("eager", "channels_last", "compiled")}
    if tcmalloc := ctypes.util.find_library("tcmalloc_minimal"):
        for mode in ("channels_last", "compiled"):
            peers[f"timm {mode}, tcmalloc"] = _peer(flags, mode, warmup, steps, LD_PRELOAD=tcmalloc)
    elif flags.peers:
        console.notice("tcmalloc is not installed, so timm is measured with the default allocator only.")
    ours = {"ours": _ours(flags, warmup, steps, records, "--mode=train", "--num_label_classes=1000")}
    return ours | (peers if flags.peers else {})


def table(figures: Mapping[str, Sequence[float]], unit: str) -> str:
    """Each ratio is the first contender's figure over this one's in the same round, since machines drift."""
    first = next(iter(figures))
    lines = [f"{'':<30}{unit:>10}   {first} / this (least to most)"]
    for name, values in figures.items():
        ratios = [ours / theirs for ours, theirs in zip(figures[first], values, strict=True)]
        spread = f"{statistics.median(ratios):.2f} ({min(ratios):.2f} to {max(ratios):.2f})"
        lines.append(f"{name:<30}{statistics.median(values):>10,.2f}   {'' if name == first else spread}")
    return "\n".join(lines)


def run(arguments: Sequence[str]) -> None:
    flags = command_line.read_params(arguments, __doc__, Schema(Flags))
    if not flags.images:
        raise UserError("--images is required. See --help.")
    with tempfile.TemporaryDirectory() as scratch:
        records = os.path.join(scratch, "records")
        rule = image_folders.SplitRule(0.1 if flags.work == "memory" else 0, 0)
        conversion.convert(image_folders.list_images(flags.images, rule), records, conversion.Options())
        contenders = _contenders(flags, records, scratch)
        figures: dict[str, list[float]] = {name: [] for name in contenders}
        for number in range(1, flags.rounds + 1):
            for name, contender in contenders.items():
                files.remove(os.path.join(scratch, "run"))
                figures[name].append(contender.measure())
                console.info(f"Round {number}, {name}: {figures[name][-1]:,.2f}")
    console.info(table(figures, "peak GB" if flags.work == "memory" else "images/s"))


if __name__ == "__main__":
    run_command(lambda: run(sys.argv[1:]))
