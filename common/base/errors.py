"""Errors that users can act on, and the wrapper that shows them without a traceback."""

import difflib
import sys
import traceback
from collections.abc import Callable, Iterable

from resnet.common.base import console, runtime

CRASH_STATUS = 70  # EX_SOFTWARE. Unlike a mistake of the user's, it may not happen again.
_SIGNAL_STATUS_BASE = 128  # A shell reports a death by signal as this plus the signal's number.
_INTERRUPTED_STATUS = 130  # SIGINT
_BROKEN_PIPE_STATUS = 141  # SIGPIPE


class UserError(Exception):
    """A mistake in a setting or a file. The message names it and says what to do."""

    exit_status = 1


class Stopped(Exception):  # noqa: N818 - a request that was honoured, not a fault
    """A signal ended the work early, after its state was saved."""

    def __init__(self, signal_number: int, message: str) -> None:
        super().__init__(message)
        self.signal_number = signal_number


def did_you_mean(word: str, known: Iterable[str]) -> str:
    """Returns a space and a sentence that suggests the nearest known word, or "" if none is near."""
    matches = difflib.get_close_matches(word, list(known), n=1)
    return f" Did you mean {matches[0]}?" if matches else ""


def short_list(names: Iterable[object], limit: int = 5) -> str:
    """Returns the first `limit` names and a count of the rest, as in "a, b and 3 more"."""
    texts = [str(name) for name in names]
    listed = ", ".join(texts[:limit])
    if len(texts) <= limit:
        return listed
    return f"{listed} and {len(texts) - limit:,} more"


def run_command(command: Callable[[], None]) -> None:
    """Runs an entry point and turns expected failures into a short message and an exit status."""
    try:
        with runtime.as_a_command():
            command()
    except BrokenPipeError:
        sys.stdout = sys.stderr  # The reader left, as `| head` does; nothing more can be flushed to it.
        sys.exit(_BROKEN_PIPE_STATUS)
    except (UserError, OSError) as error:
        console.error(str(error))
        sys.exit(getattr(error, "exit_status", 1))
    except Stopped as stop:
        console.notice(str(stop))
        sys.exit(_SIGNAL_STATUS_BASE + stop.signal_number)
    except KeyboardInterrupt:
        console.notice("Interrupted.")
        sys.exit(_INTERRUPTED_STATUS)
    except Exception:
        traceback.print_exc()
        sys.exit(CRASH_STATUS)
