"""The one place that starts a run. All that can be refused without TensorFlow is refused before it is imported."""

import contextlib
import dataclasses
from collections.abc import Iterator

from resnet.catalog import backbones
from resnet.common.base import runtime
from resnet.common.base.errors import UserError
from resnet.common.base.stopwatch import Stopwatch
from resnet.common.storage import claim, files
from resnet.settings import checks, resolution
from resnet.settings.draft import Draft, Facts
from resnet.settings.need import ModeNeed
from resnet.settings.params import Given
from resnet.settings.resolution import Settings
from resnet.startup import exports, saved_settings
from resnet.startup.context import Context
from resnet.startup.hardware import Hardware
from resnet.startup.job import Job


def _check_data_dir(given: Given, draft: Draft, hardware: Hardware) -> None:
    if draft.facts.has_checkpoint and not draft.data_dir and "data_dir" not in given.values:
        raise UserError(f"{draft.model_dir} was trained from an input_fn. Give one again, or a data_dir.")
    checks.check_data_dir(draft)
    if draft.mode_spec.always_reads_data:
        hardware.check_data_is_reachable(draft.data_dir)


def _check_paths(given: Given, draft: Draft, hardware: Hardware, job: Job) -> None:
    backbones.canonical(draft.backbone)  # The folder may be of a backbone that a script registers.
    if draft.needs_data and not (given.has_input_fn or job.brings_images):
        _check_data_dir(given, draft, hardware)
    if not hardware.cluster.is_chief:
        return
    if draft.exports and not draft.is_dry_run:
        files.require_writable(draft.export_dir, "export_dir")
    if draft.model_dir and draft.mode_spec.writes_to_model_dir and not draft.learns_classes:
        files.require_writable(draft.model_dir, "model_dir")


def _show_notices(settings: Settings, job: Job) -> None:
    for notice in settings.notices:
        is_for_another_mode = isinstance(notice.unmet_need, ModeNeed)
        if not (is_for_another_mode and job.has_settings_for_every_mode):
            notice.show()


@contextlib.contextmanager
def started(given: Given, job: Job | None = None) -> Iterator[Context]:
    """Yields the started command. Within it the model folder is claimed, and faults of devices and shards explained."""
    job = job or Job()
    stopwatch = Stopwatch()
    with runtime.as_a_command(given.verbose), contextlib.ExitStack() as stack:
        hardware = Hardware(given)  # First: a look at a bucket imports TensorFlow, and some TPUs need setting up.
        checks.check_command(given, reads_data=not job.brings_images)
        export = exports.named_by(given)
        if given.learns_classes and hardware.cluster.is_chief:
            files.require_writable(given.model_dir, "model_dir")
            if not given.is_dry_run:
                stack.enter_context(claim.claimed(given.model_dir))
        if export:
            given, facts = exports.settings_of(export, given)
            hardware = Hardware(given)
        elif job.searches:
            facts = Facts(is_search=True)
        else:
            facts = saved_settings.folder_facts(given)
        if facts.saved:
            facts = dataclasses.replace(facts, saved=saved_settings.for_this_data(facts.saved, given))
        draft = resolution.make_draft(given, facts)
        _check_paths(given, draft, hardware, job)
        if draft.trains and draft.train_batch_size == 1:
            runtime.avoid_onednn()

        settings: Settings | None = None
        stack.enter_context(hardware.faults_explained(lambda: settings.params if settings else draft))
        engine = hardware.engine_among(job.engines)
        from resnet.datasets.tfrecords import record_scan  # These import TensorFlow, which had to wait for the engine.
        from resnet.startup import settling

        settings, data, origin = settling.settle(given, facts, engine.devices, export, job)
        if job.shows_notices:
            _show_notices(settings, job)
        splits = data.splits.values() if data else ()
        with record_scan.naming_bad_shards([split for split in splits if split.keys.label and split.classes]):
            yield Context(settings, data, origin, engine, job, stopwatch)
        engine.barrier()  # A worker that left before the chief has exported would abort it.
