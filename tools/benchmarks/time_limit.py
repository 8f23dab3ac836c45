"""Test accuracy and wall time of --time_limit, from an empty cache, on folders of images.

python tools/benchmarks/time_limit.py --data_dirs=beans,waste,solar_cells --limits=60,300
"""

import dataclasses
import json
import os
import subprocess
import sys
import tempfile
import time

if not __package__:  # Run as a script.
    sys.path[0] = os.path.dirname(os.path.dirname(os.path.dirname(os.path.realpath(__file__))))

from resnet import resnet_main
from resnet.common.base import console
from resnet.common.base.errors import run_command
from resnet.common.config import command_line
from resnet.common.config.schema import Group, Schema, setting
from resnet.search import leaderboard, record
from resnet.search.expectation import expected_interval


@dataclasses.dataclass(frozen=True)
class TimeLimitFlags(Group):
    data_dirs: tuple[str, ...] = setting((), "Folders of images by class.")
    limits: tuple[int, ...] = setting((60, 300), "In seconds.", at_least=1)
    trainer_flags: tuple[str, ...] = setting((), "More flags for the trainer, such as --resnet_depth=18.")
    autogluon_python: str = setting(
        "", "A Python that has autogluon.multimodal. Then AutoGluon runs at each limit too."
    )
    ours: bool = setting(True, "Run the trainer.")


def _row(data_dir: str, limit: int, seconds: float, accuracy: float, expected: str, chosen: str) -> str:
    name = os.path.basename(os.path.normpath(data_dir))
    return f"| {name} | {limit} s | {seconds:.0f} s | {accuracy:.1%} | {expected} | {chosen} |"


def _measure_autogluon(data_dir: str, limit: int, python: str, scratch: str) -> str:
    """Returns one row of the table. The time includes its download, unless that is cached."""
    script = os.path.join(os.path.dirname(__file__), "autogluon_peer.py")
    command = [python, "-P", script, data_dir, str(limit), os.path.join(scratch, "autogluon")]
    started = time.monotonic()
    output = subprocess.run(command, stdout=subprocess.PIPE, text=True, check=True).stdout
    accuracy = float(output.split()[-1])
    return _row(data_dir, limit, time.monotonic() - started, accuracy, "", "AutoGluon, medium_quality")


def _measure(data_dir: str, limit: int, trainer_flags: tuple[str, ...], scratch: str) -> str:
    """Returns one row of the table."""
    model_dir = os.path.join(scratch, "run")
    flags = [f"--data_dir={data_dir}", f"--model_dir={model_dir}", f"--export_dir={model_dir}/export"]
    command = [sys.executable, resnet_main.__file__, *flags, f"--time_limit={limit}", *trainer_flags]
    environment = os.environ | {"RESNET_CACHE_DIR": os.path.join(scratch, "cache")}
    started = time.monotonic()
    subprocess.run(command, env=environment, stdout=sys.stderr, check=True)
    seconds = time.monotonic() - started
    with open(os.path.join(model_dir, "eval_results.json")) as file:
        results = json.load(file)
    search = record.read(model_dir)
    assert search is not None, "trainer_flags asked for a recipe"
    winner = leaderboard.best(search)
    expected = winner.metrics["top_1_accuracy"]
    low, high = expected_interval(expected, int(winner.metrics["num_examples"]), results["num_examples"])
    promise = f"{expected:.1%} ({low:.1%} to {high:.1%})"
    chosen = f"{winner.features.describe()}, {winner.head}"
    return _row(data_dir, limit, seconds, results["top_1_accuracy"], promise, chosen)


def run() -> None:
    flags = command_line.read_params(sys.argv[1:], __doc__, Schema(TimeLimitFlags))
    console.info("| data | limit | took | test accuracy | expected | chosen |")
    for limit in flags.limits:
        for data_dir in flags.data_dirs:
            with tempfile.TemporaryDirectory() as scratch:
                if flags.ours:
                    console.info(_measure(data_dir, limit, flags.trainer_flags, scratch))
                if flags.autogluon_python:
                    console.info(_measure_autogluon(data_dir, limit, flags.autogluon_python, scratch))


if __name__ == "__main__":
    run_command(run)
