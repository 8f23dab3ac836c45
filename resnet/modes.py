"""Runs a command. Everything that can be refused without TensorFlow is refused before it is imported."""

import contextlib
import importlib
from collections.abc import Callable
from typing import Any

from resnet import backbone_list, backbones, export_settings, model_folder, precedence, setting_checks
from resnet.common import claim, console, device_faults, files, runtime
from resnet.common.checkpoints import CheckpointFolder
from resnet.common.errors import UserError
from resnet.common.settings import Settings, Values
from resnet.common.stopwatch import Stopwatch
from resnet.exports import Export
from resnet.hardware import Hardware
from resnet.model_folder import Saved
from resnet.resnet_params import SCHEMA, Params

ModelFn = Callable[[Any], Any]  # From an EstimatorSpec to another. That class needs TensorFlow.


def _saved_settings(params: Params) -> Saved | None:
    if not params.model_dir:
        return None
    folder = CheckpointFolder(params.model_dir)
    if params.mode == "eval" and params.eval_timeout is not None and not params.resnet_checkpoint:
        folder.wait_for_step_after(-1, params.eval_timeout)
    if folder.steps():
        saved = model_folder.read(params.model_dir)
        if saved is None:
            raise UserError(
                f"{params.model_dir} has checkpoints but no {model_folder.FILE_NAME}. Copy the whole folder."
            )
        return saved
    if model_folder.holds_tf1_checkpoint(params.model_dir):
        raise UserError(
            f"{params.model_dir} holds a TF1 checkpoint. Give it as --resnet_checkpoint, with another --model_dir."
        )
    if not (params.trains or params.resnet_checkpoint):
        raise UserError(
            f"{params.model_dir} has no checkpoint to {params.mode}. Train first, or give --resnet_checkpoint."
        )
    # A run that never reached a checkpoint binds nothing, unless the command relies on it to name the data.
    saved = model_folder.read(params.model_dir)
    return saved if params.trains and not params.data_dir else None


def _run_job(
    given: Values,
    settings: Settings[Params],
    saved: Saved | None,
    hardware: Hardware,
    model_fn: ModelFn | None,
    export: Export | None,
) -> None:
    if settings.params.trains and settings.params.train_batch_size == 1:
        runtime.avoid_onednn()
    stopwatch = Stopwatch()
    with hardware.faults_explained(settings):
        devices = hardware.connect()
        from resnet import job, job_summary, record_scan
        from resnet.common import distribution

        prepared = job.prepare(given, settings, saved, devices, export)
        prepared.user_model_fn, prepared.stopwatch = model_fn, stopwatch
        job_summary.show(prepared)
        params = prepared.params
        mode = importlib.import_module(f"resnet.mode_{'train' if params.trains else params.mode}")
        splits = [split for split in prepared.data.splits.values() if split.layout.label] if prepared.data else []
        with record_scan.naming_bad_shards(splits, len(prepared.label_map)):
            mode.run(prepared)
        distribution.largest(devices.strategy, 0)  # A worker that left before the chief has exported would abort it.


def run(given: Values, model_fn: ModelFn | None = None) -> None:
    """Runs the mode that `given`, the merged settings of one command, asks for."""
    params = SCHEMA.build(given)
    if params.list_backbones:
        console.info(backbone_list.text())
        return
    runtime.show_tensorflow_messages(params.verbose)
    hardware = Hardware(params)  # First: a look at a bucket imports TensorFlow, and some TPUs must be set up before.
    is_chief = hardware.cluster.is_chief
    if not (is_chief or hardware.cluster.has_peers):
        console.notice(f"Only the chief of TF_CONFIG runs --mode={params.mode}.")
        return
    setting_checks.check_command(params)
    if export := export_settings.named_by(params):
        given, settings = export_settings.for_export(given, export)
        params = settings.params
        hardware = Hardware(params)
    with contextlib.ExitStack() as stack:
        if params.trains and is_chief:
            files.require_writable(params.model_dir, "model_dir")
            if not params.preview:
                stack.enter_context(claim.claimed(params.model_dir))
        saved = None if export else _saved_settings(params)
        if not export:
            settings = precedence.over_saved(given, saved)
        backbones.canonical(settings.params.backbone)  # The folder may be of a backbone that a script registers.
        if setting_checks.needs_data(settings.params):
            setting_checks.check_data_dir(settings.params)
            if params.mode not in ("predict", "export"):
                hardware.check_data_is_reachable(settings.params.data_dir)
        if params.exports and is_chief and not params.preview:
            files.require_writable(params.export_dir, "export_dir")
        if params.model_dir and params.mode in ("eval", "predict") and is_chief:
            files.require_writable(params.model_dir, "model_dir")
        _run_job(given, settings, saved, hardware, model_fn, export)


def run_and_reconnect(given: Values, model_fn: ModelFn | None = None) -> None:
    """As `run`, but starts the process again when a remote TPU has a passing fault."""
    try:
        run(given, model_fn)
    except device_faults.ConnectionLostError as error:
        folder = given.get("model_dir")
        device_faults.restart(error, max(CheckpointFolder(folder).steps() if folder else [], default=0))
