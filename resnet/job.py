"""Everything a mode needs, settled before any long work: the settings, the devices, the data and the weights."""

import dataclasses
import functools
from collections.abc import Callable, Sequence

from resnet import (
    class_names,
    class_weights,
    datasets,
    derivation,
    device_settings,
    precedence,
    quantization,
    setting_checks,
    weights_import,
)
from resnet.common import checkpoints, console, files, runtime
from resnet.common.checkpoints import Checkpoint, CheckpointFolder
from resnet.common.distribution import Devices
from resnet.common.errors import UserError
from resnet.common.estimator import Estimator
from resnet.common.settings import Settings, Values
from resnet.common.specs import EstimatorSpec, RunConfig
from resnet.common.stopwatch import Stopwatch
from resnet.datasets import DataSet
from resnet.exports import Export
from resnet.head import LOGITS_VARIABLES, is_head_variable
from resnet.model_fn import Classifier
from resnet.model_folder import Saved
from resnet.resnet_params import Params
from resnet.start_weights import StartWeights


@dataclasses.dataclass
class Job:
    """`checkpoint` is the model folder's; `start_weights` are read only where it has none."""

    settings: Settings[Params]
    devices: Devices
    data: DataSet | None
    label_map: Sequence[int]
    checkpoint: Checkpoint | None
    start_weights: StartWeights | None
    schedule_offset: float = 0.0
    class_weights: Sequence[float] = ()
    user_model_fn: Callable[[EstimatorSpec], EstimatorSpec] | None = None
    export: Export | None = None  # In place of any weights.
    stopwatch: Stopwatch = dataclasses.field(default_factory=Stopwatch)

    @functools.cached_property
    def params(self) -> Params:
        return self.settings.params

    @property
    def step(self) -> int:
        return self.checkpoint.step if self.checkpoint else 0

    def require_data(self) -> DataSet:
        assert self.data is not None, "prepare() finds the data for every mode that reads it"
        return self.data

    @functools.cached_property
    def classifier(self) -> Classifier:
        return Classifier(self.params, self.schedule_offset, self.class_weights)

    def model_fn_of(self, classifier: Classifier) -> Callable[[Params], EstimatorSpec]:
        adapt = self.user_model_fn
        return classifier.model_fn if adapt is None else lambda params: adapt(classifier.model_fn(params))

    def weights_of(self, checkpoint: Checkpoint) -> checkpoints.Arrays:
        """What eval and predict use: the moving average, where the run keeps one."""
        averaged = self.params.moving_average_decay > 0 and not self.params.trains
        return checkpoints.model_weights(checkpoint.arrays, averaged)

    @functools.cached_property
    def estimator(self) -> Estimator[Params]:
        """The Estimator, holding the checkpoint's weights, the start weights or fresh ones."""
        params = self.params
        config = RunConfig(
            params.train_batch_size,
            params.eval_batch_size,
            self.devices.strategy,
            params.iterations_per_loop,
            accumulation_steps=params.grad_accum_steps,
            refresh_batches=params.bn_refresh_batches,
            jit_compile=params.jit_compile,
            static_shapes=params.jit_compile or self.devices.kind != "CPU",
            scales_loss=params.precision == "float16",
        )
        estimator = Estimator(self.model_fn_of(self.classifier), params.model_dir, config, params)
        if self.checkpoint is not None:
            estimator.load_weights(self.weights_of(self.checkpoint))
        elif self.start_weights is not None:
            anew = [name for name in estimator.spec.variables if self.starts_anew(name) or quantization.is_range(name)]
            estimator.load_weights(self.start_weights.arrays, anew)
        return estimator

    def starts_anew(self, variable: str) -> bool:
        """Whether a variable does not take the start weights' value."""
        weights, params = self.start_weights, self.params
        if weights is None or self.keeps_head:
            return False
        # A flattened map has another length at another size.
        same_size = params.head_pooling != "flatten" or weights.preprocessing.get("image_size") == params.image_size
        return variable in LOGITS_VARIABLES if weights.head == params.head and same_size else is_head_variable(variable)

    @property
    def keeps_head(self) -> bool:
        """Whether the start weights' head is for these classes. The same count of other classes is not enough."""
        weights, names = self.start_weights, self.params.class_names
        if weights is None or weights.num_classes != len(names) or weights.head != self.params.head:
            return False
        unnamed = class_names.numbered(len(names))
        return not self.params.trains or weights.class_names in ((), names, unnamed) or names == unnamed


