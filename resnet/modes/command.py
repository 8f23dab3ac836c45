"""Runs the mode that one command asks for."""

from resnet.catalog import backbones
from resnet.common.base import console
from resnet.common.base.errors import UserError
from resnet.common.base.stopwatch import Stopwatch
from resnet.common.config.schema import Values
from resnet.common.devices import faults
from resnet.common.storage.checkpoints import CheckpointFolder
from resnet.datasets.tfrecords import manifest
from resnet.modes import cross_validate
from resnet.predictor import RunnerPredictor
from resnet.settings.params import SCHEMA
from resnet.startup import hardware, start
from resnet.startup.job import Job, Outcome


def _run_once(given: Values, job: Job) -> Outcome:
    stopwatch = Stopwatch()
    with start.started(given, job) as (settings, data, origin, engine):
        from resnet.evaluation.confidence import Confidence
        from resnet.export import writing  # These import TensorFlow, which has to wait for the start.
        from resnet.modes import audit, evaluate, find_lr, predict, train
        from resnet.startup import crop_check, summary
        from resnet.startup.provenance import Provenance

        summary.show(params := settings.params, engine.devices, data, origin)
        if not params.trains:
            settings, origin = Confidence(engine, job, data).applied(settings, origin)
        if params.mode == "export":
            return Outcome(
                export_path=writing.export(settings, data, origin.arrays, origin.step, job.spares_same_export)
            )
        if data is None:
            predict.run(settings, None, origin, engine, job.model_fn)
            return Outcome()
        if params.mode == "audit":
            audit.run(params, data, origin, engine)
            return Outcome()
        provenance = Provenance(settings, data, origin.checkpoint is not None)
        provenance.refuse_moved_classes()
        if params.evaluates or params.mode == "predict":
            provenance.warn_of_seen_images(params.eval_split if params.evaluates else data.split_to_predict)
        if params.mode == "predict":
            predict.run(settings, data, origin, engine, job.model_fn)
            return Outcome()
        if not params.trains:
            scored = evaluate.run(settings, data, origin, engine, job, stopwatch, provenance)
            return Outcome(scored.as_result(params.eval_split))
        crop_check.warn_of_what_is_dropped(settings, data.split("train"))
        if params.mode == "find_lr" and not params.preview:
            find_lr.run(settings, data, origin, engine, job, stopwatch)
            return Outcome()
        return train.run(settings, data, origin, engine, job, stopwatch, provenance)


def _on_a_whole_cache(given: Values, job: Job) -> Outcome:
    try:
        return _run_once(given, job)
    except manifest.DamagedError as error:
        from resnet.datasets.convert import image_cache

        if not image_cache.discard(error.path):
            raise
        if hardware.Hardware(SCHEMA.build(given)).cluster.has_peers:
            raise UserError(
                f"The cache's {error.path} is damaged. Start every worker again: it is made anew."
            ) from None
        console.warning(f"The cache's {error.path} is damaged. Converting the images again, and going on.")
    return _run_once(given, job)


def run(given: Values, job: Job) -> Outcome:
    params = SCHEMA.build(given)
    if params.list_backbones:
        console.info(backbones.listing())
        return Outcome()
    if not ((cluster := hardware.Hardware(params).cluster).is_chief or cluster.has_peers):
        console.notice(f"Only the chief, the first of the hosts, runs --mode={params.mode}.")
        return Outcome()
    if (of_folds := cross_validate.whole_command(given)) is not None:
        return cross_validate.run(of_folds, job, _on_a_whole_cache, cluster.is_chief)
    return _on_a_whole_cache(given, job)


def run_and_reconnect(given: Values, job: Job) -> Outcome:
    """As `run`, but starts the process again when a remote TPU has a passing fault."""
    try:
        return run(given, job)
    except faults.ConnectionLostError as error:
        folder = given.get("model_dir")
        faults.restart(error, max(CheckpointFolder(folder).steps() if folder else [], default=0))


def predictor(given: Values, job: Job) -> RunnerPredictor:
    """The model that --mode=predict would use, for images that the caller has."""
    with start.started(given, job) as (settings, _, origin, engine):
        from resnet.evaluation.confidence import Confidence
        from resnet.modes import predict

        settings, origin = Confidence(engine, job, None).applied(settings, origin)
        return RunnerPredictor(
            predict.runner_for(settings.params, origin, engine, job.model_fn), settings.params.class_names
        )
