"""What every mode is given, and what it returns."""

from __future__ import annotations

import dataclasses
from typing import TYPE_CHECKING, Any

from resnet.common.base.stopwatch import Stopwatch
from resnet.settings.params import Params
from resnet.settings.resolution import Settings
from resnet.startup.job import Job

if TYPE_CHECKING:  # These import TensorFlow.
    from resnet.common.estimator.engine import Engine
    from resnet.datasets.data_set import DataSet
    from resnet.tasks.scored import Scored
    from resnet.trained.origin import Origin


@dataclasses.dataclass(frozen=True)
class Context:
    """A command that has started. `data_if_read` is None where it needs no data."""

    settings: Settings
    data_if_read: DataSet | None
    origin: Origin
    engine: Engine
    job: Job
    stopwatch: Stopwatch

    @property
    def params(self) -> Params:
        return self.settings.params

    @property
    def data(self) -> DataSet:
        assert self.data_if_read is not None, "the mode's row does not say that it reads data"
        return self.data_if_read

    @property
    def is_chief(self) -> bool:
        """Whether this is the host that writes."""
        return self.engine.devices.is_chief


@dataclasses.dataclass(frozen=True)
class HeldOut:
    """A training run's scores on the split that it held out."""

    params: Params
    data: DataSet
    scored: Scored


@dataclasses.dataclass(frozen=True)
class Outcome:
    """`metrics` is as in eval_results.json. Training gives it and `held_out` only if the job asks for scores."""

    metrics: dict[str, Any] = dataclasses.field(default_factory=dict)
    export_path: str = ""
    held_out: HeldOut | None = None
