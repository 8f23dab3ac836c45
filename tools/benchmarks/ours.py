"""Our side of the benchmarks: `ours.py WORK WARMUP [the trainer's flags]` takes a turn for each line of input."""

import itertools
import sys
import tempfile
import time
from collections.abc import Callable

import numpy as np

from resnet import resnet_main
from resnet.common.base import machine, runtime
from resnet.inference import runners
from resnet.settings.params import Given
from resnet.startup import start
from resnet.startup.context import Context

Work = Callable[[int], object]


def _training(run: Context, steps_too: bool) -> Work:
    from resnet.run import setup  # After the start, which tunes TensorFlow.

    inputs = setup.build(run, None, 0)
    model = inputs.executor.model
    model.enter(0, None)
    batches = model.batches(inputs.training, inputs.executor.config.train_batch_size, endless=True)
    return lambda n: model.train(batches, 1, n) if steps_too else sum(1 for _ in itertools.islice(batches, n))


def _inference(run: Context) -> Work:
    """An export's network alone, as the peer's figure is; a SavedModel crops and resizes too. Else predict's work."""
    from resnet.modes import predict, trained_model
    from resnet.pipeline import predict_input

    params, export = run.settings.params, run.origin.export
    if export is None:
        answers = predict.AnswerStream(trained_model.for_predictions(run).runner(run.engine), params)
        items = list(predict_input.find(run.settings, run.data_if_read).items)
        return lambda count: sum(1 for _ in answers.answers(itertools.islice(itertools.cycle(items), count)))
    pixels = np.random.default_rng(0).integers(0, 256, (1, *params.image_shape), np.uint8)
    if export.format.is_folder:
        model = runtime.tf.saved_model.load(export.path)
        return lambda count: [model.signatures["classify_pixels"](pixels=pixels) for _ in range(count)]
    runner = runners.load(export)
    return lambda count: [runner.run(list(pixels)) for _ in range(count)]


def main(folder: str, work: str, warmup: str, *flags: str) -> None:
    if work == "memory":  # Of the whole command: training, checkpoints and evaluation.
        for number, line in enumerate(sys.stdin):
            resnet_main.run([*flags, f"--model_dir={folder}/{number}", f"--train_steps={int(line)}"])
            print(f"result {machine.peak_memory() / 1e9}", flush=True)
        return
    with start.started(Given(resnet_main.read_flags([*flags, f"--model_dir={folder}"]))) as run:
        params = run.settings.params
        make = _training(run, work == "train") if params.trains else _inference(run)
        size = params.train_batch_size if params.trains else 1
        for line in sys.stdin:
            make(int(warmup))
            started = time.perf_counter()
            make(int(line))
            print(f"result {int(line) * size / (time.perf_counter() - started)}", flush=True)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        main(scratch, *sys.argv[1:])
