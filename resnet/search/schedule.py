"""--time_limit with a recipe or a network: measures a few steps, and shortens the schedule to what the time allows."""

import dataclasses
import math
import time

import numpy as np

from resnet.common.base import console
from resnet.common.base.errors import UserError
from resnet.common.config.schema import Values
from resnet.common.estimator.specs import EstimatorSpec
from resnet.common.estimator.training import LoopHook, LoopResult, Training
from resnet.pipeline.features import IMAGES
from resnet.run import setup
from resnet.run.inputs import Inputs
from resnet.search.clock import Clock
from resnet.search.schedule_record import FittedSchedule
from resnet.settings import phases, resolution
from resnet.settings.params import SCHEMA, Given, Params
from resnet.settings.traits import Trait
from resnet.startup.context import Context

_SECONDS_OF_STEPS = 2.0
_MOST_STEPS = 200
_SECONDS_FOR_FILES = 3.0  # The report and a checkpoint.
_TRACES_AT_THE_END = 3  # Of the forward pass: for batch norm's statistics, the evaluation and the heat maps.
_TRACES_FOR_AN_EXPORT = 5
_SHARE_PLANNED = 0.97


@dataclasses.dataclass(frozen=True)
class _Times:
    """In seconds."""

    compiling: float
    step: float
    tracing_forward: float
    forward_per_image: float


class _StepTimer(LoopHook):
    def __init__(self) -> None:
        self.compiling = 0.0
        self.seconds = 0.0
        self.steps = 0

    def after_loop(self, training: Training, loop: LoopResult) -> None:
        if loop.compiles:
            self.compiling = loop.seconds
            return
        self.seconds += loop.seconds
        self.steps += loop.steps
        if training.agree(self.seconds) >= _SECONDS_OF_STEPS:
            training.end_here()


def _too_short(clock: Clock, least: float) -> UserError:
    return UserError(
        f"time_limit={clock.limit:g} is too short for this recipe on this machine. Give {math.ceil(least)} s at least, "
        "or drop the recipe and let the trainer choose a model."
    )


def _cache_frozen_output(inputs: Inputs, context: Context, phase: int, clock: Clock) -> None:
    """The run that follows finds it in the job. It is refused as soon as this alone would pass the limit."""
    params = context.params
    batches = math.ceil(context.data.split("train").count / params.eval_batch_size)
    starts: list[float] = []

    def before_batch() -> None:
        starts.append(time.monotonic())
        if len(starts) >= 4:  # The first builds the network.
            rest = (batches - len(starts) + 1) * (starts[-1] - starts[1]) / (len(starts) - 2)
            if rest > clock.left:
                raise _too_short(clock, 1.5 * (clock.spent + rest))

    inputs.prepare_training(phase, before_batch)


def _measure(context: Context, clock: Clock) -> _Times:
    """Trains a copy of the weights at a rate of 0, in the run's last phase, which is its slowest."""
    params = context.params
    phase = phases.index_at(params, params.train_steps - 1)

    def only_last_phase(spec: EstimatorSpec) -> EstimatorSpec:
        spec = context.job.model_fn(spec) if context.job.model_fn else spec
        only_pass = dataclasses.replace(spec.passes[phase], first_step=0)
        schedule = spec.learning_rate
        return dataclasses.replace(spec, passes=[only_pass], learning_rate=lambda step: 0 * schedule(step))

    started = time.monotonic()
    inputs = setup.build(context, only_last_phase, first_step=0)
    building = time.monotonic() - started
    _cache_frozen_output(inputs, context, phase, clock)
    timer = _StepTimer()
    inputs.executor.train(lambda place: inputs.training(dataclasses.replace(place, phase=phase)), _MOST_STEPS, [timer])

    crops = np.zeros((max(min(params.eval_batch_size, params.train_batch_size), 2), *params.image_shape), np.uint8)
    forward_seconds = []
    for _ in range(2):
        started = time.monotonic()
        inputs.executor.predict({IMAGES: crops})
        forward_seconds.append(time.monotonic() - started)
    first, second = forward_seconds
    measured = (building + timer.compiling, timer.seconds / timer.steps, max(first - second, 0), second / len(crops))
    return _Times(*map(context.engine.largest, measured))


def _seconds_after_training(params: Params, times: _Times) -> float:
    traces = _TRACES_AT_THE_END + (_TRACES_FOR_AN_EXPORT * len(set(params.export_formats)) if params.exports else 0)
    images = params.bn_refresh_batches * params.train_batch_size + (params.num_eval_images if params.evaluates else 0)
    return _SECONDS_FOR_FILES + traces * times.tracing_forward + images * times.forward_per_image


def _seconds_of_run(params: Params, first_step: int, times: _Times) -> float:
    steps = params.train_steps - first_step
    seconds = len(phases.of(params)) * times.compiling + steps * times.step + _seconds_after_training(params, times)
    if params.mode_spec.evaluates_periodically:
        images = params.bn_refresh_batches * params.train_batch_size + params.num_eval_images
        seconds += (math.ceil(steps / params.steps_per_eval) - 1) * (images * times.forward_per_image + 1)
    return seconds


def recipes_lengths(params: Params) -> Values:
    """Returns the run's length, and whatever else is set in epochs and shrinks with it."""
    in_epochs = {name: getattr(params, name) for name in SCHEMA.having(Trait.IN_EPOCHS) if getattr(params, name)}
    return in_epochs | {"train_steps": params.train_steps}


def fit(context: Context, given: Given, clock: Clock, recipe: Values) -> FittedSchedule:
    """Returns the longest schedule, up to the `recipe`'s, that ends in time. Raises UserError if not one step does."""
    first_step = context.origin.step
    schedule = FittedSchedule(clock.limit, recipe, recipe["train_steps"])
    if first_step >= schedule.train_steps:
        return schedule
    times = _measure(context, clock)
    left = _SHARE_PLANNED * clock.limit - context.engine.largest(clock.spent)

    def params_for(steps: int) -> Params:
        shortened = dataclasses.replace(schedule, train_steps=steps)
        return resolution.resolve(given.updated(**shortened.as_settings()), context.settings.draft.facts).params

    fitting, too_long = first_step, schedule.train_steps + 1
    while too_long - fitting > 1:
        middle = (fitting + too_long) // 2
        if _seconds_of_run(params_for(middle), first_step, times) <= left:
            fitting = middle
        else:
            too_long = middle
    if fitting == first_step:
        raise _too_short(clock, 1.1 * (clock.spent + _seconds_of_run(params_for(first_step + 1), first_step, times)))
    ending = _seconds_after_training(params_for(fitting), times)
    console.titled([("Time", f"a step takes {times.step:.3g} s, so {fitting:,} of {schedule.train_steps:,} steps fit")])
    return dataclasses.replace(schedule, train_steps=fitting, seconds_after_training=ending)
