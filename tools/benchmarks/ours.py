"""Our side of the benchmarks: `ours.py WORK WARMUP [the trainer's flags]` takes a turn for each line of input."""

import itertools
import sys
import tempfile
import time
from collections.abc import Callable, Iterable, Sequence

import numpy as np

from resnet import resnet_main
from resnet.common.base import machine, runtime
from resnet.inference import runners
from resnet.settings.params import Given
from resnet.startup import start
from resnet.startup.context import Context

Work = Callable[[int], object]  # Runs so many steps.


def _consume(items: Iterable[object]) -> None:
    for _ in items:
        pass


def _training_work(context: Context, input_only: bool) -> Work:
    """A step trains on a batch, or with `input_only` just takes one from the pipeline."""
    from resnet.run import setup  # After the start, which tunes TensorFlow.

    inputs = setup.build(context, None, 0)
    model = inputs.executor.model
    model.enter(0, None)
    batches = model.batches(inputs.training, inputs.executor.config.train_batch_size, endless=True)
    if input_only:
        return lambda steps: _consume(itertools.islice(batches, steps))
    return lambda steps: model.train(batches, 1, steps)


def _predict_work(context: Context) -> Work:
    """A step takes one file to its answer, as --mode=predict does."""
    from resnet.modes import predict, trained_model
    from resnet.pipeline import predict_input

    runner = trained_model.for_predictions(context).runner(context.engine)
    stream = predict.AnswerStream(runner, context.params)
    items = list(predict_input.find(context.settings, context.data_if_read).items)

    def predict_files(steps: int) -> None:
        repeated_items = itertools.islice(itertools.cycle(items), steps)
        _consume(stream.answers(repeated_items))

    return predict_files


def _latency_work(context: Context) -> Work:
    """A step runs an export's network alone on one image, as the peer's does. A SavedModel crops and resizes too."""
    export = context.origin.export
    assert export is not None
    pixels = np.random.default_rng(0).integers(0, 256, (1, *context.params.image_shape), np.uint8)
    if export.format.is_folder:
        model = runtime.tf.saved_model.load(export.path)
        return lambda steps: [model.signatures["classify_pixels"](pixels=pixels) for _ in range(steps)]
    runner = runners.load(export)
    return lambda steps: [runner.run(list(pixels)) for _ in range(steps)]


def _measure_memory(folder: str, flags: Sequence[str]) -> None:
    """Each turn is a whole command: training, checkpoints and evaluation."""
    for turn, line in enumerate(sys.stdin):
        resnet_main.run([*flags, f"--model_dir={folder}/{turn}", f"--train_steps={int(line)}"])
        print(f"result {machine.peak_memory() / 1e9}", flush=True)


def _measure_speed(folder: str, work_name: str, warmup_steps: int, flags: Sequence[str]) -> None:
    given = Given(resnet_main.read_flags([*flags, f"--model_dir={folder}"]))
    with start.started(given) as context:
        images_per_step = 1
        if work_name == "predict":
            work = _predict_work(context)
        elif work_name == "latency":
            work = _latency_work(context)
        else:
            work = _training_work(context, input_only=work_name != "train")
            images_per_step = context.params.train_batch_size
        for line in sys.stdin:
            steps = int(line)
            work(warmup_steps)
            started = time.perf_counter()
            work(steps)
            seconds = time.perf_counter() - started
            print(f"result {steps * images_per_step / seconds}", flush=True)


def main(work_name: str, warmup_steps: str, *flags: str) -> None:
    with tempfile.TemporaryDirectory() as folder:
        if work_name == "memory":
            _measure_memory(folder, flags)
        else:
            _measure_speed(folder, work_name, int(warmup_steps), flags)


if __name__ == "__main__":
    main(*sys.argv[1:])
