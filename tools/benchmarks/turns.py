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
Turn = Callable[[], float]


@dataclasses.dataclass(frozen=True)
class Contender:
    """A process that answers each line of input, a step count, with a line `result FIGURE`."""

    command: Sequence[str]
    steps: int
    environment: Mapping[str, str] = dataclasses.field(default_factory=dict)

    @contextlib.contextmanager
    def started(self) -> Iterator[Turn]:
        """Gives a function that lets the process take one turn. Between turns it is idle."""
        environment, pipe = {**ENVIRONMENT, **self.environment}, subprocess.PIPE
        with subprocess.Popen(self.command, env=environment, stdin=pipe, stdout=pipe, text=True) as process:

            def turn() -> float:
                print(self.steps, file=process.stdin, flush=True)
                for line in process.stdout or ():
                    if line.startswith("result "):
                        return float(line.split()[1])
                raise ChildProcessError(f"This failed: {' '.join(self.command)}")

            yield turn


def in_rounds(turns: Mapping[str, Turn], rounds: int, warm_up: bool) -> dict[str, list[float]]:
    figures: dict[str, list[float]] = {name: [] for name in turns}
    for turn in turns.values() if warm_up else ():  # Start-up and compilation.
        turn()
    for number in range(rounds):
        for name in list(turns)[:: -1 if number % 2 else 1]:
            figures[name].append(turns[name]())
        print(f"Round {number + 1}: " + ", ".join(f"{values[-1]:,.2f}" for values in figures.values()), flush=True)
    return figures


def measure(contenders: Mapping[str, Contender], rounds: int, warm_up: bool = True) -> dict[str, list[float]]:
    with contextlib.ExitStack() as stack:
        return in_rounds(
            {name: stack.enter_context(one.started()) for name, one in contenders.items()}, rounds, warm_up
        )


def spread(values: Sequence[float]) -> str:
    return f"{statistics.median(values):.2f} ({min(values):.2f} to {max(values):.2f})"


def table(figures: Mapping[str, Sequence[float]], unit: str) -> str:
    """Each ratio is the first contender's figure over this one's in the same round, since machines drift."""
    first = next(iter(figures))
    lines = [f"{'':<34}{unit:>10}   {first} / this (least to most)"]
    for name, values in figures.items():
        ratios = [ours / theirs for ours, theirs in zip(figures[first], values, strict=True)]
        lines.append(f"{name:<34}{statistics.median(values):>10,.2f}   {'' if name == first else spread(ratios)}")
    return "\n".join(lines)
