"""How fast a training run was: its figures, as the console shows them and verdict.json keeps them."""

import dataclasses
from collections.abc import Mapping

import msgspec

from resnet.common.base import console
from resnet.common.base.errors import UserError
from resnet.common.storage import files, text_files

FORMAT_VERSION = 1
FILE_NAME = "verdict.json"
_MIN_SECONDS_SHOWN = 0.05


@dataclasses.dataclass(frozen=True)
class Figures:
    """The measurements of one process. The rates are None if it made no step but the one that compiles."""

    step: int
    device: str
    replicas: int
    seconds: Mapping[str, float]
    images_per_sec: float | None
    input_wait_fraction: float | None
    flops_per_sec: float | None
    peak_flops_per_sec: float | None
    peak_source: str
    peak_host_memory_bytes: int
    peak_device_memory_bytes: int | None

    @property
    def flops_utilization(self) -> float | None:
        if self.flops_per_sec and self.peak_flops_per_sec:
            return self.flops_per_sec / self.peak_flops_per_sec
        return None

    def time_fraction(self, *activities: str) -> float:
        """Returns the fraction of the whole time that these activities took."""
        return sum(self.seconds.get(activity, 0.0) for activity in activities) / sum(self.seconds.values())


def _flops_text(rate: float) -> str:
    return f"{rate / 1e12:,.1f} TFLOP/s" if rate >= 1e12 else f"{rate / 1e9:,.1f} GFLOP/s"


def _duration_text(seconds: float) -> str:
    return f"{seconds:.1f} s" if seconds < 600 else console.duration(seconds)


def _time_text(figures: Figures) -> str:
    longest_first = sorted(figures.seconds.items(), key=lambda item: -item[1])
    parts = [f"{name} {_duration_text(seconds)}" for name, seconds in longest_first if seconds >= _MIN_SECONDS_SHOWN]
    total = sum(figures.seconds.values())
    return f"{_duration_text(total)}: {', '.join(parts)}"


def _memory_text(figures: Figures) -> str:
    text = f"{figures.peak_host_memory_bytes / 1e9:.2f} GB at most"
    if figures.peak_device_memory_bytes:
        text += f", and {figures.peak_device_memory_bytes / 1e9:.2f} GB on each {figures.device}"
    return text


@dataclasses.dataclass(frozen=True)
class Verdict:
    figures: Figures
    bottleneck: str
    advice: str

    def lines(self) -> list[tuple[str, str]]:
        """Returns the figures as (title, text)."""
        figures = self.figures
        lines = []
        if figures.images_per_sec is not None:
            waiting = f"waiting {figures.input_wait_fraction:.1%} of the time for input"
            lines.append(("Speed", f"{figures.images_per_sec:,.1f} images/s, {waiting}"))
        if figures.flops_per_sec:
            compute = _flops_text(figures.flops_per_sec)
            if figures.peak_flops_per_sec:
                peak = f"{_flops_text(figures.peak_flops_per_sec)} ({figures.peak_source})"
                compute += f", {figures.flops_utilization:.0%} of the {figures.device}'s {peak}"
            lines.append(("Compute", compute))
        lines.append(("Time", _time_text(figures)))
        lines.append(("Memory", _memory_text(figures)))
        return lines

    def show(self) -> None:
        console.titled([*self.lines(), ("Verdict", self.advice)])

    def write(self, model_dir: str) -> None:
        document = {
            **vars(self.figures),
            "flops_utilization": self.figures.flops_utilization,
            "bottleneck": self.bottleneck,
            "advice": self.advice,
        }
        text_files.write_json(files.join(model_dir, FILE_NAME), FORMAT_VERSION, document)


def read(model_dir: str) -> Verdict | None:
    """Returns None if the folder has none. Raises UserError if the file is damaged or of a newer format."""
    path = files.join(model_dir, FILE_NAME)
    document = text_files.read_json_if_there(path, FORMAT_VERSION, dict)
    if document is None:
        return None
    try:
        return msgspec.convert(document | {"figures": document}, Verdict)  # The file has the figures at its top level.
    except msgspec.ValidationError as error:
        raise UserError(f"{path} is damaged: {error}") from None