def _weights(
    settings: Settings[Params], given: Values, saved: Saved | None
) -> tuple[Checkpoint | None, StartWeights | None]:
    params = settings.params
    folder = CheckpointFolder(params.model_dir)
    if params.early_stopping_patience and params.eval_timeout is None and params.model_dir:
        settings.derive(checkpoint="best" if params.mode == "train_and_eval" or folder.best() else "latest")
    choice = "latest" if params.trains else settings.params.checkpoint
    if params.model_dir and folder.steps():
        before = saved.in_force.get("resnet_checkpoint", "") if saved else ""
        if given.get("resnet_checkpoint") not in (None, before):
            console.notice(f"resnet_checkpoint has no effect: {params.model_dir} has checkpoints of its own.")
        settings.force(resnet_checkpoint=before)
        return folder.load_named(choice), None
    if not params.resnet_checkpoint:
        return None, None
    weights = weights_import.load(params.resnet_checkpoint, choice, settings.given)
    if not params.trains and settings.given.get("num_label_classes", weights.num_classes) != weights.num_classes:
        raise UserError(f"{weights.source} has {weights.num_classes} classes. Train it to get another number.")
    if not (params.trains or weights.num_classes):
        raise UserError(f"{weights.source} has no classifier head, so it can only be trained from.")
    return None, weights


def _notice_missing_average(given: Values, checkpoint: Checkpoint | None, weights: StartWeights | None) -> None:
    has_average = checkpoints.has_averages(checkpoint.arrays) if checkpoint else weights and weights.is_average
    for name in ("moving_average_decay", "export_moving_average"):
        if given.get(name) and not has_average:
            console.notice(f"{name} has no effect: these weights were trained without a moving average.")


def prepare(
    given: Values, settings: Settings[Params], saved: Saved | None, devices: Devices, export: Export | None = None
) -> Job:
    """`given` is what this command set; `settings` has it laid over `saved`, and is completed here."""
    checkpoint, weights = (None, None) if export else _weights(settings, given, saved)
    if settings.params.data_dir == "demo" and settings.params.trains and checkpoint is None and weights is None:
        derivation.for_demo(settings)
    if weights is not None:
        derivation.from_start_weights(settings, weights)
    derivation.from_backbone(settings)
    setting_checks.refuse_conflicts(settings.params, settings.given)
    with runtime.on_this_cpu():
        data = datasets.discover(settings) if setting_checks.needs_data(settings.params) else None
    derivation.classes(settings, data, weights)
    device_settings.derive(settings, devices)
    label_map: Sequence[int] = ()
    offset = 0.0
    if data is not None and settings.params.mode != "export":  # Any images can calibrate an export.
        shards = [shard for split in data.splits.values() for shard in split.shards]
        if (
            devices.is_remote_tpu
            and settings.params.mode != "predict"
            and not all(files.is_remote(s.path) for s in shards)
        ):
            raise UserError("A remote TPU needs TFRecords. Convert the images with tools/datasets/imagenet_to_gcs.py.")
        renamed = "class_names" in settings.given
        label_map = class_names.label_map(data.class_names, data.num_classes, settings.params.class_names, renamed)
        derivation.counts(settings, data)
        if settings.params.trains:
            data.split("train")
            progress = (checkpoint.step, checkpoint.state["examples_seen"]) if checkpoint else (0, 0)
            offset = derivation.recipe(settings, devices, *progress)
        if settings.params.evaluates:
            data.split(settings.params.eval_split)
    params = settings.params
    setting_checks.notice_without_effect(given, params, data.unused_settings if data else ())
    if not params.trains:
        _notice_missing_average(given, checkpoint, weights)
    if params.trains and checkpoint and saved and (changes := precedence.differences(saved, params)):
        console.notice("These settings differ from the folder's, and apply from here on:\n  " + "\n  ".join(changes))
    with runtime.on_this_cpu():
        loss_weights = class_weights.resolve(params, data.split("train"), label_map) if data and params.trains else ()
    return Job(settings, devices, data, label_map, checkpoint, weights, offset, loss_weights, export=export)
