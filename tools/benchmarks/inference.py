"""Measures our inference once for each line of input, a count: `inference.py KIND PATH [IMAGES]`.

KIND is `export`, for one prepared image at a time; or `folder`, for --mode=predict's work on the files of IMAGES.
"""

import functools
import itertools
import sys
import time
from collections.abc import Callable

import numpy as np

from resnet import export_runners, exports, precedence, resnet_main
from resnet.common import runtime
from resnet.hardware import Hardware


def _export(path: str) -> Callable[[int], object]:
    """The network alone, as the peer's figure is. A SavedModel has no such signature, so it crops and resizes too."""
    export = exports.find(path)
    assert export is not None
    size = exports.describe(export).preprocessing["image_size"]
    pixels = np.random.default_rng(0).integers(0, 256, (1, size, size, 3), np.uint8)
    if export.kind == "saved_model":
        model = runtime.tensorflow().saved_model.load(path)
        return lambda count: [model.signatures["classify_pixels"](pixels=pixels) for _ in range(count)]
    once = functools.partial(export_runners.load(export).run, list(pixels))
    return lambda count: [once() for _ in range(count)]


def _folder(weights: str, images: str) -> Callable[[int], object]:
    given = resnet_main.read_flags(["--mode=predict", f"--resnet_checkpoint={weights}", f"--predict_input={images}"])
    settings = precedence.over_saved(given, None)
    devices = Hardware(settings.params).connect()
    from resnet import job, mode_predict, predict_input

    prepared = job.prepare(given, settings, None, devices)
    answers, items = mode_predict.Answers(prepared), list(predict_input.find(prepared).items)
    return lambda count: sum(1 for _ in answers.of(itertools.islice(itertools.cycle(items), count)))


def main() -> None:
    run = _export(sys.argv[2]) if sys.argv[1] == "export" else _folder(*sys.argv[2:])
    for line in sys.stdin:
        started = time.perf_counter()
        run(int(line))
        print(f"result {int(line) / (time.perf_counter() - started)}", flush=True)


if __name__ == "__main__":
    main()
