"""Measures the trainer once, and prints the figure as JSON: `ours.py WORK WARMUP STEPS [the trainer's flags]`."""

import itertools
import json
import resource
import statistics
import sys
import time

from resnet import precedence, resnet_main
from resnet.common import runtime

runtime.tensorflow()

from resnet import job  # noqa: E402 - TensorFlow is tuned first
from resnet.common.specs import distributed_input  # noqa: E402
from resnet.common.training import Hook, Stretch, Training  # noqa: E402
from resnet.job_input import JobInput  # noqa: E402


class _StepTimes(Hook):
    def __init__(self) -> None:
        self.seconds: list[float] = []

    def after_stretch(self, training: Training, stretch: Stretch) -> None:
        self.seconds += [stretch.seconds / stretch.steps] * stretch.steps


def training_rate(prepared: job.Job, warmup: int, steps: int) -> float:
    times = _StepTimes()
    prepared.estimator.train(JobInput(prepared).training, warmup + steps, [times])
    return prepared.params.train_batch_size / statistics.median(times.seconds[warmup:])


def input_rate(prepared: job.Job, warmup: int, steps: int) -> float:
    size = prepared.params.train_batch_size
    batches = iter(distributed_input(prepared.estimator.config, JobInput(prepared).training, size))
    sum(1 for _ in itertools.islice(batches, warmup))
    started = time.perf_counter()
    return size * sum(1 for _ in itertools.islice(batches, steps)) / (time.perf_counter() - started)


def peak_gigabytes(flags: list[str]) -> float:
    """Of the whole command: training, checkpoints and evaluation."""
    resnet_main.run(flags)
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024) / 1e9


def main() -> None:
    work, warmup, steps, *flags = sys.argv[1:]
    if work == "memory":
        print(json.dumps(peak_gigabytes([*flags, f"--train_steps={steps}"])))
        return
    given = resnet_main.read_flags(flags)
    prepared = job.prepare(given, precedence.over_saved(given, None), None)
    print(json.dumps({"train": training_rate, "input": input_rate}[work](prepared, int(warmup), int(steps))))


if __name__ == "__main__":
    main()
