"""--time_limit: a search for the best model; or, with a recipe or a network, that schedule fitted to the time."""

import dataclasses
import math

from resnet.common.base import console
from resnet.common.base.errors import UserError, short_list
from resnet.common.config.schema import Scope
from resnet.common.storage import files
from resnet.common.storage.checkpoints import CheckpointFolder
from resnet.images import reading
from resnet.modes.cross_validate import RunCommand
from resnet.search import candidates, machine_speed, record, schedule_record
from resnet.search.clock import Clock
from resnet.search.costs import Costs
from resnet.search.deadline import Deadline
from resnet.search.machine_speed import Slowdown
from resnet.search.schedule_record import FittedSchedule
from resnet.settings import checks, model_folder
from resnet.settings.params import SCHEMA, Given
from resnet.settings.traits import Trait
from resnet.startup import start
from resnet.startup.context import Outcome
from resnet.startup.job import Job


def _recipe_settings(given: Given, job: Job) -> list[str]:
    """Returns what the command gives that the search could not heed, and that therefore asks for ordinary training."""
    names = []
    for name, value in SCHEMA.within(given.values, Scope.MODEL, Scope.RECIPE).items():
        if value is not None and name not in SCHEMA.having(Trait.HEEDED_BY_THE_SEARCH):
            names.append(name)
    depth = given.values.get("resnet_depth")
    if depth and not candidates.ladder({"resnet_depth": depth}):
        names.append("resnet_depth")
    for name in ("model_fn", "hooks", "steps", "max_steps"):
        if getattr(job, name):
            names.append(name)
    return names


def _refuse_too_short(given: Given, clock: Clock, slowdown: Slowdown) -> None:
    """It comes before TensorFlow is imported, so it counts the files of a folder and nothing else."""
    is_local_folder = given.data_dir and not files.is_remote(given.data_dir) and files.is_dir(given.data_dir)
    images = sum(1 for _ in reading.walk(given.data_dir)) if is_local_folder else 0
    formats = len(set(given.export_formats)) if given.exports else 0
    costs = Costs(images, 0, formats, slowdown, has_int8=False)
    least = costs.least_for(candidates.ladder(given.values)[0])
    if least > 1.1 * clock.limit:
        what = f"{images:,} images" if images else "any model"
        raise UserError(
            f"time_limit={clock.limit:g} is too short for {what} on this machine. "
            f"Give {math.ceil(1.1 * least)} s at least."
        )


def _search(given: Given, job: Job, clock: Clock, is_first: bool) -> Outcome:
    saved = None if is_first else model_folder.read(given.model_dir)
    if saved:
        earlier = SCHEMA.within(saved.without("train_steps").given, *model_folder.LASTING)
        given = Given(earlier | given.values, given.has_input_fn)
    slowdown = machine_speed.measure()
    if is_first:  # A later command may find all that it needs in the cache.
        _refuse_too_short(given, clock, slowdown)
    with start.started(given, dataclasses.replace(job, searches=True)) as context:
        from resnet.search import running  # It imports TensorFlow, which has to wait for the start.

        return running.run(context, given, clock, slowdown)


def _new_schedule(given: Given, job: Job, clock: Clock, stored: FittedSchedule | None) -> FittedSchedule:
    """`stored` is of the same recipe, which the folder's own settings no longer show in its full length."""
    if stored:
        given = given.updated(**stored.recipe, train_epochs=None)
    with start.started(given, dataclasses.replace(job, shows_notices=False)) as context:
        from resnet.search import schedule  # It imports TensorFlow, which has to wait for the start.

        fitted = schedule.fit(context, given, clock, schedule.recipes_lengths(context.params))
        fitted = dataclasses.replace(fitted, given_length=stored.given_length if stored else _length(given))
        if context.is_chief:
            schedule_record.write(given.model_dir, fitted)
        return fitted


def _length(given: Given) -> dict[str, float]:
    return {name: given.values[name] for name in ("train_steps", "train_epochs") if given.values.get(name)}


def _train_on_fitted_schedule(given: Given, job: Job, clock: Clock, run_command: RunCommand) -> Outcome:
    if given.max_latency_ms is not None:
        raise UserError("max_latency_ms limits the search's choice, and a recipe leaves it none. Drop one of the two.")
    steps = CheckpointFolder(given.model_dir).steps()
    stored = schedule_record.read(given.model_dir) if steps else None
    if stored and _length(given) not in ({}, stored.given_length):
        stored = None
    job = dataclasses.replace(job, shared_features={})
    has_ended = stored is not None and steps[-1] >= stored.train_steps
    if stored and (clock.limit == stored.time_limit or (has_ended and clock.limit < stored.time_limit)):
        fitted = stored
    else:
        fitted = _new_schedule(given, job, clock, stored)
    hooks = [*job.hooks, Deadline(clock, fitted)]
    return run_command(given.updated(**fitted.as_settings()), dataclasses.replace(job, hooks=hooks))


def run(given: Given, job: Job, run_command: RunCommand) -> Outcome:
    """Returns the outcome of a training command that has a time limit."""
    assert given.time_limit is not None
    clock = Clock(given.time_limit)
    checks.check_command(given)
    if given.num_folds or model_folder.folds_in(model_folder.read(given.model_dir)):
        raise UserError("time_limit cannot go with num_folds. Its search scores every image out of fold without them.")
    has_searched = record.read(given.model_dir) is not None
    recipe = _recipe_settings(given, job)
    if has_searched and recipe:
        raise UserError(
            f"{given.model_dir} holds a search, which cannot heed {short_list(recipe)}. To train on from its "
            "model, give the folder as --resnet_checkpoint, with a new --model_dir."
        )
    if has_searched or not (recipe or CheckpointFolder(given.model_dir).steps()):
        return _search(given, job, clock, is_first=not has_searched)
    because = f"the command gives {short_list(recipe)}" if recipe else "the folder holds a run"
    console.info(f"Since {because}, there is no search: the schedule is fitted to time_limit.")
    return _train_on_fitted_schedule(given, job, clock, run_command)
