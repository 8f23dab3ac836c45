"""Measures the trainer once for each line of input, a step count: `ours.py WORK WARMUP [the trainer's flags]`."""

import itertools
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from typing import Any

from resnet import precedence, resnet_main
from resnet.common import runtime
from resnet.hardware import Hardware

runtime.tensorflow()

from resnet import job  # noqa: E402 - TensorFlow is tuned first
from resnet.common import peaks  # noqa: E402
from resnet.common.specs import distributed_input  # noqa: E402
from resnet.common.train_loop import TrainLoop  # noqa: E402
from resnet.job_input import JobInput  # noqa: E402


def _training(prepared: job.Job, batches: Iterator[Any]) -> Callable[[int], object]:
    spec, config = prepared.estimator.spec, prepared.estimator.config
    loop = TrainLoop(spec, spec.phases[0], config)
    return lambda steps: loop.run(batches, 1, steps)


def _peak_gigabytes(flags: list[str]) -> float:
    """Of the whole command: training, checkpoints and evaluation."""
    with tempfile.TemporaryDirectory() as folder:
        resnet_main.run([*flags, f"--model_dir={folder}"])
    return peaks.host_memory() / 1e9


def main() -> None:
    work, warmup, *flags = sys.argv[1:]
    if work == "memory":
        for line in sys.stdin:
            print(f"result {_peak_gigabytes([*flags, f'--train_steps={int(line)}'])}", flush=True)
        return
    given = resnet_main.read_flags(flags)
    settings = precedence.over_saved(given, None)
    prepared = job.prepare(given, settings, None, Hardware(settings.params).connect())
    size = prepared.params.train_batch_size
    batches = iter(distributed_input(prepared.estimator.config, JobInput(prepared).training, size))
    run = _training(prepared, batches) if work == "train" else lambda n: sum(1 for _ in itertools.islice(batches, n))
    for line in sys.stdin:
        run(int(warmup))
        started = time.perf_counter()
        run(int(line))
        print(f"result {int(line) * size / (time.perf_counter() - started)}", flush=True)


if __name__ == "__main__":
    main()
