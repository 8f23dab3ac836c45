"""Takes a training run's measurements, and turns them into its verdict."""

from resnet.common.base import console, machine
from resnet.common.base.stopwatch import Stopwatch
from resnet.common.devices import flops, tpu_detection
from resnet.common.estimator.engine import Engine
from resnet.common.estimator.training import LoopHook
from resnet.common.hooks.periodic import Speed, SpeedHook
from resnet.common.tpu_profiler_hook import ProfilerOptions, TPUProfilerHook
from resnet.report import bottleneck
from resnet.report.verdict import Figures, Verdict
from resnet.settings.params import Params

_SECONDS_BEFORE_A_WORD, _WAIT_WORTH_A_WORD = 60.0, 0.25
_SECONDS_FOR_A_THOROUGH_PEAK = 100.0
_PROFILER_PORT = 8466


class Measuring:
    def __init__(self, params: Params, engine: Engine, stopwatch: Stopwatch) -> None:
        self._params, self._engine, self._stopwatch, self._has_spoken = params, engine, stopwatch, False
        self._speed = SpeedHook(stopwatch, self._speak_early)

    def hooks(self) -> list[LoopHook]:
        params, devices = self._params, self._engine.devices
        if not params.profiles:
            return [self._speed]
        services = params.profiler_service or ",".join(devices.remote_hosts)
        workers = tpu_detection.endpoints(services, _PROFILER_PORT) if services else []
        options = ProfilerOptions(
            params.profile_every_n_steps,
            params.profile_every_n_secs,
            params.tpu_profile_duration,
            params.keep_profiles_max,
            ",".join(f"{host}:{port}" for host, port in workers),
        )
        return [self._speed, TPUProfilerHook(params.model_dir, options, devices.is_chief)]

    def _speak_early(self, speed: Speed) -> None:
        """A long run should not learn only at its end that it was starved."""
        wait = speed.input_seconds / speed.seconds
        if not self._has_spoken and speed.seconds > _SECONDS_BEFORE_A_WORD and wait > _WAIT_WORTH_A_WORD:
            self._has_spoken = True
            console.notice(f"Training waits for input {wait:.0%} of the time. {bottleneck.input_advice(self._params)}")

    @property
    def has_trained(self) -> bool:
        return "compilation" in self._stopwatch.seconds

    def verdict(self, step: int, saves: int) -> Verdict:
        engine, stopwatch, speed = self._engine, self._stopwatch, self._speed.speed
        with stopwatch.timing("measuring"):
            thorough = stopwatch.elapsed > _SECONDS_FOR_A_THOROUGH_PEAK
            arguments = (engine.devices, engine.product, self._params.precision, thorough)
            peak = flops.peak(*arguments) if speed.seconds else (None, "")
        seconds = {**stopwatch.seconds, "other": stopwatch.unaccounted}

        def per_second(total: float) -> float | None:
            return total / speed.seconds if speed.seconds else None

        figures = Figures(
            step,
            engine.devices.kind,
            engine.devices.replicas,
            {name: round(value, 3) for name, value in seconds.items()},
            per_second(speed.images),
            per_second(speed.input_seconds),
            per_second(speed.flops),
            *peak,
            machine.peak_memory(),
            engine.peak_memory(),
        )
        return bottleneck.judge(figures, self._params, saves)
