"""Trains, evaluates, predicts and exports on a small drawn data set, with no download."""

import dataclasses
import os
import shlex
import sys

if not __package__:  # Run as a script.
    sys.path[0] = os.path.dirname(os.path.dirname(os.path.realpath(__file__)))

from resnet import resnet_main
from resnet.common.base import console
from resnet.common.base.errors import run_command
from resnet.common.config import command_line
from resnet.common.config.schema import Group, Schema, setting

_ENDING = """
The demo is done. Its outputs are in {folder}:
  eval_results.json   the latest evaluation
  predictions.csv     a class for each test image
  report.html         the result, curves, predictions and mistakes: open it in a browser
  training_log.csv    loss and accuracy by step, also as metrics.jsonl and for TensorBoard
  export/             the SavedModel, for TF Serving

Next, fine-tune on your own photographs, in one folder per class (or try --data_dir=flowers):
  {command} --data_dir=PHOTOS --model_dir=runs/mine --resnet_checkpoint=timm/resnet18.a1_in1k
  {command} --mode=predict --model_dir=runs/mine --predict_input=NEW_PHOTOS"""


@dataclasses.dataclass(frozen=True)
class Flags(Group):
    model_dir: str = setting(os.path.join("runs", "demo"), "Where the outputs go.")


def _demo() -> None:
    folder = command_line.read_params(sys.argv[1:], __doc__, Schema(Flags)).model_dir
    for arguments in (
        ["--mode=train_and_eval", "--data_dir=demo"],
        ["--mode=eval", "--eval_split=test"],
        ["--mode=predict"],
        ["--mode=export", f"--export_dir={os.path.join(folder, 'export')}"],
    ):
        arguments.append(f"--model_dir={folder}")
        console.info(f"\n$ resnet-trainer {shlex.join(arguments)}")
        resnet_main.run(arguments)
    python = os.path.relpath(sys.executable) if sys.executable.startswith(os.getcwd()) else sys.executable
    console.info(_ENDING.format(folder=folder, command=f"{shlex.quote(python)} -m resnet.resnet_main"))


def main() -> None:
    run_command(_demo)


if __name__ == "__main__":
    main()
