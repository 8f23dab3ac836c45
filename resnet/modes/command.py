"""Runs the mode that one command asks for."""

from typing import TYPE_CHECKING

from resnet.catalog import backbones
from resnet.common.base import console
from resnet.common.base.errors import UserError
from resnet.common.base.stopwatch import Stopwatch
from resnet.common.config.schema import Values
from resnet.common.devices import faults
from resnet.common.storage.checkpoints import CheckpointFolder
from resnet.datasets import manifest
from resnet.run import hardware, start
from resnet.settings.params import SCHEMA

if TYPE_CHECKING:
    from resnet.run.origin import ModelFn


def _run_once(given: Values, model_fn: "ModelFn | None") -> None:
    stopwatch = Stopwatch()
    with start.started(given) as (settings, data, origin, engine):
        from resnet.export import writing  # These import TensorFlow, which has to wait for the start.
        from resnet.modes import evaluate, predict, train
        from resnet.run import summary
        from resnet.run.provenance import Provenance

        summary.show(params := settings.params, engine.devices, data, origin)
        if params.mode == "export":
            writing.export(settings, data, origin.arrays, origin.step)
            return
        if data is None:
            predict.run(settings, None, origin, engine, model_fn)
            return
        provenance = Provenance(settings, data, origin.checkpoint is not None)
        provenance.refuse_moved_classes()
        if params.evaluates or params.mode == "predict":
            provenance.warn_of_seen_images(params.eval_split if params.evaluates else data.split_to_predict)
        if params.mode == "predict":
            predict.run(settings, data, origin, engine, model_fn)
        elif params.trains:
            train.run(settings, data, origin, engine, model_fn, stopwatch, provenance)
        else:
            evaluate.run(settings, data, origin, engine, model_fn, stopwatch)


def run(given: Values, model_fn: "ModelFn | None" = None) -> None:
    params = SCHEMA.build(given)
    if params.list_backbones:
        return console.info(backbones.listing())
    if not ((cluster := hardware.Hardware(params).cluster).is_chief or cluster.has_peers):
        return console.notice(f"Only the chief, the first of the hosts, runs --mode={params.mode}.")
    try:
        return _run_once(given, model_fn)
    except manifest.DamagedError as error:
        from resnet.datasets import image_cache

        if not image_cache.discard(error.path):
            raise
        if cluster.has_peers:
            raise UserError(
                f"The cache's {error.path} is damaged. Start every worker again: it is made anew."
            ) from None
        console.warning(f"The cache's {error.path} is damaged. Converting the images again, and going on.")
    return _run_once(given, model_fn)


def run_and_reconnect(given: Values, model_fn: "ModelFn | None" = None) -> None:
    """As `run`, but starts the process again when a remote TPU has a passing fault."""
    try:
        run(given, model_fn)
    except faults.ConnectionLostError as error:
        folder = given.get("model_dir")
        faults.restart(error, max(CheckpointFolder(folder).steps() if folder else [], default=0))
