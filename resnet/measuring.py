"""Takes a training run's measurements, and turns them into its verdict."""

from resnet import verdict
from resnet.common import console, peaks, tpu_detection
from resnet.common.speed_hook import Speed, SpeedHook
from resnet.common.tpu_profiler_hook import ProfilerOptions, TPUProfilerHook
from resnet.common.training import Hook
from resnet.job import Job
from resnet.verdict import Figures, Verdict

_SECONDS_BEFORE_A_WORD, _WAIT_WORTH_A_WORD = 60.0, 0.25
_SECONDS_FOR_A_THOROUGH_PEAK = 100.0
_PROFILER_PORT = 8466


def _profiler_service(job: Job) -> str:
    if job.params.profiler_service:
        workers = tpu_detection.endpoints(job.params.profiler_service, _PROFILER_PORT)
    else:
        workers = [(host, _PROFILER_PORT) for host in job.devices.remote_hosts]
    return ",".join(f"{host}:{port}" for host, port in workers)


class Measuring:
    def __init__(self, job: Job) -> None:
        self._job, self._has_spoken = job, False
        self._speed = SpeedHook(job.stopwatch, self._speak_early)

    def hooks(self) -> list[Hook]:
        params = self._job.params
        if not params.profiles:
            return [self._speed]
        options = ProfilerOptions(
            params.profile_every_n_steps,
            params.profile_every_n_secs,
            params.tpu_profile_duration,
            params.keep_profiles_max,
            _profiler_service(self._job),
        )
        return [self._speed, TPUProfilerHook(params.model_dir, options, self._job.devices.is_chief)]

    def _speak_early(self, speed: Speed) -> None:
        """A long run should not learn only at its end that it was starved."""
        wait = speed.input_seconds / speed.seconds
        if not self._has_spoken and speed.seconds > _SECONDS_BEFORE_A_WORD and wait > _WAIT_WORTH_A_WORD:
            self._has_spoken = True
            console.notice(f"Training waits for input {wait:.0%} of the time. {verdict.input_advice(self._job.params)}")

    @property
    def has_trained(self) -> bool:
        return "compilation" in self._job.stopwatch.seconds

    def verdict(self, step: int) -> Verdict:
        job, speed = self._job, self._speed.speed
        with job.stopwatch.timing("measuring"):
            thorough = job.stopwatch.elapsed > _SECONDS_FOR_A_THOROUGH_PEAK
            peak = peaks.compute(job.devices, job.params.precision, thorough) if speed.seconds else None
        seconds = {**job.stopwatch.seconds, "other": job.stopwatch.unaccounted}

        def per_second(total: float) -> float | None:
            return total / speed.seconds if speed.seconds else None

        figures = Figures(
            step,
            job.devices.kind,
            job.devices.replicas,
            {name: round(value, 3) for name, value in seconds.items()},
            per_second(speed.images),
            per_second(speed.input_seconds),
            per_second(speed.flops),
            peak.flops if peak else None,
            peak.source if peak else "",
            peaks.host_memory(),
            peaks.device_memory(job.devices),
        )
        return Verdict(figures, *verdict.bottleneck(figures, job.params))
