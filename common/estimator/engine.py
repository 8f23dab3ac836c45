"""All that the Estimator and its hooks may ask of whatever runs compiled steps on devices."""

import abc
import dataclasses
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from resnet.common.devices.facts import Devices
from resnet.common.estimator.specs import EstimatorSpec, Forward, InputFn, RunConfig
from resnet.common.estimator.step import Step
from resnet.common.storage.checkpoints import Arrays


@dataclasses.dataclass(frozen=True)
class Sums:
    """Over the steps of one loop. `finite_steps` counts those before the first loss that was not finite."""

    loss: float
    metric: float
    finite_steps: int
    input_seconds: float


class Model(abc.ABC):
    """A spec on the devices. Values go in and out as arrays, by name. Every worker must make the same calls."""

    spec: EstimatorSpec

    @abc.abstractmethod
    def read(self, names: Iterable[str]) -> Arrays:
        """The names are of the spec's variables, saved or not, and of the step's state."""

    @abc.abstractmethod
    def write(self, arrays: Arrays) -> None:
        """Sets each on every replica."""

    @abc.abstractmethod
    def enter(self, phase: int, before: Step | None) -> Step:
        """Makes the step that `train` and `update_statistics` run from now on."""

    @abc.abstractmethod
    def batches(self, input_fn: InputFn, batch_size: int, endless: bool, **position: int) -> Iterator[Any]:
        """Global batches, in a form that only this model reads."""

    @abc.abstractmethod
    def train(self, batches: Iterator[Any], first_step: int, steps: int) -> Sums:
        """Returns once the steps are done."""

    @abc.abstractmethod
    def update_statistics(self, batch: Any) -> None:
        """The training pass forwards only."""

    @abc.abstractmethod
    def infer(self, batch: Any) -> tuple[np.ndarray, ...]:
        """The outputs, labels and weights of all replicas, for one batch of evaluation input."""

    @abc.abstractmethod
    def predict(self, shares: Sequence[Mapping[str, np.ndarray]], forward: Forward) -> np.ndarray:
        """The outputs of all replicas, for features of one size for each."""


class Engine(abc.ABC):
    """This process's way to its devices."""

    devices: Devices

    @abc.abstractmethod
    def build(self, model_fn: Callable[[], EstimatorSpec], config: RunConfig) -> Model:
        """Calls `model_fn` once."""

    @abc.abstractmethod
    def largest(self, value: float) -> float:
        """The largest of the workers' values. Every worker must call it."""

    def barrier(self) -> None:
        """Returns once every worker has called it."""
        self.largest(0)

    @staticmethod
    @abc.abstractmethod
    def product(side: int, dtype: str) -> Callable[[], object]:
        """A function that multiplies two square matrices on one device, and waits for it."""

    @abc.abstractmethod
    def peak_memory(self) -> int | None:
        """The most bytes that the first accelerator has held, where that is known."""

    @abc.abstractmethod
    def start_trace(self, folder: str) -> Callable[[], None]:
        """Starts the profiler. The returned function stops it, and writes under `folder`/plugins/profile."""
