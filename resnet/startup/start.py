"""The one place that starts a run. All that can be refused without TensorFlow is refused before it is imported."""

import contextlib
from collections.abc import Iterator
from typing import TYPE_CHECKING, NamedTuple

from resnet.catalog import backbones
from resnet.common.base import console, runtime
from resnet.common.base.errors import UserError
from resnet.common.config.schema import Values
from resnet.common.storage import claim, files
from resnet.common.storage.checkpoints import CheckpointFolder
from resnet.settings import checks, model_folder, need
from resnet.settings.draft import Caution, Facts
from resnet.settings.params import SCHEMA, Params
from resnet.settings.resolution import Settings, resolve
from resnet.startup import export_settings
from resnet.startup.hardware import Hardware
from resnet.startup.job import Job
from resnet.trained import folds

if TYPE_CHECKING:
    from resnet.common.estimator.engine import Engine
    from resnet.datasets.discovery import DataSet
    from resnet.trained.origin import Origin


class Started(NamedTuple):
    settings: Settings
    data: "DataSet | None"
    origin: "Origin"
    engine: "Engine"


def folder_facts(params: Params) -> Facts:
    if not params.model_dir or params.mode == "audit":
        return Facts()
    folder = CheckpointFolder(params.model_dir)
    if not params.trains and (count := model_folder.folds_in(saved := model_folder.read(params.model_dir))):
        has_best = all(one.best() for one in folds.checkpoint_folders(params.model_dir, count))
        return Facts(saved, has_checkpoint=True, has_best=has_best, folds=count)
    if params.mode == "eval" and params.eval_timeout is not None and not params.resnet_checkpoint:
        folder.wait_for_step_after(-1, params.eval_timeout)
    if folder.steps():
        saved = model_folder.read(params.model_dir)
        if saved is None:
            raise UserError(
                f"{params.model_dir} has checkpoints but no {model_folder.FILE_NAME}. Copy the whole folder."
            )
        return Facts(saved, has_checkpoint=True, has_best=folder.best() is not None)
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
    return Facts(saved if params.trains and not params.data_dir else None)


def _check_paths(params: Params, hardware: Hardware) -> None:
    backbones.canonical(params.backbone)  # The folder may be of a backbone that a script registers.
    if params.needs_data:
        checks.check_data_dir(params)
        if params.mode not in ("predict", "export"):
            hardware.check_data_is_reachable(params.data_dir)
    if params.exports and hardware.cluster.is_chief and not params.preview:
        files.require_writable(params.export_dir, "export_dir")
    if params.model_dir and params.mode in ("eval", "predict") and hardware.cluster.is_chief:
        files.require_writable(params.model_dir, "model_dir")


@contextlib.contextmanager
def started(command: Values, job: Job | None = None) -> Iterator[Started]:
    """Within it the model folder is claimed, and the faults of devices and shards are explained."""
    params, job = SCHEMA.build(command), job or Job()
    with runtime.as_a_command(params.verbose), contextlib.ExitStack() as stack:
        hardware = Hardware(params)  # First: a look at a bucket imports TensorFlow, and some TPUs need setting up.
        checks.check_command(params)
        export = export_settings.named_by(params)
        if params.trains and hardware.cluster.is_chief:
            files.require_writable(params.model_dir, "model_dir")
            if not params.is_dry_run:
                stack.enter_context(claim.claimed(params.model_dir))
        if export:
            command, saved = export_settings.for_export(command, export)
            facts, hardware = Facts(saved), Hardware(SCHEMA.build(command))
        else:
            facts = folder_facts(params)
        _check_paths(params := resolve(command, facts).params, hardware)
        if params.trains and params.train_batch_size == 1:
            runtime.avoid_onednn()
        stack.enter_context(hardware.faults_explained(lambda: params))
        engine = hardware.engine_among(job.engines)
        from resnet.datasets.tfrecords import record_scan
        from resnet.startup import settling

        settings, data, origin = settling.settle(command, facts, engine.devices, export, job)
        for text in settings.notices:
            if not (job.has_settings_for_every_mode and need.OTHER_MODE in text):
                (console.warning if isinstance(text, Caution) else console.notice)(text)
        params, splits = settings.params, data.splits.values() if data else ()
        with record_scan.naming_bad_shards([split for split in splits if split.keys.label and split.classes]):
            yield Started(settings, data, origin, engine)
        engine.barrier()  # A worker that left before the chief has exported would abort it.
