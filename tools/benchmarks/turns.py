"""Gives contenders short turns in rounds, and compares them round by round. It needs the standard library alone."""

import contextlib
import dataclasses
import os
import statistics
import subprocess
from collections.abc import Callable, Iterator, Mapping, Sequence

import resnet

ENVIRONMENT = dict(os.environ)  # Before this process tunes TensorFlow for itself.
ROOT = os.path.dirname(os.path.dirname(resnet.__file__))
PEERS = os.path.join(os.path.dirname(__file__), "peers.py")
Turn = Callable[[], float]  # Runs one turn, and returns its figure.


@dataclasses.dataclass(frozen=True)
class Contender:
    """A process that answers each line of input, a step count, with a line `result FIGURE`."""

    command: Sequence[str]
    steps: int
    environment: Mapping[str, str] = dataclasses.field(default_factory=dict)

    @contextlib.contextmanager
    def started(self) -> Iterator[Turn]:
        """Yields a function that lets the process take one turn. Between turns it is idle."""
        environment = {**ENVIRONMENT, **self.environment}
        with subprocess.Popen(
            self.command, env=environment, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True
        ) as process:

            def take_turn() -> float:
                print(self.steps, file=process.stdin, flush=True)
                for line in process.stdout or ():
                    if line.startswith("result "):
                        return float(line.split()[1])
                raise ChildProcessError(f"This failed: {' '.join(self.command)}")

            yield take_turn


def in_rounds(turns: Mapping[str, Turn], rounds: int, warm_up: bool) -> dict[str, list[float]]:
    """Returns each contender's figure in every round. Every second round runs in reverse order."""
    if warm_up:  # Start-up and compilation.
        for take_turn in turns.values():
            take_turn()
    figures: dict[str, list[float]] = {name: [] for name in turns}
    order = list(turns)
    for number in range(1, rounds + 1):
        for name in order:
            figures[name].append(turns[name]())
        order.reverse()
        latest = ", ".join(f"{values[-1]:,.2f}" for values in figures.values())
        print(f"Round {number}: {latest}", flush=True)
    return figures


def measure(contenders: Mapping[str, Contender], rounds: int, warm_up: bool = True) -> dict[str, list[float]]:
    """Starts the contenders' processes, and returns the figure of each in every round."""
    with contextlib.ExitStack() as stack:
        turns = {name: stack.enter_context(contender.started()) for name, contender in contenders.items()}
        return in_rounds(turns, rounds, warm_up)


def median_and_range(values: Sequence[float]) -> str:
    return f"{statistics.median(values):.2f} ({min(values):.2f} to {max(values):.2f})"


def table(figures: Mapping[str, Sequence[float]], unit: str) -> str:
    """Returns a row for each contender, with its median figure and its ratio.

    A ratio is the first contender's figure over this one's in the same round, since machines drift.
    """
    first = next(iter(figures))
    lines = [f"{'':<34}{unit:>10}   {first} / this (least to most)"]
    for name, values in figures.items():
        ratios = [ours / theirs for ours, theirs in zip(figures[first], values, strict=True)]
        ratio_text = "" if name == first else median_and_range(ratios)
        lines.append(f"{name:<34}{statistics.median(values):>10,.2f}   {ratio_text}")
    return "\n".join(lines)
