"""Prints the size, accuracy and latency of every export of a model.

  python tools/compare_exports.py --model_dir=run --export_dir=run/export
  python tools/compare_exports.py --export_dir=run/export --data_dir=photos --eval_split=test

The data is the model folder's unless given. Latency is the median for one encoded image, on this CPU.
"""

import dataclasses
import os
import statistics
import sys
import time
import zlib
from collections.abc import Sequence

if not __package__:  # Run as a script.
    sys.path[0] = os.path.dirname(os.path.dirname(os.path.realpath(__file__)))

from resnet.common.base import console
from resnet.common.base.errors import UserError, run_command
from resnet.common.config import command_line
from resnet.common.config.schema import Group, Schema, Values, setting
from resnet.common.storage import files
from resnet.inference import exports, runners
from resnet.inference.exports import Export
from resnet.settings import model_folder, precedence
from resnet.settings.params import Given
from resnet.startup import start

_TIMED_RUNS = 15


@dataclasses.dataclass(frozen=True)
class Flags(Group):
    export_dir: str = setting("", "A folder of versions, or one version.", auto="MODEL_DIR/export")
    model_dir: str = setting("", "The model folder, for its data.")
    data_dir: str = setting("", "The data to evaluate on.", auto="the model folder's")
    eval_split: str = setting("validation", "The split to evaluate.", choices=("validation", "test"))
    num_eval_images: int | None = setting(None, "Evaluate only the first so many images.", auto="all", at_least=1)


def _sizes(export: Export) -> tuple[int, int]:
    """As it is, and as zip would make it."""
    plain = zipped = 0
    for path in export.parts():
        data = files.read_bytes(path)
        plain, zipped = plain + len(data), zipped + len(zlib.compress(data))
    return plain, zipped


def _measure(export: Export, given: Values) -> str:
    with start.started(Given(given).updated(resnet_checkpoint=export.path)) as context:
        from resnet.evaluation import answering
        from resnet.pipeline import predict_input

        runner, split = runners.load(export), context.data.split(context.params.eval_split)
        metrics = answering.evaluate(runner, split, context.params).metrics
        image = next(predict_input.record_items(split)).read()
    seconds = []
    for _ in range(_TIMED_RUNS):
        started = time.perf_counter()
        runner.run([runner.prepare(image)])
        seconds.append(time.perf_counter() - started)
    plain, zipped = _sizes(export)
    accuracy = f"{metrics['top_1_accuracy']:>9.2%}{metrics['loss']:>9.4f}"
    return f"{plain / 1e6:>9.2f}{zipped / 1e6:>11.2f}{accuracy}{1000 * statistics.median(seconds):>9.1f}"


def run(arguments: Sequence[str]) -> None:
    flags = command_line.read_params(arguments, __doc__, Schema(Flags))
    if not (flags.export_dir or flags.model_dir):
        raise UserError("Give --export_dir or --model_dir. See --help.")
    export_dir = files.absolute(flags.export_dir or files.join(flags.model_dir, "export"))
    found = list(exports.newest_first(export_dir))[::-1]
    if not found:
        raise UserError(f"{export_dir} holds no export. Give --export_dir.")
    saved = model_folder.read(files.absolute(flags.model_dir)) if flags.model_dir else None
    data_dir = flags.data_dir or (saved.in_force.get("data_dir") if saved else "")
    if not data_dir:
        raise UserError("Give --data_dir, or the --model_dir of a training run.")
    values = {"mode": "eval", "data_dir": data_dir, "eval_split": flags.eval_split}
    given = precedence.given_values([], [], values | {"num_eval_images": flags.num_eval_images})
    lines = [f"{'version':<9}{'format':<16}{'MB':>9}{'zipped MB':>11}{'top-1':>9}{'loss':>9}{'ms':>9}"]
    for version, by_format in found:
        lines += [f"{version:<9}{name:<16}{_measure(export, given)}" for name, export in by_format.items()]
    console.info("\n".join(lines))


def main() -> None:
    run_command(lambda: run(sys.argv[1:]))


if __name__ == "__main__":
    main()
