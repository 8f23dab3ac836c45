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

_SECONDS_BEFORE_WAIT_NOTICE = 60.0
_WAIT_FRACTION_FOR_NOTICE = 0.25
_SECONDS_FOR_A_THOROUGH_PEAK = 100.0
_PROFILER_PORT = 8466


class Measuring:
    """The speed, memory and profiles of one training run."""

    def __init__(self, params: Params, engine: Engine, stopwatch: Stopwatch) -> None:
        self._params = params
        self._engine = engine
        self._stopwatch = stopwatch
        self._has_noted_input_wait = False
        self._speed_hook = SpeedHook(stopwatch, self._note_input_wait)

    def hooks(self) -> list[LoopHook]:
        if self._params.profiles:
            return [self._speed_hook, self._profiler_hook()]
        return [self._speed_hook]

    def _profiler_hook(self) -> TPUProfilerHook:
        params = self._params
        devices = self._engine.devices
        services = params.profiler_service or ",".join(devices.remote_hosts)
        workers = tpu_detection.endpoints(services, _PROFILER_PORT) if services else []
        options = ProfilerOptions(
            every_steps=params.profile_every_n_steps,
            every_seconds=params.profile_every_n_secs,
            duration_ms=params.tpu_profile_duration,
            keep=params.keep_profiles_max,
            service=",".join(f"{host}:{port}" for host, port in workers),
        )
        return TPUProfilerHook(params.model_dir, options, devices.is_chief)

    def _note_input_wait(self, speed: Speed) -> None:
        """A long run should not learn only at its end that it was starved."""
        if self._has_noted_input_wait or speed.seconds <= _SECONDS_BEFORE_WAIT_NOTICE:
            return
        wait = speed.input_seconds / speed.seconds
        if wait > _WAIT_FRACTION_FOR_NOTICE:
            self._has_noted_input_wait = True
            console.notice(f"Training waits for input {wait:.0%} of the time. {bottleneck.input_advice(self._params)}")

    @property
    def has_trained(self) -> bool:
        return "compilation" in self._stopwatch.seconds

    def _peak_flops(self) -> tuple[float | None, str]:
        """Returns the devices' peak FLOP/s and the figure's source, or (None, "") if no step was timed."""
        with self._stopwatch.timing("measuring"):
            if not self._speed_hook.speed.seconds:
                return None, ""
            thorough = self._stopwatch.elapsed > _SECONDS_FOR_A_THOROUGH_PEAK
            return flops.peak(self._engine.devices, self._engine.product, self._params.precision, thorough)

    def verdict(self, step: int, saves: int) -> Verdict:
        """Returns the verdict on the speed of a run that reached `step` and saved `saves` checkpoints."""
        speed = self._speed_hook.speed
        peak_flops, peak_source = self._peak_flops()
        seconds = {**self._stopwatch.seconds, "other": self._stopwatch.unaccounted}

        def per_second(total: float) -> float | None:
            return total / speed.seconds if speed.seconds else None

        figures = Figures(
            step=step,
            device=self._engine.devices.kind,
            replicas=self._engine.devices.replicas,
            seconds={name: round(value, 3) for name, value in seconds.items()},
            images_per_sec=per_second(speed.images),
            input_wait_fraction=per_second(speed.input_seconds),
            flops_per_sec=per_second(speed.flops),
            peak_flops_per_sec=peak_flops,
            peak_source=peak_source,
            peak_host_memory_bytes=machine.peak_memory(),
            peak_device_memory_bytes=self._engine.peak_memory(),
        )
        return bottleneck.judge(figures, self._params, saves)
