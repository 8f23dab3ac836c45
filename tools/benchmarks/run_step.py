"""Times the step that write_step.py wrote, in turns with timm under torch.compile on the same device.

The figure is of the step alone, with its batch already on the device. It needs only JAX; --nopeer leaves out timm.
"""

import argparse
import contextlib
import json
import os
import sys
import time
from typing import Any

if not __package__:  # Run as a script.
    sys.path[0] = os.path.dirname(os.path.dirname(os.path.dirname(os.path.realpath(__file__))))
os.environ.setdefault("XLA_PYTHON_CLIENT_MEM_FRACTION", "0.45")  # The peer shares the card.

import jax
import numpy as np

from resnet.tools import stablehlo
from resnet.tools.benchmarks import turns


class Runner:
    def __init__(self, folder: str) -> None:
        with open(os.path.join(folder, "step.json")) as description, open(os.path.join(folder, "step.mlir")) as module:
            self.description, text = json.load(description), module.read()
        self._function, shapes = stablehlo.as_function(text)
        self._updated = stablehlo.updated_arguments(text)
        if self.description["losses"]:
            values = list(np.load(os.path.join(folder, "arguments.npz"), allow_pickle=False).values())
        else:
            values = [
                self._drawn(shape, *rest) for shape, rest in zip(shapes, self.description["arguments"], strict=True)
            ]
        self._arguments = [jax.device_put(value) for value in values]

    @staticmethod
    def _drawn(shape: Any, mean: float, deviation: float, most: float) -> np.ndarray:
        random = np.random.default_rng(0)
        if np.issubdtype(shape.dtype, np.integer):
            return random.integers(0, int(most) + 1, shape.shape).astype(shape.dtype)
        return random.normal(mean, deviation, shape.shape).astype(shape.dtype)

    def run(self, steps: int) -> float:
        """Returns the mean loss, which waits for the device."""
        place = self.description["loss_argument"]
        before = float(self._arguments[place])
        for _ in range(steps):
            results = self._function(*self._arguments)
            for argument, result in self._updated.items():
                self._arguments[argument] = results[result]
        return (float(self._arguments[place]) - before) / steps

    def turn(self, steps: int) -> float:
        started = time.perf_counter()
        self.run(steps)
        return float(steps * self.description["peer"]["batch"] / (time.perf_counter() - started))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder")
    parser.add_argument("--steps", type=int, default=50, help="in each turn")
    parser.add_argument("--rounds", type=int, default=9)
    parser.add_argument("--nopeer", action="store_true")
    flags = parser.parse_args()
    runner, device = Runner(flags.folder), jax.devices()[0]
    description = runner.description
    print(f"{description['title']}, batch {description['peer']['batch']}, on {device.device_kind}: the step alone")
    for expected in description["losses"]:
        print(f"loss {runner.run(1):.6f}, in TensorFlow {expected:.6f}")
    with contextlib.ExitStack() as stack:
        contenders = {"ours": lambda: runner.turn(flags.steps)}
        if not flags.nopeer:
            command = [sys.executable, turns.PEERS, "compiled"]
            command += [f"--{name}={value}" for name, value in description["peer"].items()]
            command += ["--device=cuda"] * (device.platform == "gpu")
            contenders["timm compiled"] = stack.enter_context(turns.Contender(command, flags.steps).started())
        figures = turns.in_rounds(contenders, flags.rounds, warm_up=True)
    print(turns.table(figures, "images/s"))
    rate = np.median(figures["ours"]) / description["peer"]["batch"] * description["flops"]
    print(f"ours computes {rate / 1e12:.3f} TFLOP/s; its loss is now {runner.run(1):.3f}")


if __name__ == "__main__":
    main()
