"""Runs the trainer and its peers in short turns, and prints their ratios.

  python tools/benchmarks/compare.py --work=train --images=PHOTOS

The peers come from `pip install ".[peers]"`, here or in the environment of --peer_python. All contenders
stay in memory between their turns, which for ResNet-50 takes about 16 GB.
"""

import ctypes.util
import dataclasses
import os
import sys
import tempfile
from collections.abc import Sequence

if not __package__:  # Run as a script.
    sys.path[0] = os.path.dirname(os.path.dirname(os.path.dirname(os.path.realpath(__file__))))

from resnet.common.base import console, machine, runtime
from resnet.common.base.errors import UserError, run_command
from resnet.common.config import command_line
from resnet.common.config.schema import Group, Schema, setting
from resnet.datasets.convert import conversion
from resnet.datasets.folders import listing
from resnet.datasets.splits.splitting import SplitRule
from resnet.inference import exports
from resnet.tools.benchmarks import turns, whole_commands
from resnet.tools.benchmarks.turns import Contender

_OURS = (sys.executable, "-m", "resnet.tools.benchmarks.ours")
_TIMED_FORMATS = "saved_model,litert,litert_float16,litert_int8,onnx"
_AUGMENTATIONS = (
    *("augment_name=randaugment", "augment_name=autoaugment", "augment_name=randaugment_timm", "color_jitter=0.4"),
    *("random_erasing=1", "random_shift=8", "mixup_alpha=0.2", "cutmix_alpha=1"),
)


@dataclasses.dataclass(frozen=True)
class Flags(Group):
    work: str = setting(
        "train",
        "Training against timm; the input pipeline against torchvision; what each augmentation costs it; peak memory "
        "at three data sizes; the race of a recipe and timm's fine-tuning loop to an accurate model; the lesson of the "
        "two pipelines; the stages of a TPU's input that are serial; "
        "the time to the first step; growth with ten times the images, shards and classes; "
        "each export's latency against ONNX Runtime; or predict on a folder against timm.",
        choices=(
            *("train", "input", "augment", "memory", "race", "lesson", "serial"),
            *("startup", "scale", "latency", "predict"),
        ),
    )
    images: str = setting("", "JPEG files in class folders, or with a labels.csv.")
    resnet_depth: int = setting(50, "Layers.", choices=(18, 34, 50, 101, 152))
    image_size: int = setting(224, "Side of the network's input.", at_least=8)
    batch_size: int = setting(16, "Images per step.", at_least=2)
    precision: str = setting("float32", "Of training, on both sides.", choices=("float32", "bfloat16"))
    steps: int | None = setting(None, "Measured steps or batches in each turn.", auto="from the work", at_least=1)
    rounds: int | None = setting(
        None, "Turns of each contender.", auto="15; 3 for start-up; 1 for memory and the race", at_least=1
    )
    max_short_side: int | None = setting(None, "Shrink our records, as the converter can.", at_least=8)
    recipe: str = setting("", "Our side of the race.", auto="configs/finetune_fast.yaml")
    peers: bool = setting(True, "Run the peers too.")
    peer_python: str = setting("", "The Python that has the peers.", auto="this one")


def _ours(flags: Flags, warmup: int, steps: int, data_dir: str, *more: str) -> Contender:
    command = [*_OURS, flags.work, str(warmup)]
    command += [f"--data_dir={data_dir}", f"--resnet_depth={flags.resnet_depth}", f"--image_size={flags.image_size}"]
    command += [f"--train_batch_size={flags.batch_size}", "--min_crop_area=0.08", *more]
    command += [f"--precision={flags.precision}"]
    return Contender(command, steps, {"PYTHONPATH": turns.ROOT})


