"""Waits with a message and a time-out, and signals that are held back until a job can stop safely."""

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
# Its stdin is a pipe from the trainer, which is closed when the wait is over.
_ANNOUNCE_TIMEOUT_SCRIPT = """
import select, sys
seconds, message = sys.argv[1:]
closed, _, _ = select.select([0], [], [], float(seconds))
if not closed:
    sys.exit(message)
"""


def _gave_up(what: str, seconds: float) -> str:
    return f"Gave up after waiting {seconds:g} s for {what}."


def until(obstacle: Callable[[], str | None], what: str, seconds: float, interval: float) -> None:
    """Polls until `obstacle`, which describes what is in the way, returns None. Raises UserError after `seconds`."""
    deadline = time.monotonic() + seconds
    announced = None
    while True:
        problem = obstacle()
        if problem is None:
            return
        if time.monotonic() >= deadline:
            raise UserError(f"{_gave_up(what, seconds)} Last seen: {problem}.")
        if problem != announced:
            console.info(f"Waiting up to {seconds:g} s for {what}: {problem}.")
            announced = problem
        time.sleep(min(interval, seconds))


def call(function: Callable[[], T], seconds: float) -> T:
    """Returns the result of a function that has no time-out of its own. If it is late, raises TimeoutError."""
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
    """Calls `action` on another thread if the block is still running after `seconds`."""
    timer = threading.Timer(seconds, action)
    timer.daemon = True
    timer.start()
    try:
        yield
    finally:
        timer.cancel()


@contextlib.contextmanager
def never_exiting() -> Iterator[None]:
    """For use as a library, where the process is not ours to end: in the block, `or_exit` has no time-out."""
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
    message = f"Error: {_gave_up(what, seconds)}"
    command = [sys.executable, "-ISc", _ANNOUNCE_TIMEOUT_SCRIPT, str(seconds), message]
    with open(os.devnull, "w") as nowhere, subprocess.Popen(command, stdin=subprocess.PIPE, start_new_session=True):
        faulthandler.dump_traceback_later(seconds + 1, exit=True, file=nowhere)
        try:
            yield
        finally:
            faulthandler.cancel_dump_traceback_later()


class StopRequest:
    """While entered, notes SIGTERM or SIGINT in `signal_number`, which is 0 until then. A second Ctrl-C interrupts."""

    def __init__(self) -> None:
        self.signal_number = 0
        self._previous_handlers: dict[int, Any] = {}

    def _note(self, number: int, frame: object) -> None:
        if self.signal_number and number == signal.SIGINT:
            raise KeyboardInterrupt
        self.signal_number = number

    def __enter__(self) -> "StopRequest":
        if threading.current_thread() is threading.main_thread():
            for number in (signal.SIGTERM, signal.SIGINT):
                self._previous_handlers[number] = signal.signal(number, self._note)
        return self

    def __exit__(self, *exception: object) -> None:
        for number, handler in self._previous_handlers.items():
            signal.signal(number, handler)
