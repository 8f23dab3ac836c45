"""Waits that say what they wait for, and that end; and signals that wait until a job is safe."""

import contextlib
import contextvars
import faulthandler
import os
import signal
import subprocess
import sys
import threading
import time
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from typing import Any, TypeVar

from resnet.common.base import console
from resnet.common.base.errors import UserError

T = TypeVar("T")
_MAY_EXIT = contextvars.ContextVar("may_exit", default=True)


def _gave_up(what: str, seconds: float) -> str:
    return f"Gave up after waiting {seconds:g} s for {what}."


def until(obstacle: Callable[[], str | None], what: str, seconds: float, interval: float) -> None:
    """Polls until `obstacle`, which describes what is in the way, returns None."""
    deadline, last = time.monotonic() + seconds, None
    while (found := obstacle()) is not None:
        if time.monotonic() >= deadline:
            raise UserError(f"{_gave_up(what, seconds)} Last seen: {found}.")
        if found != last:
            console.info(f"Waiting up to {seconds:g} s for {what}: {found}.")
            last = found
        time.sleep(min(interval, seconds))


def call(function: Callable[[], T], seconds: float) -> T:
    """Calls a function that has no time-out of its own, and abandons it with TimeoutError if it is late."""
    result: Future[T] = Future()

    def work() -> None:
        try:
            result.set_result(function())
        except BaseException as error:
            result.set_exception(error)

    thread = threading.Thread(target=work, daemon=True)
    thread.start()
    thread.join(seconds)
    if not result.done():
        raise TimeoutError(f"no answer in {seconds:g} s")
    return result.result()


@contextlib.contextmanager
def if_slow(seconds: float, action: Callable[[], None]) -> Iterator[None]:
    timer = threading.Timer(seconds, action)
    timer.daemon = True
    timer.start()
    try:
        yield
    finally:
        timer.cancel()


@contextlib.contextmanager
def never_exiting() -> Iterator[None]:
    """For a process that is the caller's: `or_exit` then waits for as long as it takes."""
    token = _MAY_EXIT.set(False)
    try:
        yield
    finally:
        _MAY_EXIT.reset(token)


@contextlib.contextmanager
def or_exit(what: str, seconds: float) -> Iterator[None]:
    """Ends the process if the block is late. For TensorFlow calls that hold the GIL, and so stop every thread.

    Another process prints the reason, and faulthandler's thread, which needs no GIL, exits.
    """
    if not _MAY_EXIT.get():
        console.info(f"Waiting for {what}.")
        yield
        return
    console.info(f"Waiting up to {seconds:g} s for {what}.")
    say_later = "import select, sys; select.select([0], [], [], float(sys.argv[1]))[0] or sys.exit(sys.argv[2])"
    command = [sys.executable, "-ISc", say_later, str(seconds), f"Error: {_gave_up(what, seconds)}"]
    with open(os.devnull, "w") as nowhere, subprocess.Popen(command, stdin=subprocess.PIPE, start_new_session=True):
        faulthandler.dump_traceback_later(seconds + 1, exit=True, file=nowhere)
        try:
            yield
        finally:
            faulthandler.cancel_dump_traceback_later()


class StopRequest:
    """While entered, notes the first signal. A second Ctrl-C interrupts at once."""

    def __init__(self) -> None:
        self.signal_number = 0
        self._previous: dict[int, Any] = {}

    def _note(self, number: int, frame: object) -> None:
        if self.signal_number and number == signal.SIGINT:
            raise KeyboardInterrupt
        self.signal_number = number

    def __enter__(self) -> "StopRequest":
        if threading.current_thread() is threading.main_thread():
            self._previous = {number: signal.signal(number, self._note) for number in (signal.SIGTERM, signal.SIGINT)}
        return self

    def __exit__(self, *exception: object) -> None:
        for number, handler in self._previous.items():
            signal.signal(number, handler)
