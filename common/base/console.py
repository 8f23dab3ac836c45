"""Messages and progress for the person at the terminal."""

import os
import re
import sys
import time
from collections.abc import Iterable
from typing import Any, TextIO

from tqdm import tqdm

_CONTROL_CHARACTERS = re.compile(r"[\x00-\x09\x0b-\x1f\x7f-\x9f]")
_SECONDS_BETWEEN_LINES = 10.0


def _has_terminal() -> bool:
    """A terminal that reports no size, as some job runners give, would show an empty bar."""
    try:
        return sys.stderr.isatty() and os.get_terminal_size(sys.stderr.fileno()).columns > 0
    except (OSError, ValueError):
        return False


def _in_notebook() -> bool:
    return type(sys.stdout).__module__.startswith(("ipykernel", "google.colab"))


def _write(text: str, stream: TextIO) -> None:
    # Class and file names are users' text: they must not drive the terminal or break on its encoding.
    text = _CONTROL_CHARACTERS.sub(lambda match: repr(match.group())[1:-1], text)
    encoding = stream.encoding or "utf-8"
    text = text.encode(encoding, "backslashreplace").decode(encoding)
    if _has_terminal() or _in_notebook():
        tqdm.write(text, file=stream)
    else:
        stream.write(text + "\n")
    stream.flush()


def info(text: str) -> None:
    _write(text, sys.stdout)


def titled(lines: Iterable[tuple[str, str]]) -> None:
    for title, text in lines:
        info(f"{title + ':':<11}{text}")


def notice(text: str) -> None:
    _write(f"Notice: {text}", sys.stderr)


def warning(text: str) -> None:
    _write(f"Warning: {text}", sys.stderr)


def error(text: str) -> None:
    _write(f"Error: {text}", sys.stderr)


def duration(seconds: float) -> str:
    return str(tqdm.format_interval(seconds))


class Progress:
    """A bar with the rate and the time left on a terminal or in a notebook; elsewhere a line every few seconds."""

    def __init__(self, title: str, total: int | None, unit: str, done: int = 0) -> None:
        self._title, self._total, self._unit = title, total, unit
        self._first = self._done = done
        self._started = self._printed = time.monotonic()
        self._bar = None
        if _has_terminal():
            self._bar = tqdm(desc=title, total=total, initial=done, unit=f" {unit}", leave=False, dynamic_ncols=True)
        elif _in_notebook():  # It has no cursor to move, so every bar takes the one line. No widget is needed.
            options: dict[str, Any] = {"file": sys.stdout, "position": 0, "ncols": 110, "mininterval": 0.5}
            self._bar = tqdm(desc=title, total=total, initial=done, unit=f" {unit}", leave=False, **options)

    def advance(self, count: int, detail: str = "", line: bool = False) -> None:
        """Counts finished work. `line` asks for a plain line now, however recent the last one is."""
        self._done += count
        now = time.monotonic()
        if self._bar is not None:
            self._bar.set_postfix_str(detail, refresh=False)
            self._bar.update(count)
        elif line or now - self._printed >= _SECONDS_BETWEEN_LINES:
            self._printed = now
            rate = (self._done - self._first) / max(now - self._started, 1e-9)
            parts = [f"{self._done:,}" + (f"/{self._total:,}" if self._total else "") + f" {self._unit}"]
            parts.append(detail or f"{rate:,.1f}/s")
            if self._total and rate > 0:
                parts.append(f"{duration(max(self._total - self._done, 0) / rate)} left")
            info(f"{self._title}: {', '.join(parts)}")

    def close(self) -> None:
        if self._bar is not None:
            self._bar.close()

    def __enter__(self) -> "Progress":
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()
