"""Times the step that write_step.py wrote, in turns with timm under torch.compile on the same device.

It runs in the JAX engine's own loop. The batch is already on the device, as timm's is, unless --transfer is given.
It needs only JAX; --nopeer leaves out timm.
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

from resnet.common.engines.jax_engine.program import Program
from resnet.common.engines.jax_engine.replicas import Feed, Replicas
from resnet.tools.benchmarks import turns


def _random_array(shape: list[int], dtype: str, mean: float, deviation: float, maximum: float) -> np.ndarray:
    random = np.random.default_rng(0)
    if np.issubdtype(dtype, np.integer):
        return np.asarray(random.integers(0, int(maximum) + 1, shape), dtype)
    return np.asarray(random.normal(mean, deviation, shape), dtype)


def _step_arguments(folder: str, description: dict[str, Any]) -> list[np.ndarray]:
    """Returns the batch and then the variables: those saved by --exact, or else random ones like them."""
    if description["losses"]:
        saved = np.load(os.path.join(folder, "arguments.npz"), allow_pickle=False)
        return list(saved.values())
    return [_random_array(*statistics) for statistics in description["arguments"]]


class SavedStep:
    """The step in a folder of write_step.py's, on the first device."""

    def __init__(self, folder: str, transfer_each_batch: bool) -> None:
        with open(os.path.join(folder, "step.json")) as file:
            self.description = json.load(file)
        self.batch_size: int = self.description["peer"]["batch"]
        self._program = Program.load(os.path.join(folder, "program.json"))
        arguments = _step_arguments(folder, self.description)
        num_inputs = len(arguments) - len(self._program.variables)
        inputs = arguments[:num_inputs]
        variables = dict(zip(self._program.variables, arguments[num_inputs:], strict=True))
        self._replicas = Replicas(jax.devices()[:1], lambda name: variables[name])
        if transfer_each_batch:
            self._feed = Feed(lambda: self._replicas.put([inputs]))
        else:
            batch_on_device = self._replicas.put([inputs])
            self._feed = Feed(lambda: batch_on_device)

    def train(self, steps: int) -> float:
        """Returns the mean loss, which waits for the device."""
        self._replicas.forget(self._program.per_replica)
        learning_rates = [self.description["rate"]] * steps
        totals, _ = self._replicas.train(self._feed, learning_rates, lambda _: self._program)
        return float(totals[0]) / steps

    def images_per_second(self, steps: int) -> float:
        started = time.perf_counter()
        self.train(steps)
        return steps * self.batch_size / (time.perf_counter() - started)


def _timm_command(options: dict[str, Any], platform: str) -> list[str]:
    command = [sys.executable, turns.PEERS, "compiled"]
    command += [f"--{name}={value}" for name, value in options.items()]
    if platform == "gpu":
        command.append("--device=cuda")
    return command


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder")
    parser.add_argument("--steps", type=int, default=50, help="in each turn")
    parser.add_argument("--rounds", type=int, default=9)
    parser.add_argument("--nopeer", action="store_true")
    parser.add_argument("--transfer", action="store_true", help="send each of our batches from the host, as a run does")
    flags = parser.parse_args()

    step = SavedStep(flags.folder, transfer_each_batch=flags.transfer)
    description = step.description
    device = jax.devices()[0]
    print(f"{description['title']}, batch {step.batch_size}, on {device.device_kind}")
    for expected_loss in description["losses"]:
        print(f"loss {step.train(1):.6f}, in TensorFlow {expected_loss:.6f}")

    with contextlib.ExitStack() as stack:
        contenders = {"ours": lambda: step.images_per_second(flags.steps)}
        if not flags.nopeer:
            timm = turns.Contender(_timm_command(description["peer"], device.platform), flags.steps)
            contenders["timm compiled"] = stack.enter_context(timm.started())
        figures = turns.in_rounds(contenders, flags.rounds, warm_up=True)
    print(turns.table(figures, "images/s"))
    steps_per_second = np.median(figures["ours"]) / step.batch_size
    teraflops = steps_per_second * description["flops"] / 1e12
    print(f"ours computes {teraflops:.3f} TFLOP/s; its loss is now {step.train(1):.3f}")


if __name__ == "__main__":
    main()
