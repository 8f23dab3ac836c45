"""All that the Executor and its hooks may ask of whatever runs compiled steps on devices."""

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
class LoopSums:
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
        """Returns the values of these variables: the spec's, saved or not, and those of the step's state."""

    @abc.abstractmethod
    def write(self, arrays: Arrays) -> None:
        """Sets these variables on every replica."""

    @abc.abstractmethod
    def enter(self, phase: int, before: Step | None) -> Step:
        """Returns the step of a phase, which `train` and `update_statistics` run from now on."""

    @abc.abstractmethod
    def batches(
        self, input_fn: InputFn, batch_size: int, endless: bool, examples_seen: int = 0, phase: int = 0
    ) -> Iterator[Any]:
        """Returns global batches, in a form that only this model reads. Training input is `endless`."""

    @abc.abstractmethod
    def train(self, batches: Iterator[Any], first_step: int, steps: int) -> LoopSums:
        """Makes the steps, and returns their sums once they are done."""

    @abc.abstractmethod
    def update_statistics(self, batch: Any) -> None:
        """Runs only the forward pass of training, which updates batch norm's statistics."""

    @abc.abstractmethod
    def infer(self, batch: Any) -> tuple[np.ndarray, ...]:
        """Returns the outputs, labels and weights of all replicas, for one batch of evaluation input."""

    @abc.abstractmethod
    def predict(self, replica_features: Sequence[Mapping[str, np.ndarray]], forward: Forward) -> np.ndarray:
        """Returns the outputs of all replicas. Each has its own features, all of one size."""


class Engine(abc.ABC):
    """This process's way to its devices."""

    devices: Devices

    @abc.abstractmethod
    def build(self, model_fn: Callable[[], EstimatorSpec], config: RunConfig) -> Model:
        """Calls `model_fn` once, and returns its model on the devices."""

    @abc.abstractmethod
    def largest(self, value: float) -> float:
        """Returns the largest of the workers' values. Every worker must call it."""

    def barrier(self) -> None:
        """Returns once every worker has called it."""
        self.largest(0)

    @staticmethod
    @abc.abstractmethod
    def product(side: int, dtype: str) -> Callable[[], object]:
        """Returns a function that multiplies two square matrices on one device, and waits for it."""

    @abc.abstractmethod
    def peak_memory(self) -> int | None:
        """Returns the most bytes that the first accelerator has held, or None where that is not known."""

    @abc.abstractmethod
    def start_trace(self, folder: str) -> Callable[[], None]:
        """Starts the profiler. The returned function stops it, and writes under `folder`/plugins/profile."""
