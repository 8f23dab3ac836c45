"""Runs the mode that one command asks for."""

from typing import TYPE_CHECKING

from resnet.catalog import backbones
from resnet.common.base import console
from resnet.common.base.stopwatch import Stopwatch
from resnet.common.config.schema import Values
from resnet.common.devices import faults
from resnet.common.storage.checkpoints import CheckpointFolder
from resnet.run import hardware, start
from resnet.settings.params import SCHEMA

if TYPE_CHECKING:
    from resnet.run.origin import ModelFn


def run(given: Values, model_fn: "ModelFn | None" = None) -> None:
    params, stopwatch = SCHEMA.build(given), Stopwatch()
    if params.list_backbones:
        return console.info(backbones.listing())
    if not ((cluster := hardware.Hardware(params).cluster).is_chief or cluster.has_peers):
        return console.notice(f"Only the chief, the first of the hosts, runs --mode={params.mode}.")
    with start.started(given) as (settings, data, origin, engine):
        from resnet.export import writing  # These import TensorFlow, which has to wait for the start.
        from resnet.modes import evaluate, predict, train
        from resnet.run import summary

        summary.show(settings.params, engine.devices, data, origin)
        if params.mode == "export":
            writing.export(settings, data, origin.arrays, origin.step)
        elif params.mode == "predict":
            predict.run(settings, data, origin, engine, model_fn)
        else:
            assert data is not None, "training and evaluation are refused without data"
            (train if params.trains else evaluate).run(settings, data, origin, engine, model_fn, stopwatch)
    return None


def run_and_reconnect(given: Values, model_fn: "ModelFn | None" = None) -> None:
    """As `run`, but starts the process again when a remote TPU has a passing fault."""
    try:
        run(given, model_fn)
    except faults.ConnectionLostError as error:
        folder = given.get("model_dir")
        faults.restart(error, max(CheckpointFolder(folder).steps() if folder else [], default=0))