def _peer(flags: Flags, mode: str, warmup: int, steps: int, **environment: str) -> Contender:
    values: dict[str, object] = {"depth": flags.resnet_depth, "size": flags.image_size, "batch": flags.batch_size}
    values |= {"warmup": warmup, "workers": machine.cores(), "precision": flags.precision}
    arguments = [mode, f"--images={flags.images}", *(f"--{name}={value}" for name, value in values.items())]
    return Contender([flags.peer_python or sys.executable, turns.PEERS, *arguments], steps, environment)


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
        folders = {f"data x{n}": _linked_copies(records, os.path.join(scratch, f"x{n}"), n) for n in (1, 10, 100)}
        return {name: _ours(flags, 0, flags.steps or 30, folder, *more) for name, folder in folders.items()}
    if flags.work == "augment":
        warmup, steps = 4 * machine.cores(), flags.steps or 800 // flags.batch_size
        methods = {"plain": [], **{method: [f"--{method}"] for method in _AUGMENTATIONS}}
        return {name: _ours(flags, warmup, steps, records, "--mode=train", *more) for name, more in methods.items()}
    if flags.work == "input":
        # The warm-up uses up what was prefetched between turns.
        warmup, steps = 4 * machine.cores(), flags.steps or 3000 // flags.batch_size
        basic = _ours(flags, warmup, steps // 3 + 1, records, "--mode=train", "--input_pipeline=basic")
        ours = {"optimized": _ours(flags, warmup, steps, records, "--mode=train"), "basic": basic}
        return ours | ({"torchvision": _peer(flags, "loader", warmup, steps // 2 + 1)} if flags.peers else {})
    warmup, steps = 0, flags.steps or 2
    peers = {f"timm {mode}": _peer(flags, mode, warmup, steps) for mode in ("eager", "channels_last", "compiled")}
    if tcmalloc := ctypes.util.find_library("tcmalloc_minimal"):
        for mode in ("channels_last", "compiled"):
            peers[f"timm {mode}, tcmalloc"] = _peer(flags, mode, warmup, steps, LD_PRELOAD=tcmalloc)
    elif flags.peers:
        console.notice("tcmalloc is not installed, so timm is measured with the default allocator only.")
    ours = {"ours": _ours(flags, warmup, steps, records, "--mode=train", "--num_label_classes=1000")}
    return ours | (peers if flags.peers else {})


def _inference_contenders(flags: Flags, scratch: str) -> dict[str, Contender]:
    weights, count = f"timm/resnet{flags.resnet_depth}.a1_in1k", flags.steps or (96 if flags.work == "predict" else 8)
    peer = _peer(dataclasses.replace(flags, batch_size=1), flags.work, 0, count)

    def ours(source: str, **environment: str) -> Contender:
        command = [*_OURS, flags.work, "0", "--mode=predict", f"--resnet_checkpoint={source}"]
        return Contender([*command, f"--predict_input={flags.images}"], count, {"PYTHONPATH": turns.ROOT} | environment)

    if flags.work == "predict":
        return {"ours": ours(weights)} | ({"timm": peer} if flags.peers else {})
    export = [f"--resnet_checkpoint={weights}", f"--export_dir={scratch}/export", f"--data_dir={flags.images}"]
    whole_commands.timed("resnet_main", ["--mode=export", f"--export_formats={_TIMED_FORMATS}", *export], scratch)
    found = {name: ours(one.path) for name, one in exports.in_version(f"{scratch}/export/1").items()}
    found["saved_model, oneDNN off"] = ours(f"{scratch}/export/1", TF_ENABLE_ONEDNN_OPTS="0")
    return ({"ONNX Runtime": peer} if flags.peers else {}) | found


def run(arguments: Sequence[str]) -> None:
    flags = command_line.read_params(arguments, __doc__, Schema(Flags))
    if flags.work in ("startup", "scale"):
        console.info(whole_commands.startup(flags.rounds or 3) if flags.work == "startup" else whole_commands.scale())
        return
    if not flags.images:
        raise UserError("--images is required. See --help.")
    if flags.work == "race":
        peer_python = (flags.peer_python or sys.executable) if flags.peers else None
        console.info(whole_commands.race(flags.images, flags.recipe, peer_python, flags.rounds or 1))
        return
    with tempfile.TemporaryDirectory() as scratch:
        if flags.work in ("latency", "predict"):
            console.info(
                turns.table(turns.measure(_inference_contenders(flags, scratch), flags.rounds or 15), "images/s")
            )
            return
        records = os.path.join(scratch, "records")
        rule = SplitRule(0.1 if flags.work == "memory" else 0, 0)
        options = conversion.Options(max_short_side=flags.max_short_side)
        conversion.convert(listing.list_images(flags.images, rule), records, options)
        if flags.work == "lesson":
            console.info(whole_commands.lesson(records, flags.steps))
            return
        if flags.work == "serial":
            runtime.tensorflow()
            from resnet.tools.benchmarks import serial_stages

            console.info(serial_stages.measure(records, flags.rounds or 5))
            return
        warms_up = flags.work != "memory"
        figures = turns.measure(_contenders(flags, records, scratch), flags.rounds or (15 if warms_up else 1), warms_up)
    console.info(turns.table(figures, "peak GB" if flags.work == "memory" else "images/s"))


if __name__ == "__main__":
    run_command(lambda: run(sys.argv[1:]))
