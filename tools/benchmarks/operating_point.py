"""How often a target of recall holds on the test split, over repeated splits of one data set.

python tools/benchmarks/operating_point.py --target_recall=bad:0.95 --trainer_flags=--data_dir=cells,--time_limit=60

The data must come unsplit, and the trainer's flags must ask for a search, whose features all splits then share.
"""

import dataclasses
import json
import os
import statistics
import subprocess
import sys
import tempfile

if not __package__:  # Run as a script.
    sys.path[0] = os.path.dirname(os.path.dirname(os.path.dirname(os.path.realpath(__file__))))

from resnet import resnet_main
from resnet.common.base import console
from resnet.common.base.errors import run_command
from resnet.common.config import command_line
from resnet.common.config.schema import Group, Schema, setting
from resnet.tasks import operating_point


@dataclasses.dataclass(frozen=True)
class OperatingPointFlags(Group):
    target_recall: str = setting("", "CLASS:SHARE.")
    splits: int = setting(20, "How many.", at_least=1)
    trainer_flags: tuple[str, ...] = setting((), "The data, the time limit and the share of the test split.")


def _results(flags: OperatingPointFlags, seed: int, model_dir: str) -> dict[str, float]:
    """Returns the test split's. The head is fitted anew for each split, so nothing of an earlier one is in it."""
    own_flags = [f"--model_dir={model_dir}", f"--split_seed={seed}", f"--target_recall={flags.target_recall}"]
    subprocess.run(
        [sys.executable, resnet_main.__file__, *own_flags, *flags.trainer_flags], stdout=sys.stderr, check=True
    )
    with open(os.path.join(model_dir, "eval_results.json")) as file:
        return dict(json.load(file))


def run() -> None:
    flags = command_line.read_params(sys.argv[1:], __doc__, Schema(OperatingPointFlags))
    _, target = operating_point.parse_entry(operating_point.RECALL, flags.target_recall)
    with tempfile.TemporaryDirectory() as model_dir:
        results = [_results(flags, seed, model_dir) for seed in range(flags.splits)]
    console.info(f"The target was met in {sum(result['recall'] >= target for result in results)} of {len(results)}.")
    for name in ("recall", "false_alarm_rate"):
        values = [result[name] for result in results]
        console.info(f"{name}: {statistics.fmean(values):.1%}, from {min(values):.1%} to {max(values):.1%}")


if __name__ == "__main__":
    run_command(run)
