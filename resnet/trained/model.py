"""`TrainedModel`: what eval, predict, export, the audit and a teacher take. Using one never changes it."""

import dataclasses
import functools
from collections.abc import Collection

import numpy as np

from resnet.catalog.head import LOGITS_VARIABLES
from resnet.catalog.pretrained import PretrainedWeights
from resnet.common.estimator.engine import Engine
from resnet.common.estimator.executor import Executor
from resnet.common.storage import checkpoints
from resnet.common.storage.checkpoints import AVERAGE, Arrays
from resnet.inference import runners
from resnet.inference.answers import Runner
from resnet.inference.exports import Export
from resnet.models import ensemble, quantization
from resnet.settings.params import Params
from resnet.tasks.ood import OodDetector
from resnet.tasks.operating_point import OperatingPoint
from resnet.tasks.task import Task
from resnet.trained import data_record, origin
from resnet.trained.confidence_store import ConfidenceOptions, Fit
from resnet.trained.held_out_store import HeldOutAnswers
from resnet.trained.runner import ModelRunner
from resnet.training.model_fn import Classifier, EnsembleClassifier, ModelFn, build_executor


@dataclasses.dataclass(frozen=True)
class Member:
    """One network's `arrays`, as a checkpoint holds them. `folder` trained them, and is empty for others' weights."""

    folder: str
    step: int
    arrays: Arrays
    fit: Fit | None = None


def _divided_logits(arrays: Arrays, temperature: float) -> Arrays:
    """Returns the arrays with the temperature folded into the last layer, so that no engine or format needs it."""
    names = [kind + name for kind in ("", AVERAGE) for name in LOGITS_VARIABLES]
    return arrays | {name: arrays[name] / temperature for name in names if name in arrays}


def _as_member(arrays: Arrays, index: int) -> Arrays:
    """Returns a member's weights and their averages, under the names that they have in the ensemble."""
    renamed = {}
    for name, array in arrays.items():
        if name.startswith(AVERAGE):
            renamed[AVERAGE + ensemble.prefix(index) + name.removeprefix(AVERAGE)] = array
        elif not name.startswith("optimizer/"):
            renamed[ensemble.prefix(index) + name] = array
    return renamed


@dataclasses.dataclass(frozen=True)
class TrainedModel:
    """A network and its preprocessing (`params`), with all that was fitted for it. `opening` makes one.

    It has one member, or one for each fold; or none, if it is an `export`, which holds all this inside.
    `stored_task` has the thresholds as they are stored, and `uses_averages` takes the weights' moving average.
    `operating_points` were fitted on `held_out`.
    """

    params: Params
    members: tuple[Member, ...]
    stored_task: Task
    uses_averages: bool = False
    options: ConfidenceOptions = dataclasses.field(default_factory=ConfidenceOptions)
    pretrained: PretrainedWeights | None = None
    export: Export | None = None
    operating_points: tuple[OperatingPoint, ...] = ()
    held_out: HeldOutAnswers | None = None

    @property
    def is_ensemble(self) -> bool:
        return len(self.members) > 1

    @property
    def step(self) -> int:
        return max((member.step for member in self.members), default=0)

    @property
    def has_averages(self) -> bool:
        """Whether it was trained with a moving average of the weights."""
        if self.pretrained:
            return self.pretrained.is_average
        return any(checkpoints.has_averages(member.arrays) for member in self.members)

    def trained_on(self) -> np.ndarray:
        """Returns the digest of every file that any member was trained on."""
        return data_record.read_digests(member.folder for member in self.members if member.folder)

    def lacks_fit(self, member: Member) -> bool:
        """Returns whether `options` ask for something that has not been fitted for this member."""
        if member.fit is None:
            return bool(self.options)
        return bool(self.options.reject_unknown) and member.fit.detector is None

    def _temperature_of(self, member: Member) -> float:
        return member.fit.temperature if member.fit and self.options.calibrate else 1.0

    @property
    def temperature(self) -> float:
        """What the logits are divided by. An ensemble has none, since each of its members has its own."""
        return self._temperature_of(self.members[0]) if len(self.members) == 1 else 1.0

    @property
    def task(self) -> Task:
        """The task, with thresholds for the probabilities that this model gives."""
        return self.stored_task.at_temperature(self.temperature).with_operating_points(self.operating_points)

    @functools.cached_property
    def ood_detector(self) -> OodDetector | None:
        """None without reject_unknown. An ensemble's embeddings are its first member's, and so is its detector."""
        fit = self.members[0].fit if self.members else None
        if not self.options.reject_unknown or fit is None or fit.detector is None:
            return None
        return dataclasses.replace(fit.detector, threshold=fit.ood_threshold(self.options.reject_unknown))

    @functools.cached_property
    def arrays(self) -> Arrays:
        """All members' arrays as those of one network, with their temperatures folded in."""
        tempered = [_divided_logits(member.arrays, self._temperature_of(member)) for member in self.members]
        if not self.is_ensemble:
            return tempered[0]
        merged: Arrays = {}
        for index, arrays in enumerate(tempered):
            merged |= _as_member(arrays, index)
        return merged

    @property
    def weights(self) -> Arrays:
        """A value for each variable of the network."""
        return checkpoints.model_weights(self.arrays, self.uses_averages)

    @functools.cached_property
    def _differing_variables(self) -> frozenset[str]:
        """Those that are not the same in all members. The layers before the first of them run only once."""
        first = self.members[0].arrays
        differing = set(LOGITS_VARIABLES)
        for member in self.members[1:]:
            for name, array in member.arrays.items():
                if not np.array_equal(first.get(name, ()), array):
                    differing.add(name.removeprefix(AVERAGE))
        return frozenset(differing)

    def classifier(self, params: Params | None = None) -> Classifier:
        """Returns its network without the weights. Other `params` may build that for another precision or size."""
        params = params or self.params
        if self.is_ensemble:
            return EnsembleClassifier(params, len(self.members), self._differing_variables)
        return Classifier(params)

    def untrained(self, variables: Collection[str]) -> set[str]:
        """Returns the variables that pretrained weights have no value for: a new head, and quantization ranges."""
        if self.pretrained is None:
            return set()
        new = {name for name in variables if origin.starts_anew(self.pretrained, self.params, name)}
        return new | set(filter(quantization.is_range, variables))

    def load_into(self, executor: Executor) -> None:
        executor.load_weights(self.weights, skip=self.untrained(executor.spec.variables))

    def on_devices(self, engine: Engine, model_fn: ModelFn | None = None) -> ModelRunner:
        """Returns it built and loaded on the engine's devices. It must not be an export."""
        classifier = self.classifier()
        executor = build_executor(classifier, engine, model_fn)
        self.load_into(executor)
        return ModelRunner(classifier, executor, self.task, self.ood_detector)

    def runner(self, engine: Engine, model_fn: ModelFn | None = None) -> Runner:
        """Returns what answers for images."""
        return runners.load(self.export) if self.export else self.on_devices(engine, model_fn)
