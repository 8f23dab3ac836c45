"""Messages and progress for the person at the terminal."""

import os
import re
import sys
import time
from collections.abc import Iterable
from typing import TextIO

from tqdm import tqdm

_CONTROL_CHARACTERS = re.compile(r"[\x00-\x09\x0b-\x1f\x7f-\x9f]")
_SECONDS_BETWEEN_LINES = 10.0


def _has_terminal() -> bool:
    """Whether a bar can be drawn. A terminal that reports no size, as some job runners give, would show it empty."""
    try:
        return sys.stderr.isatty() and os.get_terminal_size(sys.stderr.fileno()).columns > 0
    except (OSError, ValueError):
        return False


def _in_notebook() -> bool:
    return type(sys.stdout).__module__.startswith(("ipykernel", "google.colab"))


def _escaped(match: re.Match[str]) -> str:
    """Returns a control character as Python would write it, without the quotes."""
    return repr(match.group())[1:-1]


def _write(text: str, stream: TextIO) -> None:
    # Class and file names are users' text: they must not drive the terminal or break on its encoding.
    text = _CONTROL_CHARACTERS.sub(_escaped, text)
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
    """Prints each (title, text), with the texts aligned in a column."""
    for title, text in lines:
        info(f"{title + ':':<11}{text}")


def notice(text: str) -> None:
    _write(f"Notice: {text}", sys.stderr)


def warning(text: str) -> None:
    _write(f"Warning: {text}", sys.stderr)


def error(text: str) -> None:
    _write(f"Error: {text}", sys.stderr)


def duration(seconds: float) -> str:
    """Returns MM:SS, or H:MM:SS from an hour on."""
    return str(tqdm.format_interval(seconds))


class Progress:
    """A bar with the rate and the time left on a terminal or in a notebook; elsewhere a line every few seconds."""

    def __init__(self, title: str, total: int | None, unit: str, done: int = 0) -> None:
        self._title = title
        self._total = total
        self._unit = unit
        self._done = done
        self._done_at_start = done
        self._started_at = time.monotonic()
        self._printed_at = self._started_at
        self._bar = None
        if _has_terminal():
            self._bar = tqdm(desc=title, total=total, initial=done, unit=f" {unit}", leave=False, dynamic_ncols=True)
        elif _in_notebook():  # It has no cursor to move, so every bar takes the one line. No widget is needed.
            self._bar = tqdm(
                desc=title,
                total=total,
                initial=done,
                unit=f" {unit}",
                leave=False,
                file=sys.stdout,
                position=0,
                ncols=110,
                mininterval=0.5,
            )

    def advance(self, count: int, detail: str = "", line: bool = False) -> None:
        """Counts finished work. `line` asks for a plain line now, however recent the last one is."""
        self._done += count
        now = time.monotonic()
        if self._bar is not None:
            self._bar.set_postfix_str(detail, refresh=False)
            self._bar.update(count)
        elif line or now - self._printed_at >= _SECONDS_BETWEEN_LINES:
            self._printed_at = now
            info(self._plain_line(detail, now))

    def _plain_line(self, detail: str, now: float) -> str:
        elapsed = max(now - self._started_at, 1e-9)
        rate = (self._done - self._done_at_start) / elapsed
        count = f"{self._done:,}/{self._total:,}" if self._total else f"{self._done:,}"
        parts = [f"{count} {self._unit}", detail or f"{rate:,.1f}/s"]
        if self._total and rate > 0:
            remaining = max(self._total - self._done, 0)
            parts.append(f"{duration(remaining / rate)} left")
        return f"{self._title}: {', '.join(parts)}"

    def close(self) -> None:
        if self._bar is not None:
            self._bar.close()

    def __enter__(self) -> "Progress":
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()
