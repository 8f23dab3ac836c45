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

if not __package__:  # Run as a script.
    sys.path[0] = os.path.dirname(os.path.dirname(os.path.dirname(os.path.realpath(__file__))))
os.environ.setdefault("XLA_PYTHON_CLIENT_MEM_FRACTION", "0.45")  # The peer shares the card.

import jax
import numpy as np

from resnet.common.engines.jax_engine.program import Program
from resnet.common.engines.jax_engine.replicas import Feed, Replicas
from resnet.tools.benchmarks import turns


def _drawn(shape: list[int], dtype: str, mean: float, deviation: float, most: float) -> np.ndarray:
    random = np.random.default_rng(0)
    if np.issubdtype(dtype, np.integer):
        return np.asarray(random.integers(0, int(most) + 1, shape), dtype)
    return np.asarray(random.normal(mean, deviation, shape), dtype)


class Runner:
    def __init__(self, folder: str, transfers: bool) -> None:
        with open(os.path.join(folder, "step.json")) as file:
            self.description = json.load(file)
        self._program = program = Program.load(os.path.join(folder, "program.json"))
        if self.description["losses"]:
            values = list(np.load(os.path.join(folder, "arguments.npz"), allow_pickle=False).values())
        else:
            values = [_drawn(*argument) for argument in self.description["arguments"]]
        inputs, variables = values[: -len(program.variables)], values[-len(program.variables) :]
        self._replicas = replicas = Replicas(
            jax.devices()[:1], dict(zip(program.variables, variables, strict=True)).__getitem__
        )
        batch = replicas.put([inputs])
        self._feed = Feed(lambda: replicas.put([inputs]) if transfers else batch)

    def run(self, steps: int) -> float:
        """Returns the mean loss, which waits for the device."""
        self._replicas.forget(self._program.own)
        totals, _ = self._replicas.train(self._feed, [self.description["rate"]] * steps, lambda _: self._program)
        return float(totals[0]) / steps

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
    parser.add_argument("--transfer", action="store_true", help="send each of our batches from the host, as a run does")
    flags = parser.parse_args()
    runner, device = Runner(flags.folder, flags.transfer), jax.devices()[0]
    description = runner.description
    print(f"{description['title']}, batch {description['peer']['batch']}, on {device.device_kind}")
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
