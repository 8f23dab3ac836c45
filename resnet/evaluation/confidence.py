"""--calibrate and --reject_unknown: fitted once for a checkpoint, and then part of whatever uses it.

The temperature is folded into the last layer's weights, so no engine and no export format needs to know of it.
"""

import contextlib
import dataclasses

import numpy as np

from resnet.common.base import console, runtime
from resnet.common.base.errors import UserError
from resnet.common.base.stopwatch import Stopwatch
from resnet.common.engines.tf_distribute import TensorFlowEngine
from resnet.common.estimator.engine import Engine
from resnet.common.storage import checkpoints
from resnet.common.storage.checkpoints import AVERAGE, Arrays
from resnet.datasets.discovery import DataSet
from resnet.export import writing
from resnet.models import ensemble
from resnet.report import stored
from resnet.run.inputs import Inputs
from resnet.settings import checks, model_folder
from resnet.settings.params import FROM_PYTHON, Params
from resnet.settings.resolution import Settings
from resnet.startup import settling
from resnet.startup.job import Job
from resnet.tasks import calibration, ood
from resnet.tasks.ood import OodDetector
from resnet.trained import confidence_store as store
from resnet.trained.confidence_store import Fit, Wishes
from resnet.trained.origin import Origin, estimator_for
from resnet.training.model_fn import Classifier

_MOST_VALIDATION, _MOST_TRAINING, _TRAINING_OF_A_CLASS = 10_000, 5_000, 20
Fitted = tuple[Fit, OodDetector | None]


def _wishes(settings: Settings, folder: str) -> Wishes:
    given = {name: settings.given[name] for name in vars(Wishes()) if name in settings.given}
    return dataclasses.replace(store.wishes(folder), **given)


def _remember(settings: Settings) -> None:
    """What is turned on stays on for the folder. What is turned off is off for this command."""
    if folder := settings.params.model_dir:
        turned_on = {name: value for name, value in vars(_wishes(settings, folder)).items() if value}
        store.keep(folder, dataclasses.replace(store.wishes(folder), **turned_on))


def before_training(settings: Settings, data: DataSet, is_chief: bool) -> None:
    params = settings.params
    if _wishes(settings, params.model_dir) and params.data_dir != FROM_PYTHON:
        _require_validation(data)
    if is_chief:
        _remember(settings)


def _require_validation(data: DataSet) -> None:
    if not data.split("validation").shards:
        raise UserError("calibrate and reject_unknown are fitted on real images, and this data is fake.")


def _tempered(origin: Origin, temperatures: dict[str, float]) -> Origin:
    """`temperatures` is by the prefix of each member's variables."""
    factors = {f"{kind}{prefix}logits": value for prefix, value in temperatures.items() for kind in ("", AVERAGE)}
    arrays = {
        name: one / factors[layer] if (layer := name.rpartition("/")[0]) in factors else one
        for name, one in origin.arrays.items()
    }
    kind = "checkpoint" if origin.checkpoint else "start"
    return dataclasses.replace(origin, **{kind: dataclasses.replace(getattr(origin, kind), arrays=arrays)})


def _weights(params: Params, origin: Origin) -> Arrays:
    averaged = params.export_moving_average if params.mode == "export" else params.moving_average_decay > 0
    return checkpoints.model_weights(origin.arrays, averaged)


