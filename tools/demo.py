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

_CLOSING_ADVICE = """
The demo is done. Its outputs are in {folder}:
  eval_results.json   the latest evaluation
  predictions.csv     a class for each test image
  report.html         the result, curves, predictions and mistakes: open it in a browser
  training_log.csv    loss and accuracy by step, also as metrics.jsonl and for TensorBoard
  export/             the SavedModel, for TF Serving

Next, train on your own photographs, in one folder per class (or try --data_dir=flowers):
  {command} --data_dir=PHOTOS --model_dir=runs/mine --time_limit=5m
  {command} --mode=predict --model_dir=runs/mine --predict_input=NEW_PHOTOS"""


@dataclasses.dataclass(frozen=True)
class DemoFlags(Group):
    model_dir: str = setting(os.path.join("runs", "demo"), "Where the outputs go.")


def _as_typed(path: str) -> str:
    """Returns the path quoted for a shell, and relative if it is within the working folder."""
    if path.startswith(os.getcwd()):
        path = os.path.relpath(path)
    return shlex.quote(path)


def _closing_advice(model_dir: str) -> str:
    command = f"{_as_typed(sys.executable)} -m resnet.resnet_main"
    return _CLOSING_ADVICE.format(folder=model_dir, command=command)


def _run_demo() -> None:
    model_dir = command_line.read_params(sys.argv[1:], __doc__, Schema(DemoFlags)).model_dir
    export_dir = os.path.join(model_dir, "export")
    for arguments in (
        ["--mode=train_and_eval", "--data_dir=demo"],
        ["--mode=eval", "--eval_split=test"],
        ["--mode=predict"],
        ["--mode=export", f"--export_dir={export_dir}"],
    ):
        arguments.append(f"--model_dir={model_dir}")
        console.info(f"\n$ resnet-trainer {shlex.join(arguments)}")
        resnet_main.run(arguments)
    console.info(_closing_advice(model_dir))


def main() -> None:
    run_command(_run_demo)


if __name__ == "__main__":
    main()
