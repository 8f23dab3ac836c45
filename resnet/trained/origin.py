"""Where a command's weights come from, and the Executor that holds them."""

import dataclasses
from collections.abc import Callable

from resnet.catalog import class_names
from resnet.catalog.head import LOGITS_VARIABLES, is_head_variable
from resnet.catalog.pretrained import PretrainedWeights
from resnet.common.base import console
from resnet.common.base.errors import UserError
from resnet.common.estimator.engine import Engine
from resnet.common.estimator.executor import Executor
from resnet.common.estimator.specs import EstimatorSpec
from resnet.common.storage import checkpoints
from resnet.common.storage.checkpoints import Arrays, Checkpoint, CheckpointFolder
from resnet.inference.exports import Export
from resnet.models import quantization
from resnet.settings.draft import Facts
from resnet.settings.params import Learnt, Params
from resnet.settings.resolution import Settings
from resnet.tasks import thresholds
from resnet.trained import folds
from resnet.training.model_fn import Classifier, run_config
from resnet.weights import sources

ModelFn = Callable[[EstimatorSpec], EstimatorSpec]


@dataclasses.dataclass(frozen=True)
class Origin:
    """One at most is set: the model folder's checkpoint, else start weights, or an export in place of either."""

    checkpoint: Checkpoint | None = None
    start: PretrainedWeights | None = None
    export: Export | None = None
    folds: int = 0  # The checkpoint is of so many models, with `differing` variables.
    differing: frozenset[str] = frozenset()

    @property
    def step(self) -> int:
        return self.checkpoint.step if self.checkpoint else 0

    @property
    def arrays(self) -> Arrays:
        return source.arrays if (source := self.checkpoint or self.start) else {}

    def applied_to(self, settings: Settings) -> Settings:
        """Adds what was learnt with these weights."""
        params, found = settings.params, self.start.thresholds if self.start else ()
        if params.multi_label and self.checkpoint:
            found = thresholds.read(params.model_dir, self.step)
        will_choose = params.mode == "eval" and params.eval_split == "validation"
        if params.multi_label and not (found or self.export or will_choose):
            console.notice("Every tag's threshold is 0.5. To choose them on validation, run --mode=eval first.")
        learnt = Learnt(found, self.folds, self.differing)
        return dataclasses.replace(settings, params=dataclasses.replace(params, learnt=learnt))

    def keeps_head(self, params: Params) -> bool:
        """Whether the start weights' head is for these classes. The same count of other classes is not enough."""
        start, names = self.start, params.class_names
        if start is None or start.num_classes != len(names) or start.head != params.head:
            return False
        unnamed = class_names.numbered(len(names))
        return not params.trains or start.class_names in ((), names, unnamed) or names == unnamed

    def starts_anew(self, params: Params, variable: str) -> bool:
        """Whether a variable does not take the start weights' value."""
        if (start := self.start) is None or self.keeps_head(params):
            return False
        # A flattened map has another length at another size.
        same_size = params.head_pooling != "flatten" or start.preprocessing.get("image_size") == params.image_size
        return variable in LOGITS_VARIABLES if start.head == params.head and same_size else is_head_variable(variable)

    def load_into(self, estimator: Executor, params: Params) -> None:
        """Eval and predict use the moving average, where the run keeps one."""
        if self.checkpoint:
            averaged = params.moving_average_decay > 0 and not params.trains
            estimator.load_weights(checkpoints.model_weights(self.checkpoint.arrays, averaged))
        elif self.start:
            names = estimator.spec.variables
            estimator.load_weights(
                self.arrays, {n for n in names if self.starts_anew(params, n) or quantization.is_range(n)}
            )

    def notice_missing_average(self, asked: list[str]) -> None:
        if not (self.start.is_average if self.start else checkpoints.has_averages(self.arrays)):
            for name in asked:
                console.notice(f"{name} has no effect: these weights were trained without a moving average.")


def find(settings: Settings, facts: Facts) -> Origin:
    params = settings.params
    choice = "latest" if params.trains else params.checkpoint
    if facts.folds:
        checkpoint, differing = folds.merged(params.model_dir, facts.folds, choice)
        return Origin(checkpoint, folds=facts.folds, differing=differing)
    if facts.has_checkpoint:
        return Origin(CheckpointFolder(params.model_dir).load_named(choice))
    if not params.resnet_checkpoint:
        return Origin()
    start = sources.load(params.resnet_checkpoint, choice, settings.given)
    if not params.trains and settings.given.get("num_label_classes", start.num_classes) != start.num_classes:
        raise UserError(f"{start.source} has {start.num_classes} classes. Train it to get another number.")
    if not (params.trains or start.num_classes):
        raise UserError(f"{start.source} has no classifier head, so it can only be trained from.")
    return Origin(start=start)


def estimator_for(classifier: Classifier, origin: Origin, engine: Engine, adapt: ModelFn | None) -> Executor:
    """`adapt` is the user's `model_fn`."""
    model_fn = classifier.model_fn if adapt is None else lambda: adapt(classifier.model_fn())
    estimator = Executor(model_fn, run_config(classifier.params, engine.devices.kind), engine)
    origin.load_into(estimator, classifier.params)
    return estimator