@dataclasses.dataclass
class Confidence:
    """For one command. `live` is a training run's own model, with whatever features it has cached."""

    engine: Engine
    job: Job
    data: DataSet | None
    live: Inputs | None = None

    def _inputs(self, settings: Settings, origin: Origin) -> Inputs:
        params, is_alone = settings.params, self.engine.devices.is_one_process
        if self.live and is_alone:
            return self.live
        try:
            if self.data is None:
                checks.check_data_dir(params)
                self.data = settling.data_of(settings, self.job)
            data = self.data.for_model(settings)
            _require_validation(data)
        except UserError as error:
            raise UserError(
                f"These weights have no temperature or familiarity yet, and fitting them needs the data: {error} "
                "To go without, pass --nocalibrate --reject_unknown=0."
            ) from None
        classifier = Classifier(params if is_alone else dataclasses.replace(writing.plain(params), jit_compile=False))
        estimator = estimator_for(
            classifier, origin, self.engine if is_alone else TensorFlowEngine(), self.job.model_fn
        )
        return Inputs(settings, data, classifier, estimator, Stopwatch())

    def _fit(self, settings: Settings, origin: Origin, wanted: Wishes) -> Fitted:
        params, inputs, task = settings.params, self._inputs(settings, origin), settings.params.task
        inputs.estimator.load_weights(_weights(params, origin))
        labels, logits, embeddings = inputs.outputs("validation", _MOST_VALIDATION)
        temperature, found, scores = calibration.temperature(task, labels, logits), None, tuple[float, ...]()
        if wanted.calibrate:
            bins = [calibration.reliability(task, labels, task.probabilities(logits / t)) for t in (1, temperature)]
            before, after = map(calibration.error, bins)
            text = f"a temperature of {temperature:g} takes the calibration error from {before:.1%} to {after:.1%}"
            console.titled([("Calibrate", f"{text}, on {len(labels):,} validation images")])
            if params.model_dir and self.engine.devices.is_chief:
                stored.write(params.model_dir, stored.Calibration(origin.step, temperature, *bins))
        if wanted.reject_unknown:
            most = max(_MOST_TRAINING, _TRAINING_OF_A_CLASS * params.num_label_classes)
            counted = inputs.classifier.network.last_stage_in_features(params.head)
            found = ood.fitted(inputs.outputs("train", most)[2], params.num_label_classes, counted)
            scores = tuple(np.sort(found.of(embeddings)).tolist())
            least = ood.threshold(scores, wanted.reject_unknown)
            kept = f"{sum(one >= least for one in scores):,} of {len(scores):,} validation images"
            console.titled([("Unknown", f"an image is known from a familiarity of {least:.3f}, which keeps {kept}")])
        return Fit(origin.step, inputs.data.split("validation").identity, temperature, scores), found

    def _of_one(self, settings: Settings, origin: Origin, folder: str, wanted: Wishes) -> Fitted:
        params, key = settings.params, store.key(_weights(settings.params, origin), settings.params)
        found = store.read(params.model_dir, key) or store.read(folder, key)
        validation = self.data.splits.get("validation") if self.data and params.evaluates else None
        is_asked_again = validation and any(map(settings.given.get, vars(wanted)))
        if (
            found
            and (found[1] or not wanted.reject_unknown)
            and not (is_asked_again and validation and validation.identity != found[0].data)
        ):
            return found
        with contextlib.nullcontext() if self.engine.devices.is_one_process else runtime.on_this_cpu():
            found = self._fit(settings, origin, wanted)
        if params.model_dir and self.engine.devices.is_chief:
            store.write(params.model_dir, key, *found)
        return found

    def applied(self, settings: Settings, origin: Origin) -> tuple[Settings, Origin]:
        """`settings` are those of a mode that does not train."""
        params, learnt = settings.params, settings.params.learnt
        folders = model_folder.fold_folders(params.model_dir, origin.folds) or [_folder_of(params, origin)]
        wanted = _wishes(settings, folders[0])
        if origin.export or params.eval_timeout is not None or not wanted:
            return settings, origin
        if origin.folds:
            fits = [_of_fold(params, origin, member, folder, wanted) for member, folder in enumerate(folders)]
        else:
            fits = [self._of_one(settings, origin, folders[0], wanted)]
            if self.engine.devices.is_chief:
                _remember(settings)
        fit, found = fits[0]
        if wanted.reject_unknown and found:
            found = dataclasses.replace(found, threshold=ood.threshold(fit.scores, wanted.reject_unknown))
            learnt = dataclasses.replace(learnt, familiarity=found)
        if wanted.calibrate:
            origin = _tempered(
                origin, {ensemble.prefix(member): one.temperature for member, (one, _) in enumerate(fits)}
            )
        if wanted.calibrate and not origin.folds:  # The folds' thresholds are chosen on calibrated probabilities.
            thresholds = calibration.thresholds_at(learnt.thresholds, fit.temperature)
            learnt = dataclasses.replace(learnt, temperature=fit.temperature, thresholds=thresholds)
        return dataclasses.replace(settings, params=dataclasses.replace(params, learnt=learnt)), origin


def _folder_of(params: Params, origin: Origin) -> str:
    """Of the checkpoint, or of start weights that are a model folder's."""
    return origin.start.folder if origin.start and origin.start.folder else params.model_dir


def _of_fold(params: Params, origin: Origin, member: int, folder: str, wanted: Wishes) -> Fitted:
    weights, others = _weights(params, origin), tuple(map(ensemble.prefix, range(1, origin.folds)))
    own = {name: weights[ensemble.prefix(member) + name] for name in weights if not name.startswith(others)}
    found = store.read(folder, store.key(own, params))
    if found is None or (wanted.reject_unknown and not found[1]):
        raise UserError(
            f"calibrate and reject_unknown are fitted fold by fold, and {folder} lacks that for these weights. Repeat "
            "the training command with them: it trains nothing more."
        )
    return found
