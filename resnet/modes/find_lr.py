"""--mode=find_lr: trains a copy of the weights at an ever higher rate, and suggests one from the loss (Smith, 2017)."""

import contextlib
import dataclasses
import math
from collections.abc import Sequence

import tensorflow as tf

from resnet.common.base import console
from resnet.common.base.errors import UserError
from resnet.common.estimator.specs import EstimatorSpec
from resnet.common.estimator.training import DivergedError, LoopHook, LoopResult, Training
from resnet.common.storage import files, text_files
from resnet.report import charts, rendering
from resnet.report.charts import Series
from resnet.report.runs import Run
from resnet.run import setup
from resnet.settings import phases
from resnet.settings.params import Params
from resnet.startup.context import Context, Outcome

FORMAT_VERSION = 1
_LOWEST_RATE, _DECADES = 1e-6, 7
_MEMORY, _WORST_OVER_FIRST, _SAFETY, _LEAST_GAIN = 0.8, 2.0, 10.0, 0.03


class _Ramp(LoopHook):
    """Notes each step's rate and smoothed loss, and ends the run once that has shot up."""

    def __init__(self, progress: console.Progress) -> None:
        self.rates, self.losses, self._mean, self._progress = list[float](), list[float](), 0.0, progress

    def next_stop(self, step: int) -> int:
        return step + 1

    def after_loop(self, training: Training, loop: LoopResult) -> None:
        self._mean = _MEMORY * self._mean + (1 - _MEMORY) * loop.sums.loss
        self.rates.append(training.spec.rate_at(training.step - 1))
        self.losses.append(self._mean / (1 - _MEMORY**training.step))
        self._progress.advance(1, f"rate {self.rates[-1]:.2g}, loss {self.losses[-1]:.4f}")
        if self.losses[-1] > _WORST_OVER_FIRST * max(self.losses[: training.max_steps // 10]):
            training.end_here()


def suggestion(rates: Sequence[float], losses: Sequence[float], settled: int) -> float | None:
    """A tenth of the rate at the lowest loss. None if the loss never fell. The first `settled` steps show its level."""
    if len(losses) <= settled:
        return None
    lowest = min(range(settled, len(losses)), key=losses.__getitem__)
    return rates[lowest] / _SAFETY if losses[lowest] < (1 - _LEAST_GAIN) * losses[settled - 1] else None


def _chart(ramp: _Ramp, rate: float | None) -> charts.Chart | None:
    def place(rate: float) -> float:
        return max(math.log10(rate / _LOWEST_RATE), 0.0)

    shown = [min(loss, _WORST_OVER_FIRST * ramp.losses[0]) for loss in ramp.losses]
    mark = [(place(rate), min(shown)), (place(rate), max(shown))] if rate else []
    series = [Series("smoothed loss", list(zip(map(place, ramp.rates), shown, strict=True)))]
    chart = charts.line_chart("Loss", [*series, Series("the suggestion", mark, 2, "dashed")])
    ticks = [(x, f"{_LOWEST_RATE * 10 ** float(text):g}") for x, text in chart.x_ticks] if chart else []
    return chart and dataclasses.replace(chart, x_ticks=ticks, across="learning rate")


def _report(params: Params, ramp: _Ramp) -> None:
    rate, name = suggestion(ramp.rates, ramp.losses, params.find_lr_steps // 10), params.rule.rate_setting
    value = rate and float(f"{rate * (256 / params.train_batch_size if name == 'base_learning_rate' else 1):.2g}")
    advice = "The loss did not fall at any rate, so none is suggested. Raise --find_lr_steps or --train_batch_size."
    if rate:
        flags = f"--{name}={value:g} --optimizer={params.optimizer}"  # A rate alone may bring another optimizer.
        advice = f"Try {flags}: a peak rate of {rate:.2g}, a tenth of that at which the loss was lowest."
    found = {"suggested_rate": rate, "setting": name, "value": value, "rates": ramp.rates, "losses": ramp.losses}
    text_files.write_json(files.join(params.model_dir, "find_lr.json"), FORMAT_VERSION, found)
    ramped = [("Ramp", f"{len(ramp.rates)} steps of {params.optimizer} at batch {params.train_batch_size:,}")]
    page = rendering.page([Run("Learning rates", ramped, verdict=advice, plots=[_chart(ramp, rate)])])
    files.write_text(path := files.join(params.model_dir, "find_lr.html"), page)
    console.info(f"{advice}\nThe plot is {path}. No weights were saved.")


def run(context: Context) -> Outcome:
    """It starts where training would go on, with a fresh optimizer."""
    params = context.params
    steps = params.find_lr_steps
    users_model_fn = context.job.model_fn
    phase = max(index for index, one in enumerate(phases.of(params)) if one.first_step <= context.origin.step)

    def rate(step: tf.Tensor) -> tf.Tensor:
        return _LOWEST_RATE * 10.0 ** (tf.cast(step, tf.float32) * (_DECADES / (steps - 1)))

    def with_ramp(spec: EstimatorSpec) -> EstimatorSpec:
        spec = users_model_fn(spec) if users_model_fn else spec
        only_pass = dataclasses.replace(spec.passes[phase], first_step=0)
        return dataclasses.replace(spec, passes=[only_pass], learning_rate=rate)

    setup.check_data(context)
    inputs = setup.build(context, with_ramp, first_step=0)
    if context.data.split("train").count < steps * params.train_batch_size:  # Else caching costs more than the ramp.
        inputs.prepare_training(phase, lambda: None)
    with console.Progress("Raising the rate", steps, "steps") as progress, contextlib.suppress(DivergedError):
        ramp = _Ramp(progress)
        inputs.executor.train(lambda place: inputs.training(dataclasses.replace(place, phase=phase)), steps, [ramp])
    if not ramp.rates:
        raise UserError("The loss is NaN or infinite at the very first step, so no rate is at fault.")
    _report(params, ramp)
    return Outcome()
